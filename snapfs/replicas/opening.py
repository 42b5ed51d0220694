"""Opening a replica's snapshot on a thread, so that its round trips pass while modules load."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from queue import SimpleQueue

from snapfs.errors import SnapfsError, UsageError
from snapfs.format.head import Head
from snapfs.format.ref import Ref
from snapfs.reader import Reader, Snapshot
from snapfs.restore.plan import Plan
from snapfs.settings import Settings
from snapfs.store.base import ReadableStore

log = logging.getLogger(__name__)


class Opening:
    def __init__(self, settings: Settings, plan: Plan, source: str) -> None:
        self._ref, self._plan = Ref.parse(source), plan
        self.reader = Reader(settings)
        require_trust(settings.store, self._ref)
        self._outcome: SimpleQueue[Snapshot | Exception] = SimpleQueue()
        threading.Thread(target=self._open, name="open", daemon=True).start()

    def wait(self) -> Snapshot:
        if isinstance(snapshot := self._outcome.get(), Exception):
            raise snapshot
        if self._plan.command is None and not isinstance(snapshot.description.get("runtime"), str):
            way_out = "`snapfs run` starts it" if snapshot.head.kind == "image" else "Mount it"
            raise SnapfsError(
                f"{self._ref} can't be restored: it holds files, but no process. {way_out}, "
                "and `snapfs checkpoint` makes a snapshot that can be restored."
            )
        if self._plan.record_missing and snapshot.workset is None:
            snapshot = Snapshot(self.reader, snapshot.head, record=True)
        if self._restores_gpu(snapshot.head):
            snapshot.read_memory_directly()
        return snapshot

    def cancel(self) -> None:
        """End every wait for the store, from any thread."""
        self._outcome.put(SnapfsError("the start was cancelled."))
        threading.Thread(target=self.reader.close, daemon=True).start()

    def _open(self) -> None:
        try:
            record = self._plan.record
            with warning_of_plain_http(self.reader.store, self._ref):
                snapshot = self.reader.open(self._ref, record=record, at_once=self._unchecked)
            self._outcome.put(snapshot)
        except Exception as error:
            self._outcome.put(error)

    def _unchecked(self, head: Head) -> bool:
        """A worker is asked about its GPUs, which takes a while, before anything is downloaded."""
        return not self._restores_gpu(head)

    def _restores_gpu(self, head: Head) -> bool:
        return self._plan.command is None and "gpu" in head.description


def require_trust(store: str, ref: Ref) -> None:
    """Anyone on the way can answer for a name over plain HTTP, but nobody can forge an id."""
    if ref.id or not store.lower().startswith("http://"):
        return
    from urllib.parse import urlsplit

    if not _is_loopback(host := urlsplit(store).hostname or ""):
        raise UsageError(
            f"a replica runs as root, and plain http:// can't prove what {ref} names on {host}. "
            f"Pin it as {ref.name}@ID with the full id from `snapfs ls`, or use https://."
        )


@contextmanager
def warning_of_plain_http(store: ReadableStore, ref: Ref) -> Iterator[None]:
    """Warn if the block looks an unpinned ref up on another host without TLS.

    S3 signs requests but not replies, so the danger is that of `require_trust`. The endpoint can
    come from many settings, and is known for certain only once a request has been sent.
    """
    try:
        yield
    finally:
        if not ref.id and (hosts := sorted(h for h in store.plain_hosts if not _is_loopback(h))):
            log.warning(
                "a replica runs as root, and plain HTTP can't prove what %s names on %s. Pin it "
                "as %s@ID with the full id from `snapfs ls`, or use an https:// endpoint.",
                ref,
                hosts[0],
                ref.name,
            )


def _is_loopback(host: str) -> bool:
    from ipaddress import ip_address

    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
