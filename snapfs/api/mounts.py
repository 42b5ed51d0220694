"""Mounting and unmounting."""

import os
from collections.abc import Callable
from typing import TypedDict

from snapfs.api.base import StrPath, Verbs
from snapfs.errors import UsageError


class Mounted(TypedDict):
    mountpoint: str
    ref: str | None  # None, like `id`, for a whole store.
    id: str | None
    pid: int | None  # The process that holds the mount. SIGTERM makes it unmount.
    server_pid: int | None  # The one that answers requests. It is replaced if it dies.
    log: str | None  # None in the foreground, where the log is stderr.


class Unmounted(TypedDict):
    mountpoint: str
    recorded: bool  # Whether a working set was stored.


class Mounts(Verbs):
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

        Other processes serve the mount, so the caller may use it. This returns once it answers;
        without `detach` it calls `on_ready` then, and returns once it is unmounted. With `record`,
        what was read becomes the snapshot's working set at unmount.
        """
        from snapfs.mount import control, mountinfo, status
        from snapfs.mount.plan import Plan

        if record:
            from snapfs.store import writable_store_of

            if ref is None:
                raise UsageError("a working set belongs to one snapshot. Give --record a REF.")
            writable_store_of(self._settings).close()
        path = mountinfo.resolve(mountpoint)
        timeline = os.path.abspath(trace) if trace else None
        settings = self._settings._replace(hooks={})  # A plan must fit in a pipe's buffer.
        plan = Plan(settings, ref, path, detach, record, timeline, allow_other)
        with control.start(plan) as running:
            facts = running.facts()
            mounted = Mounted(
                mountpoint=path,
                ref=facts["ref"],
                id=facts["id"],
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
        return Unmounted(mountpoint=path, recorded=facts.get("recorded", False))
