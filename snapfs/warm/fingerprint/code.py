"""Compares code files by content, usually at the cost of only one `stat` for each.

A snapshot lists each file with its digest. A worker hashes its own copy once, and caches the digest
with the file's stamp: its inode, size, mtime and ctime. While the stamp stays the same, so does the
content, because no system call can set a file's ctime. The cache file only saves time, and is safe
to delete.
"""

import json
import os
import shutil
import stat
import time
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import accumulate

from blake3 import blake3

from snapfs.restore.steps.files import content
from snapfs.restore.steps.files.content import BLOCK_SIZE

# A library larger than this is identified by its build id and size, as CRIU does. Hashing all of
# torch and CUDA would read gigabytes at a worker's first start.
LARGE_LIBRARY = 8 << 20
BUILD_ID_NOTE = b"\x03\0\0\0GNU\0"
HEADER_SIZE = 4096
# File times are coarse, so a file that changed this recently can change again and keep its stamp.
# Such a file is hashed again at the next check.
SETTLED_NS = 2_000_000_000
PACKAGE_MARKS = (".dist-info", ".egg-info", ".egg-link", ".pth")
# An entry "NAME on PATH" in a listing stands for the location at which PATH finds that program.
ON_PATH = " on PATH"
MISSING = "missing"
SAMPLED = "~"  # A digest with this prefix covers only a file's size and a sample of its content.

Listing = Mapping[str, str]  # From a path to its digest.
CachedDigest = tuple[str, str]  # A file's digest, and its stamp at the time of hashing.


class Code:
    def __init__(self, cache_file: str, search_path: str | None = None) -> None:
        """`cache_file` is where this worker keeps the digests that it has computed.

        `search_path` is the workload's PATH, if that is not this process's own.
        """
        self._cache_file, self._search_path = cache_file, search_path
        self._id: str | None = None
        self._files: dict[str, CachedDigest] = {}
        with suppress(OSError, ValueError, TypeError), open(cache_file, "rb") as file:
            listing_id, rows = json.load(file)
            self._files = {path: (digest, stamp) for path, digest, stamp in rows}
            self._id = listing_id

    def listing(self, paths: Iterable[str]) -> Listing:
        """Return the digests of these files as they are now."""
        paths = sorted(paths)
        sampled = _too_large_to_hash(paths)
        files = {path: self._current_digest(path, path in sampled) for path in paths}
        listing = {path: known[0] for path, known in files.items()}
        self._save(identify(listing), files)
        return listing

    def changes(
        self, listing_id: str, load: Callable[[], Listing], optional: Container[str] = ()
    ) -> Iterator[str]:
        """Yield the paths whose content differs from a listing. The `optional` may be missing.

        `load` returns the listing. It is called only if the cache file doesn't hold that listing.
        """
        if listing_id == self._id:
            listing: Listing = {path: known[0] for path, known in self._files.items()}
        else:
            listing = load()
        files = {}
        for path, digest in listing.items():
            found, stamp = self._current_digest(path, is_sampled := digest.startswith(SAMPLED))
            # A sample can miss a small edit. So a file that this worker has seen must be untouched.
            seen, seen_stamp = self._files.get(path, ("", ""))
            is_touched = is_sampled and seen == digest and seen_stamp not in ("", stamp)
            if found == digest and not is_touched:
                files[path] = digest, stamp
            elif found == MISSING and path in optional:
                files[path] = digest, ""
            else:
                yield path
        if len(files) == len(listing):
            self._save(listing_id, files)

    def _current_digest(self, path: str, is_sampled: bool) -> CachedDigest:
        if not path.startswith("/"):
            program = shutil.which(path.removesuffix(ON_PATH), path=self._search_path) or ""
            # The program's folder counts as well as the program. A virtual environment's python is
            # a symlink, and the folder that holds the link determines the packages.
            return identify(list(map(os.path.realpath, (os.path.dirname(program), program)))), ""
        try:
            status = os.stat(path)
            stamp, known = content.stamp(status), self._files.get(path)
            if known and known[1] == stamp and known[0].startswith(SAMPLED) == is_sampled:
                return known
            if is_sampled:
                with content.opened(path) as fd:
                    return f"{SAMPLED}{status.st_size} {content.sample(fd, status.st_size)}", stamp
            is_settled = status.st_ctime_ns < time.time_ns() - SETTLED_NS
            return _digest(path, status), stamp if is_settled else ""
        except OSError:
            return MISSING, ""

    def _save(self, listing_id: str, files: dict[str, CachedDigest]) -> None:
        if (listing_id, files) == (self._id, self._files):
            return
        self._id, self._files = listing_id, files
        with suppress(OSError):
            os.makedirs(os.path.dirname(self._cache_file), 0o700, exist_ok=True)
            with open(draft := f"{self._cache_file}.{os.getpid()}", "w", encoding="ascii") as file:
                file.write(
                    json.dumps([listing_id, [(path, *known) for path, known in files.items()]])
                )
            os.replace(draft, self._cache_file)


def identify(value: object) -> str:
    return blake3(json.dumps(value, sort_keys=True).encode()).hexdigest(16)


def _too_large_to_hash(paths: Iterable[str]) -> set[str]:
    """Return the largest files, until what is left of the large ones can be hashed at a start."""
    sizes = {}
    for path in paths:
        with suppress(OSError):
            if os.path.isabs(path) and (size := os.path.getsize(path)) > LARGE_LIBRARY:
                with content.opened(path) as fd:
                    if not _has_build_id(os.pread(fd, HEADER_SIZE, 0)):
                        sizes[path] = size
    smallest_first = sorted(sizes, key=sizes.__getitem__)
    totals = zip(smallest_first, accumulate(map(sizes.__getitem__, smallest_first)), strict=True)
    return {path for path, total in totals if total > content.HASHED_BYTES}


def _has_build_id(header: bytes) -> bool:
    return header[:4] == b"\x7fELF" and BUILD_ID_NOTE in header


def _digest(path: str, status: os.stat_result) -> str:
    if stat.S_ISDIR(status.st_mode):
        return identify(sorted(name for name in os.listdir(path) if name.endswith(PACKAGE_MARKS)))
    if not stat.S_ISREG(status.st_mode):
        return MISSING
    with open(path, "rb", buffering=0) as file:
        header = file.read(HEADER_SIZE)
        hasher = blake3(header, max_threads=blake3.AUTO if status.st_size > BLOCK_SIZE else 1)
        if status.st_size > LARGE_LIBRARY and _has_build_id(header):
            return hasher.update(b"%d" % status.st_size).hexdigest(16)
        while block := file.read(min(status.st_size + 1, BLOCK_SIZE)):
            hasher.update(block)
    return hasher.hexdigest(16)
