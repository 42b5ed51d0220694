"""Mounting and unmounting."""

import os
from collections.abc import Callable
from typing import TypedDict

from snapfs.api.base import StrPath, Verbs
from snapfs.errors import UsageError


class Mounted(TypedDict):
    mountpoint: str
    ref: str | None  # This and `id` are None if the whole store is mounted.
    id: str | None
    pid: int | None  # The process that holds the mount. SIGTERM makes it unmount.
    server_pid: int | None  # The process that answers requests. It is replaced if it dies.
    log: str | None  # The log's path, or None in the foreground, where stderr is used.


class Unmounted(TypedDict):
    mountpoint: str
    recorded: bool  # Whether a working set was stored.


class MountVerbs(Verbs):
    def mount(
        self,
        ref: str | None,
        mountpoint: StrPath,
        *,
        detach: bool = True,
        record: bool = False,
        allow_other: bool = False,
        trace: StrPath | None = None,
        on_ready: Callable[[Mounted], None] | None = None,
    ) -> Mounted:
        """Mount a snapshot read-only, or with no `ref` the whole store as name/tag/.

        Other processes serve the mount, so the calling process can safely read from it. With
        `detach`, this returns as soon as the mount answers. Without it, this calls `on_ready` at
        that point, and returns only after the unmount. With `record`, the data that was read is
        stored as the snapshot's working set at unmount.
        """
        from snapfs.mount import control, mountinfo, status
        from snapfs.mount.plan import MountPlan

        if record:
            from snapfs.repository import Repository

            if ref is None:
                raise UsageError("a working set belongs to one snapshot. Give --record a REF.")
            Repository.open(self._settings, writable=True).close()
        path = mountinfo.resolve(mountpoint)
        plan = MountPlan(
            settings=self._settings,
            ref=ref,
            path=path,
            detach=bool(detach),
            record=bool(record),
            trace=os.path.abspath(os.fsdecode(trace)) if trace else None,
            allow_other=bool(allow_other),
        )
        with control.start(plan) as running:
            facts = running.facts()
            mounted = Mounted(
                mountpoint=path,
                ref=facts.ref,
                id=facts.id,
                pid=running.holder(status.KEEPER),
                server_pid=running.holder(status.SERVER),
                log=f"{running.path}.log" if detach else None,
            )
            if on_ready:
                on_ready(mounted)
            if not detach:
                running.wait()
        return mounted

    def unmount(self, mountpoint: StrPath, *, lazy: bool = False) -> Unmounted:
        """Unmount, and return once the server has ended and any working set is stored.

        With `lazy` the path is freed at once even if it is busy, and open files keep working.
        """
        from snapfs.mount import control, mountinfo

        path = mountinfo.resolve(mountpoint)
        facts = control.unmount(self._settings.state, path, lazy=lazy)
        return Unmounted(mountpoint=path, recorded=facts.recorded)
