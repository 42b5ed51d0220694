"""The cache's index: a hash table on disk that says where each key's bytes lie.

The table has levels, each eight times as large as the one before, in one sparse file. A key has one
bucket in each level, and goes into the first that has room. So the table grows without ever being
rebuilt, and a reader needs no lock. An entry is dead once its data file is gone, and its slot is
then used again. An entry may be wrong in any way, since all bytes are checked when they are read.

The file is never mapped, because truncating it would then kill every process that uses it.
"""

import os
import struct
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from snapfs.cache import locks

_KEY = 16  # An entry holds this many bytes of its key.
_ENTRY = struct.Struct("<16s8sII")
_EMPTY = bytes(_ENTRY.size)
_SLOTS = 16
_BUCKET = _SLOTS * _ENTRY.size
# The first level holds 8,192 entries, which is 2 GiB of usual chunks. All hold 300 million.
_FIRST_BUCKETS, _GROWTH, _LEVELS = 512, 8, 6
# A writer locks its buckets for microseconds. After this long, the holder is taken to be stopped.
_LOCK_WAIT = 0.02


class Location(NamedTuple):
    file: bytes  # The name of a data file, as eight bytes.
    offset: int
    size: int


def find(fd: int, key: bytes) -> Location | None:
    key = key[:_KEY]
    for _, bucket in _buckets(fd, key):
        if (at := _slot_of(bucket, key)) >= 0:
            return Location(*_ENTRY.unpack_from(bucket, at)[1:])
        if _slot_of(bucket, _EMPTY) >= 0:  # No key has ever overflowed from this bucket.
            break
    return None


def insert(fd: int, key: bytes, location: Location, exists: Callable[[bytes], bool]) -> None:
    """Add or replace an entry. `exists` tells whether a data file is still there."""
    key = key[:_KEY]
    # Keys that share a bucket in any level also share one in the first, so one lock covers all.
    stripe, deadline = _number(key) % _FIRST_BUCKETS, time.monotonic() + _LOCK_WAIT
    while not locks.try_lock(fd, stripe, 1) and time.monotonic() < deadline:
        time.sleep(_LOCK_WAIT / 100)
    try:
        for start, bucket in _buckets(fd, key):
            if (at := _free_slot(bucket, key, exists)) >= 0:
                os.pwrite(fd, _ENTRY.pack(key, *location), start + at)
                return
    finally:
        locks.unlock(fd, stripe, 1)


def _free_slot(bucket: bytes, key: bytes, exists: Callable[[bytes], bool]) -> int:
    if (at := _slot_of(bucket, key)) >= 0 or (at := _slot_of(bucket, _EMPTY)) >= 0:
        return at
    for slot, (_, file, _, _) in enumerate(_ENTRY.iter_unpack(bucket)):
        if not exists(file):
            return slot * _ENTRY.size
    return -1


def _buckets(fd: int, key: bytes) -> Iterator[tuple[int, bytes]]:
    """Yield the offset and content of a key's bucket in each level."""
    number, first, count = _number(key), 0, _FIRST_BUCKETS
    for _ in range(_LEVELS):
        start = (first + number % count) * _BUCKET
        yield start, os.pread(fd, _BUCKET, start).ljust(_BUCKET, b"\0")
        first, count = first + count, count * _GROWTH


def _slot_of(bucket: bytes, prefix: bytes) -> int:
    """Return the offset of the first entry that starts with these bytes, or -1."""
    at = bucket.find(prefix)
    while at > 0 and at % _ENTRY.size:
        at = bucket.find(prefix, at + -at % _ENTRY.size)
    return at


def _number(key: bytes) -> int:
    return int.from_bytes(key[:8], "little")
