"""Recognizes OpenSSL's random generators in a process's memory. This module does no I/O.

Each generator (a DRBG) stores the pid under which it was last seeded, as its `fork_id`. Before
every draw it compares that with `getpid()`, and on a mismatch it reseeds itself from the kernel.
That protects a forked child, but a replica has the same pid as its original. So snapfs overwrites
the fork id with a number that can't be a pid, and OpenSSL then treats the restore as a fork.

No code is injected and no symbol is needed, so this covers every thread, every copy of the library
and stripped static builds, whatever the process was doing when it was frozen. In return it depends
on this part of a private structure, shown in 64-bit words:

    OpenSSL 3 and 4:  14 or 15 pointers, fork_id, strength, max_request, six length limits
    OpenSSL 1.1.1:    lock, parent, type, fork_id, two pointers, and from strength on the same

A word is overwritten only if the limits have OpenSSL's exact values, the word is the process's own
pid, and the structure points into the process's own address space. A generator with any other fork
id was inherited through a fork, and is going to reseed anyway.
"""

import ctypes
import re
import struct
from collections.abc import Callable, Iterator
from typing import NamedTuple

from snapfs.restore.linux import syscalls

NO_PID = struct.pack("=i", -1)
WORD = 8

# Releases before the oldest don't store a pid. Releases after the newest have not been checked.
OLDEST_VERSION, NEWEST_VERSION = (1, 1, 1, "d"), (4, 1)


class Generator(NamedTuple):
    offset: int  # Where its fork id lies in the pages file.
    # The pointers in its structure. From OpenSSL 3 on, some of them point to the library's code.
    pointers: tuple[int, ...]


class _DrbgLayout(NamedTuple):
    words_before: int  # From the start of the structure to the fork id.
    words_to_strength: int  # From the fork id to `strength`.


_LAYOUTS = _DrbgLayout(words_before=14, words_to_strength=1), _DrbgLayout(3, 3)
_STRENGTHS = 128, 192, 256
_MAX_REQUEST, _UNLIMITED = 1 << 16, (1 << 31) - 1
# Every valid form of a generator's limits. These are eight words: `strength`, `max_request`, the
# minimum and maximum lengths of the entropy and of the nonce, and the maximum lengths of the
# personalization string and of additional input. A CTR generator without a derivation function, as
# in OpenSSL 3.2 and 3.3, takes inputs of exactly its seed length.
_LIMITS = frozenset(
    struct.pack("=8Q", bits, _MAX_REQUEST, *lengths)
    for bits in _STRENGTHS
    for seed in [bits // 8 + 16]
    for lengths in (
        (bits // 8, _UNLIMITED, bits // 16, _UNLIMITED, _UNLIMITED, _UNLIMITED),
        (seed, seed, 0, 0, seed, seed),
    )
)
_LIMITS_SIZE = 8 * WORD
# The search starts at the one byte of `max_request` that isn't zero, since zeros are everywhere.
_SKIPPED = WORD + 2
_PATTERN = re.compile(b"|".join(re.escape(limits[_SKIPPED:]) for limits in sorted(_LIMITS)))
# `wmemchr` finds the value of `max_request` at the speed of memory and without the GIL. After each
# hit, the slower pattern searches this many bytes. That bounds the number of calls to `wmemchr` on
# data that is full of that value.
_WINDOW = 64 << 10
_wmemchr = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int, ctypes.c_size_t)(
    ("wmemchr", syscalls.libc)
)


def find(
    data: bytes,
    offset: int,
    pid: int,
    read: Callable[[int, int], bytes],
    is_mapped: Callable[[int], bool],
) -> Iterator[Generator]:
    """Yield the generators whose fork id lies in `data`, which is at `offset` in a pages file.

    `data` starts and ends on a word. `read` gives other ranges of the file, and is called only for
    a likely generator that crosses an end of `data`.
    """

    def get(at: int, size: int) -> bytes:
        inside = at >= 0 and at + size <= len(data)
        return data[at : at + size] if inside else read(offset + at, size)

    fork_id = struct.pack("=I", pid)
    for limits in (*_whole_limits(data), *_cut_limits(data)):
        for layout in _LAYOUTS:
            at = limits - layout.words_to_strength * WORD
            start = at - layout.words_before * WORD
            if at < 0 or offset + start < 0 or not data.startswith(fork_id, at):
                continue
            if get(limits, _LIMITS_SIZE) in _LIMITS:
                words = struct.unpack(f"={layout.words_before}Q", get(start, at - start))
                if pointers := tuple(filter(is_mapped, words)):
                    yield Generator(offset + at, pointers)
                    break


def _whole_limits(data: bytes) -> Iterator[int]:
    """Yield the positions in `data` where the limits may start."""
    base = ctypes.cast(ctypes.c_char_p(data), ctypes.c_void_p).value or 0
    at = 0
    while at < len(data) and (hit := _wmemchr(base + at, _MAX_REQUEST, (len(data) - at) // 4)):
        start, at = hit - base, hit - base + _WINDOW
        for match in _PATTERN.finditer(data, start, at + _LIMITS_SIZE):
            if match.start() < at and (limits := match.start() - _SKIPPED) % WORD == 0:
                yield limits


def _cut_limits(data: bytes) -> Iterator[int]:
    """Yield the positions where limits may start that end beyond `data`."""
    furthest = len(data) + max(layout.words_to_strength for layout in _LAYOUTS) * WORD
    for at in range(max(len(data) - _LIMITS_SIZE + WORD, 0), furthest, WORD):
        if any(limits.startswith(data[at:]) for limits in _LIMITS):
            yield at
