"""Reading snapshots lazily. One reader serves a whole process: both its mount and its pager.

A read starts in `snapshot`, which finds the chunks that it needs. The `fetcher` takes those from a
cache or from the repository, in the order that the `queue` decides.
"""

import threading
from collections.abc import Callable

from snapfs.format.head import Head
from snapfs.format.ref import Ref, Target
from snapfs.format.workset import WorkingSet
from snapfs.reader.base import BaseReader
from snapfs.reader.fetcher import NotReady
from snapfs.reader.snapshot import File, Node, Snapshot
from snapfs.telemetry import trace

__all__ = ["BaseReader", "File", "Node", "NotReady", "Reader", "Snapshot"]


class Reader(BaseReader):
    def open(
        self,
        ref: Ref,
        *,
        recording: bool = False,
        hot: bool = True,
        at_once: Callable[[Head], bool] = bool,
        prefers_cache: bool = False,
    ) -> Snapshot:
        """Open a snapshot in two round trips, and start to stream its working set.

        With `recording`, the snapshot ignores its working set and notes what is read from it.
        Without `hot`, nothing is fetched until it is read. If `at_once(head)` is false, the working
        set is streamed only once the caller calls `Snapshot.stream_working_set`.

        With `prefers_cache`, a pinned ref may open in no round trip. That is for a snapshot that
        this worker has used since its last failure, and keeps pinned.
        """
        with trace.span("phase", "open"):
            target = self.repository.refs.resolve(ref)
            cached = self.cached_records(target.id) if prefers_cache else None
            head, workset = cached or self._records(target, with_workset=hot and not recording)
            snapshot = Snapshot(self, head, recording=recording)
            snapshot.workset = workset
            if at_once(snapshot.head):
                snapshot.stream_working_set()
            return snapshot

    def _records(self, target: Target, with_workset: bool) -> tuple[Head, WorkingSet | None]:
        worksets: list[WorkingSet | None] = []
        loading = threading.Thread(
            target=lambda: worksets.append(self.workset(target.id)), name="workset", daemon=True
        )
        if with_workset:
            loading.start()
        head = self.head(target)
        if with_workset:
            loading.join()
        return head, worksets[0] if worksets else None
