"""Noting in the store that a snapshot was started, at no cost to the start.

A replica's first pin comes after a minute, and many replicas end sooner. So each start is also
noted a moment after the workload runs, or at its end if that comes first. A write to S3 loads
boto3, which is slow and large, so a short-lived process of its own does that write.

The worker has a stamp for each snapshot: an empty file whose modification time says when the next
note is due. So all of a worker's starts of one snapshot cost one write an hour.
"""

import logging
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import msgspec

from snapfs import launcher
from snapfs.chunker.ids import chunk_id
from snapfs.errors import ReadOnlyError, SnapfsError
from snapfs.repository import Repository
from snapfs.repository.pins import RENEWAL
from snapfs.restore.errors import RestoreError
from snapfs.settings import Settings

log = logging.getLogger(__name__)

# Seconds between a workload's start and its note, in which its first answer has the CPU to itself.
DELAY = 2.0
# Seconds for which other starts leave the note to the one that has begun it. If that one has failed
# or was killed, the next start after this time tries again.
CLAIM = 60.0
# The longest that a replica's end waits for a directory to take the note, or for the process that
# writes it to be launched. Either takes a fraction of this unless the worker is in trouble.
END_TIMEOUT = 2.0


class Note(msgspec.Struct):
    settings: Settings
    id: str


@contextmanager
def noting(repository: Repository, id: str, is_running: Callable[[], bool]) -> Iterator[None]:
    """Note the start of a snapshot, soon after `is_running` or else when the block ends.

    This starts a thread, never fails, and does nothing where the store can't be written.
    """
    ended = threading.Event()

    def run() -> None:
        while not (is_running() or ended.wait(DELAY / 4)):
            pass
        ended.wait(DELAY)
        # Nobody waits for the writer, so it must not try for longer than its claim lasts.
        deadline = min(repository.settings.retry_deadline or CLAIM, CLAIM)
        note = Note(repository.settings._replace(retry_deadline=deadline), id)
        try:
            if not _claim(_stamp(note)):
                return
            if repository.is_local:
                write(note, [])
            else:
                launcher.launch(write, note, [], "the process that notes a start")
        except (OSError, RestoreError, SnapfsError) as error:
            log.info("the start was not noted for `snapfs gc --unused`: %s", error)

    thread = threading.Thread(target=run, name="start", daemon=True)
    if repository.is_writable:
        thread.start()
    try:
        yield
    finally:
        ended.set()
        if thread.is_alive():
            thread.join(END_TIMEOUT)


def write(note: Note, _fds: list[int]) -> None:
    # A worker that may only read would be refused again, so it waits for the full hour too.
    with Repository.open(note.settings) as repository, suppress(ReadOnlyError):
        repository.pins.note_use(note.id)
    _postpone(stamp := _stamp(note), RENEWAL)
    with suppress(OSError), os.scandir(os.path.dirname(stamp)) as stamps:
        for other in stamps:
            if other.stat().st_mtime < time.time():  # It postpones nothing any more.
                os.unlink(other)


def _stamp(note: Note) -> str:
    name = chunk_id(os.fsencode(f"{note.settings.store} {note.id}"))[:16].hex()
    return os.path.join(note.settings.state, "started", name)


def _claim(stamp: str) -> bool:
    """Say whether a note is due, and if so keep the worker's other starts from writing it too."""
    with suppress(OSError):
        # A time that is further ahead was set before the clock was turned back.
        if 0 < os.stat(stamp).st_mtime - time.time() <= RENEWAL:
            return False
    with suppress(OSError):  # A full disk must not keep the start from counting.
        os.makedirs(os.path.dirname(stamp), 0o700, exist_ok=True)
        os.close(os.open(stamp, os.O_WRONLY | os.O_CREAT, 0o600))
    _postpone(stamp, CLAIM)
    return True


def _postpone(stamp: str, seconds: float) -> None:
    with suppress(OSError):
        os.utime(stamp, (due := time.time() + seconds, due))
