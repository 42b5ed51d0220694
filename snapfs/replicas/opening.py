"""Opening a replica's snapshot on a thread, so that its round trips pass while modules load."""

import threading
from queue import SimpleQueue

from snapfs.errors import SnapfsError
from snapfs.format import description
from snapfs.format.head import Head
from snapfs.format.ref import Ref
from snapfs.reader import Reader, Snapshot
from snapfs.replicas.trust import require_trust, warning_of_plain_http
from snapfs.restore.plan import Plan
from snapfs.settings import Settings


class Opening:
    def __init__(self, settings: Settings, plan: Plan, source: str) -> None:
        self._ref, self._plan = Ref.parse(source), plan
        self._reader = Reader(settings)
        require_trust(settings, self._ref)
        self._outcome: SimpleQueue[Snapshot | Exception] = SimpleQueue()
        threading.Thread(target=self._open, name="open", daemon=True).start()

    def wait(self) -> Snapshot:
        if isinstance(snapshot := self._outcome.get(), Exception):
            raise snapshot
        if self._plan.is_restore and not description.of(snapshot.head).runtime:
            way_out = "`snapfs run` starts it" if snapshot.head.kind == "image" else "Mount it"
            raise SnapfsError(
                f"{self._ref} can't be restored: it holds files, but no process. {way_out}, "
                "and `snapfs checkpoint` makes a snapshot that can be restored."
            )
        is_wanted = self._plan.recording in ("if missing", "by default")
        if is_wanted and snapshot.workset is None and self._reader.repository.is_writable:
            snapshot = Snapshot(self._reader, snapshot.head, recording=True)
        if self._restores_gpu(snapshot.head) and (count := self._reader.settings.gpu_fillers):
            self._reader.fetcher.workers.count = count
        return snapshot

    def cancel(self) -> None:
        """End every wait for the store, from any thread."""
        self._outcome.put(SnapfsError("the start was cancelled."))
        threading.Thread(target=self._reader.close, daemon=True).start()

    def _open(self) -> None:
        try:
            with warning_of_plain_http(self._reader.repository, self._ref):
                snapshot = self._reader.open(
                    self._ref,
                    recording=self._plan.recording == "on",
                    prefers_cache=self._plan.prefers_cache,
                    # Nothing is downloaded for a GPU before the worker's own have been checked.
                    at_once=lambda head: not self._restores_gpu(head),
                )
            self._outcome.put(snapshot)
        except Exception as error:
            self._outcome.put(error)

    def _restores_gpu(self, head: Head) -> bool:
        return self._plan.is_restore and description.of(head).gpu is not None
