"""The files that a container has written before its snapshot, which are no part of CRIU's dump.

    changes/     the upper folder of its root filesystem
    volume-N/    the new files in its Nth volume, if that lasts only as long as the pod

A restore writes them all before the container runs.
"""

import os
from concurrent.futures import Future
from typing import TYPE_CHECKING, cast

from snapfs.node.wrapper import folders, volumes
from snapfs.node.wrapper.key import Fit
from snapfs.reader import Snapshot
from snapfs.restore import parallel, registry
from snapfs.restore.dump import Dump
from snapfs.restore.linux import syscalls
from snapfs.restore.replica import Replica
from snapfs.restore.step import Step

if TYPE_CHECKING:
    from snapfs.publish.tree import Tree

UPPER = b"changes"

_OVERLAYS = (b"trusted.overlay.", b"user.overlay.")
# The overlay's other attributes hold file handles, which mean nothing on another node.
_PORTABLE = (b".opaque", b".redirect", b".metacopy")


class ChangesStep(Step):
    _writing: Future[None] | None = None

    def __init__(self, fit: Fit, journal: int | None = None) -> None:
        """A restore lists what it puts into volumes in `journal`, for `folders.undo`."""
        self._fit, self._journal = fit, journal

    def before_first_snapshot(self, replica: Replica) -> None:
        for volume in self._fit.volumes:
            volumes.check_unchanged(volume)

    def describe(self, dump: Dump) -> None:
        for number, volume in enumerate(self._fit.volumes):
            volumes.check_unchanged(volume)  # Only now, with the container frozen, is that certain.
            if volume.kind == "scratch" and os.path.isdir(volume.source):
                os.mkdir(copy := os.path.join(dump.folder, name := f"volume-{number}"), 0o700)
                known = volume.stamps
                folders.copy(volume.source, copy, lambda path: path not in known, None)  # noqa: B023
                if os.listdir(copy):
                    dump.trees[name.encode()] = copy
        # A process from `exec` isn't frozen, and could swap a folder for a link to the node's.
        upper = syscalls.open_confined(self._fit.overlay.upper)
        dump.cleanup.callback(os.close, upper)
        dump.trees[UPPER] = _portable(f"/proc/{os.getpid()}/fd/{upper}/.")
        dump.hold_for_upload = True

    def begin(self, replica: Replica) -> None:
        if replica.plan.is_restore:
            self._writing = parallel.background("changes", lambda: self._write(replica))

    def staged(self, replica: Replica) -> None:
        assert self._writing
        with replica.phase("files"):
            self._writing.result()

    def settle(self) -> None:
        """Wait until nothing more is written, whether or not that has succeeded."""
        if self._writing:
            self._writing.exception()

    def _write(self, replica: Replica) -> None:
        from snapfs.extract import extract

        snapshot, overlay = cast(Snapshot, replica.source), self._fit.overlay
        overlay.clear()
        extract(snapshot, overlay.upper, below=UPPER)
        overlay.refresh()
        for number, volume in enumerate(self._fit.volumes):
            name = f"volume-{number}"
            if volume.kind == "scratch" and snapshot.find(name.encode()):
                # `extract` needs a folder that no other container can change meanwhile.
                extract(snapshot, copy := os.path.join(replica.folder, name), below=name.encode())
                folders.copy(copy, volume.source, lambda _: True, self._journal)
                registry.remove_folder(copy)


def _portable(upper: str) -> "Tree":
    from snapfs.publish.tree import Scan

    for entry, load in Scan(upper, resolve=False):
        kept = (
            x for x in entry.xattrs if not x[0].startswith(_OVERLAYS) or x[0].endswith(_PORTABLE)
        )
        yield entry._replace(xattrs=tuple(kept)), load
