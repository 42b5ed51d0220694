"""Mapped files that stay outside a snapshot, so that each worker needs its own copy.

CRIU checks the size of mapped files, and the build id of programs. For data, a sample of the
content is compared too.
"""

import os
import zlib
from collections.abc import Iterable, Sequence
from contextlib import suppress

from snapfs.restore.description import MappedFile
from snapfs.restore.dump import Dump
from snapfs.restore.errors import RestoreError

# These samples are enough to distinguish two models' weights, and reading them takes milliseconds
# however large the file is.
SAMPLES, SAMPLE_SIZE = 64, 16 << 10
SAME_FILES = "Put the same file on this worker, or take the snapshot again."


def note_mapped(dump: Dump) -> list[MappedFile]:
    noted = []
    for path in sorted(_mapped_paths(process.host for process in dump.processes())):
        with suppress(OSError), open(path, "rb", buffering=0) as file:
            status = os.fstat(file.fileno())
            if file.read(4) != b"\x7fELF":
                size, sample = status.st_size, _sample(file.fileno(), status.st_size)
                noted.append(
                    MappedFile(path=path, size=size, mtime_ns=status.st_mtime_ns, sample=sample)
                )
    return noted


def check_mapped(noted: Sequence[MappedFile]) -> None:
    for mapped in noted:
        try:
            with open(mapped.path, "rb", buffering=0) as file:
                status = os.fstat(file.fileno())
                if status.st_size == mapped.size and (
                    status.st_mtime_ns == mapped.mtime_ns
                    or _sample(file.fileno(), status.st_size) == mapped.sample
                ):
                    continue
            problem = "has changed"
        except OSError as error:
            problem = f"can't be opened ({error.strerror})"
        raise RestoreError(f"{mapped.path} {problem}. {SAME_FILES}")


def _mapped_paths(pids: Iterable[int]) -> set[str]:
    """Return the paths of the mapped regular files, leaving out shared writable mappings."""
    paths = set()
    for pid in pids:
        with open(f"/proc/{pid}/maps", "rb") as maps:
            for _, access, _, _, _, *name in (line.rstrip(b"\n").split(None, 5) for line in maps):
                if name and not (b"w" in access and b"s" in access):
                    paths.add(os.fsdecode(name[0]))
    return {
        path
        for path in paths
        if path.startswith("/") and not path.startswith("/dev/") and os.path.isfile(path)
    }


def _sample(fd: int, size: int) -> int:
    checksum = 0
    for offset in range(0, size, max(size // SAMPLES, SAMPLE_SIZE)):
        checksum = zlib.crc32(os.pread(fd, SAMPLE_SIZE, offset), checksum)
    return checksum
