"""Operations that examine a snapshot or a worker: inspect, diff and doctor."""

import os
from contextlib import suppress
from typing import TYPE_CHECKING

from snapfs.api.base import StrPath, Verbs
from snapfs.api.node import CONTAINERD
from snapfs.errors import CorruptError, NotFoundError

if TYPE_CHECKING:
    from snapfs.doctor.finding import Finding
    from snapfs.maintenance.results import Difference, Inspection


class InspectionVerbs(Verbs):
    def inspect(self, ref: str) -> "Inspection":
        """Report a snapshot's size, shared data, working set and requirements on a worker."""
        from snapfs.format.ref import Ref
        from snapfs.maintenance.inspect import inspect
        from snapfs.reader import Reader

        with Reader(self._settings) as reader:
            snapshot = reader.open(name := Ref.parse(ref), hot=False)
            workset = None
            # A missing or damaged working set is ignored here, just as it is at a start.
            with suppress(NotFoundError, CorruptError):
                workset = reader.repository.records.read_workset(snapshot.id)
            return inspect(snapshot, name, workset)

    def diff(self, old: str, new: str) -> "Difference":
        """List the entries that differ between two snapshots."""
        from snapfs.format.ref import Ref
        from snapfs.maintenance.diff import diff
        from snapfs.reader import Reader

        with Reader(self._settings) as reader:
            return diff(*(reader.open(Ref.parse(ref), hot=False) for ref in (old, new)))

    def doctor(
        self, *, pid: int | None = None, ref: str | None = None, containerd: StrPath | None = None
    ) -> "list[Finding]":
        """Check this worker and its store, or with `pid` whether a process can be checkpointed.

        The store's throughput is measured on `ref`, or else on whatever the store holds. A
        Kubernetes node is checked too. `containerd` is the path of its socket, or "off".
        """
        from snapfs.doctor import process, store, worker
        from snapfs.format.ref import Ref

        if pid is not None:
            return process.check(self._settings, pid)
        sample = Ref.parse(ref) if ref else None
        findings = [*worker.check(self._settings), *store.check(self._settings, sample)]
        address = os.fsdecode(containerd or CONTAINERD).removeprefix("unix://")
        if address.lower() != "off" and (containerd or os.path.exists(address)):
            from snapfs.doctor import node  # gRPC is slow to load.

            findings += node.check(os.path.abspath(address), is_required=bool(containerd))
        return findings
