"""Checking one pack: by its list of contents, or by every byte."""

import threading
from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

from snapfs.errors import CorruptError, NotFoundError, PlainObjectError
from snapfs.format.pack import Chunk
from snapfs.maintenance import walk
from snapfs.publish.offload import Offload
from snapfs.reader.queue import neighbours
from snapfs.repository import Repository
from snapfs.workers.job import Context

# This exceeds a pack's size, so a whole pack takes one request. It is still read chunk by chunk.
REQUEST_BYTES = 128 << 20
# The module of the job, with the one that the codec imports late.
JOB_MODULES = (__name__, "snapfs.chunker.floats")

# Decoding a chunk releases the GIL. If chunks average less than this many bytes, passing the GIL
# between threads costs more than the decoding, so a process decodes one such request at a time.
TINY_CHUNK = 512
_tiny_turn = threading.Lock()

MISSING = "it is missing"
UNLISTED = "it is cut short, or its list of contents is damaged"
PLAIN = "it is not encrypted, so it is never used, and whoever reads the store can read it"
BAD_START = "its first line is damaged"


class PackDamage(NamedTuple):
    problem: str
    chunks: set[int]  # The `hash` of each chunk that is known to be unreadable.

    @property
    def of_whole_pack(self) -> bool:
        return self.problem in (MISSING, UNLISTED, PLAIN, BAD_START)


def check(
    repository: Repository,
    offload: Offload,
    pack: str,
    used: Collection[int],
    read: Callable[[list[Chunk]], list[Chunk]],
) -> PackDamage | None:
    """Check that a pack lists the chunks in use, then check the bytes of those that `read` picks.

    `used` has the `hash` of each chunk that is in use.
    """
    try:
        contents = repository.packs.contents(pack)
    except NotFoundError:
        return PackDamage(MISSING, set(used))
    except PlainObjectError:
        return PackDamage(PLAIN, set())
    except CorruptError:
        return PackDamage(UNLISTED, set())
    chosen = read(contents)
    bad = set(used).difference(map(hash, contents)) | unreadable(offload, chosen)
    if chosen and chosen[0] is contents[0] and not _has_valid_header(repository, pack):
        return PackDamage(BAD_START, bad)
    return PackDamage(f"{len(bad)} of its chunks can't be read", bad) if bad else None


def unreadable(offload: Offload, chunks: Iterable[Chunk]) -> set[int]:
    """Check every byte of some chunks, and return the `hash` of each that fails."""
    # The jobs return the chunks themselves, because `hash` differs between processes.
    return {
        hash(chunk)
        for request in neighbours(chunks, REQUEST_BYTES)
        for chunk in offload.run(sum(chunk.size for chunk in request), _find_damaged, request)
    }


def _find_damaged(context: Context, chunks: list[Chunk]) -> list[Chunk]:
    size = max(sum(chunk.size for chunk in chunks), chunks[-1].end - chunks[0].offset)
    if size < len(chunks) * TINY_CHUNK and context.repository.packs.are_whole(chunks, _tiny_turn):
        return []
    return [chunk for chunk, data in walk.read_uncached(context.repository, chunks) if data is None]


def _has_valid_header(repository: Repository, pack: str) -> bool:
    try:
        repository.packs.check_header(pack)
    except CorruptError:
        return False
    except NotFoundError:  # `gc` has just removed it. If that matters, its chunks' reads say so.
        pass
    return True
