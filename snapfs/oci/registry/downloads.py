"""An image's layers, downloaded in parallel and readable while they arrive.

Flattening reads the lower layers twice, so they are kept on disk. They lie side by side in one
file that has no name, which the kernel therefore removes however this process ends.
"""

import os
import shutil
import tempfile
import threading
import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import IO

from snapfs import text
from snapfs.oci.manifest import blob_name
from snapfs.oci.registry.errors import RegistryError
from snapfs.oci.registry.session import RegistrySession
from snapfs.oci.registry.transport import CONNECTIONS
from snapfs.oci.stream import BLOCK_BYTES
from snapfs.restore.linux import syscalls

# `close` waits this long for the threads. One whose server is silent ends by itself later.
CLOSE_SECONDS = 0.5


class _Download:
    def __init__(self, digest: str, offset: int, size: int) -> None:
        self.digest, self.offset, self.size = digest, offset, size
        self.arrived = 0


class Downloads:
    """`Blobs` whose names are those in an OCI layout. The first read starts all downloads."""

    def __init__(
        self, session: RegistrySession, sizes: Mapping[str, int], folders: Sequence[str]
    ) -> None:
        """`sizes` is by digest, in the order of use. The first of `folders` with room is used."""
        self._session, self._folders = session, folders
        self._blobs: dict[str, _Download] = {}
        self._total = 0
        for digest, size in sizes.items():
            self._blobs[blob_name(digest)] = _Download(digest, self._total, size)
            self._total += size
        self._waiting = deque(self._blobs.values())
        self._changed = threading.Condition()
        self._failure: BaseException | None = None
        self._is_closed = False
        self._file: IO[bytes] | None = None
        self._threads: list[threading.Thread] = []

    def size(self, name: str) -> int | None:
        return self._blobs[name].size

    def offset(self, name: str) -> int:
        return self._blobs[name].offset

    def read(self, name: str) -> Iterator[bytes]:
        """Yield a blob's bytes as they arrive. The failure of any download ends this at once."""
        blob, file = self._blobs[name], self._file or self._start()
        for start in range(0, blob.size, BLOCK_BYTES):
            end = min(start + BLOCK_BYTES, blob.size)
            with self._changed:
                while blob.arrived < end and not self._failure:
                    self._changed.wait()
            if self._failure:
                raise self._failure
            yield os.pread(file.fileno(), end - start, blob.offset + start)

    def close(self) -> None:
        self._is_closed = True
        deadline = time.monotonic() + CLOSE_SECONDS
        for thread in self._threads:
            thread.join(max(0, deadline - time.monotonic()))
        if self._file:
            self._file.close()

    def _start(self) -> IO[bytes]:
        self._file, folder = self._create()
        for _ in range(min(CONNECTIONS, len(self._waiting))):
            # Each thread has a descriptor of its own, because it may outlive `close`.
            arguments = os.dup(self._file.fileno()), folder
            thread = threading.Thread(target=self._work, args=arguments, name="pull", daemon=True)
            thread.start()
            self._threads.append(thread)
        return self._file

    def _create(self) -> tuple[IO[bytes], str]:
        causes = []
        for folder in self._folders:
            try:
                os.makedirs(folder, 0o700, exist_ok=True)
                if (free := shutil.disk_usage(folder).free) >= self._total:
                    return tempfile.TemporaryFile(dir=folder, buffering=0), folder
                causes.append(f"{folder} has {text.size(free)} free")
            except OSError as error:
                causes.append(f"{folder}: {error.strerror}")
        raise self._no_room("; ".join(causes))

    def _work(self, fd: int, folder: str) -> None:
        try:
            while blob := self._next():
                self._fetch(blob, fd, folder)
        except BaseException as error:
            with self._changed:
                self._failure = self._failure or error
                self._changed.notify_all()
        finally:
            os.close(fd)

    def _next(self) -> _Download | None:
        with self._changed:
            is_over = self._is_closed or self._failure or not self._waiting
            return None if is_over else self._waiting.popleft()

    def _fetch(self, blob: _Download, fd: int, folder: str) -> None:
        for block in self._session.blob(blob.digest, blob.size):
            if self._is_closed:
                return
            try:
                syscalls.pwrite_all(fd, block, blob.offset + blob.arrived)
            except OSError as error:
                raise self._no_room(f"{folder}: {error.strerror}") from None
            with self._changed:
                before, blob.arrived = blob.arrived, blob.arrived + len(block)
                if blob.arrived == blob.size or before % BLOCK_BYTES + len(block) >= BLOCK_BYTES:
                    self._changed.notify_all()

    def _no_room(self, cause: str) -> RegistryError:
        return RegistryError(
            f"its layers need {text.size(self._total)} of disk while they are read "
            f"({text.printable(cause)}). Make room, or point SNAPFS_CACHE at a larger disk."
        )
