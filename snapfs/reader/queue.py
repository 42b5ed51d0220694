"""Deciding what to request next. This has no I/O, threads or clock: the fetcher supplies those.

Each wanted chunk belongs to one request, which is a range of neighbouring chunks in one pack.
Requests start in the order of their rank. The ranks after `DEMAND` are bulk reads, and leave some
connections free for demand reads. The background fill starts only when nothing else is waiting, and
while there are demand reads it takes no more connections than the link has to spare.
"""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from operator import attrgetter

from snapfs.chunker.ids import Bytes
from snapfs.format.pack import Chunk

# The ranks of reads, most urgent first. HOT is the working set.
DEMAND, AHEAD, HOT, GPU, FILL = range(5)
RANKS = {"demand": DEMAND, "ahead": AHEAD, "hot": HOT, "gpu": GPU, "fill": FILL}

# The most bytes in a request, by rank. Requests are small where a reader is waiting, and one
# connection moves 1 MiB in 12 ms. For bulk reads, larger ones cost less CPU and fewer round trips.
REQUEST_BYTES = (1 << 20, 4 << 20, 4 << 20, 8 << 20, 8 << 20)
# The same while workers run. The deciding process has a cost for each job, whatever its size.
JOB_BYTES = (1 << 20, 10 << 20, 10 << 20, 10 << 20, 10 << 20)

# The most plain bytes in a request, which bounds its memory however well its chunks compress.
REQUEST_PLAIN_BYTES = 12 << 20

# Reading over a gap this small takes far less time than a request.
MAX_GAP = 32 << 10


class Want:
    """A chunk that is queued or being fetched. Everyone who waits for its id shares this object."""

    __slots__ = ("callbacks", "chunk", "data", "error", "is_read", "request")

    def __init__(self, chunk: Chunk) -> None:
        self.chunk = chunk
        self.request: Request | None = None
        self.data: Bytes | None = None
        self.error: Exception | None = None
        self.is_read = False  # Whether a read needs it, and not only a prefetch.
        self.callbacks: list[Callable[[], None]] = []

    @property
    def done(self) -> bool:
        return self.data is not None or self.error is not None


class Request:
    def __init__(self, wants: list[Want], rank: int, is_hedge: bool = False) -> None:
        self.wants = wants
        self.rank = rank
        # A hedged request repeats one that is slow. It may deliver chunks, but never fails them.
        self.is_hedge = is_hedge
        self.is_cached = False  # It only reads the disk cache, and so takes no connection.
        self.has_gaps = False  # Whether more urgent requests have taken some of its chunks.
        self.started = False
        self.has_hedge = False
        self.progress_at: float | None = None  # None while it isn't waiting for the store.


class Queue:
    def __init__(self, connections: int, bulk_connections: int) -> None:
        self._connections = connections
        self.bulk_connections = bulk_connections
        self.request_bytes = REQUEST_BYTES
        self._waiting: list[deque[Request]] = [deque() for _ in RANKS]
        self.wants: dict[bytes, Want] = {}
        self.active: set[Request] = set()
        # The fill starts while fewer than this many requests are active.
        self.fill_connections = bulk_connections

    def __len__(self) -> int:
        return sum(map(len, self._waiting))

    def add(self, chunks: Iterable[Chunk], rank: int) -> list[Want]:
        """Queue these chunks at this rank, or raise them to it if they are queued less urgently."""
        wants, unassigned, robbed = [], [], set()
        for chunk in chunks:
            want = self.wants.get(chunk.id)
            if want is None:
                want = self.wants[chunk.id] = Want(chunk)
                unassigned.append(want)
            elif (request := want.request) and request.rank > rank and not want.done:
                if request.started:
                    request.rank = rank
                elif request.rank > HOT:
                    want.request = None
                    robbed.add(request)
                    unassigned.append(want)
                elif rank == DEMAND:
                    # The same reader will want the neighbours next, so the whole request moves up.
                    self._waiting[request.rank].remove(request)
                    request.rank = rank
                    self._waiting[rank].append(request)
            wants.append(want)
        for request in robbed:
            request.wants = [want for want in request.wants if want.request is request]
            request.has_gaps = True
        self._waiting[rank].extend(self._requests(unassigned, rank))
        return wants

    def start_cached(self, chunks: Iterable[Chunk], rank: int) -> Request:
        """Start a request for the disk cache's copies of those chunks that nobody wants yet.

        Others can then wait for them. Pass the request to `requeue` afterwards.
        """
        request = Request([], rank)
        request.is_cached = request.started = True
        for chunk in chunks:
            if chunk.id not in self.wants:
                want = self.wants[chunk.id] = Want(chunk)
                want.request = request
                request.wants.append(want)
        return request

    def requeue(self, request: Request) -> None:
        """Queue what a request hasn't delivered, to be fetched from the store."""
        left = [want for want in request.wants if not want.done]
        self._waiting[request.rank].extend(self._requests(left, request.rank))

    def drop_fill(self) -> None:
        """Forget the fill's requests that haven't started, unless someone is waiting for them."""
        waiting, self._waiting[FILL] = self._waiting[FILL], deque()
        for request in waiting:
            if any(want.is_read for want in request.wants):
                self._waiting[FILL].append(request)
                continue
            for want in request.wants:
                want.request = None
                self.wants.pop(want.chunk.id, None)

    def stragglers(self, since: float) -> list[Request]:
        """Return the requests that have received nothing since that time, the most urgent first."""
        silent = [r for r in self.active if (r.progress_at or since) < since and r.rank < FILL]
        return sorted((r for r in silent if not (r.is_hedge or r.has_hedge)), key=lambda r: r.rank)

    def add_hedge(self, straggler: Request) -> None:
        straggler.has_hedge = True
        if wants := [want for want in straggler.wants if not want.done]:
            self._waiting[DEMAND].append(Request(wants, DEMAND, is_hedge=True))

    def take(self) -> Request | None:
        """Start the request whose turn it is, if any may start now."""
        for rank, waiting in enumerate(self._waiting):
            while waiting:
                if not self._may_start(rank):
                    return None
                request = waiting.popleft()
                if not request.has_gaps:
                    request.started = True
                    self.active.add(request)
                    return request
                waiting.extendleft(reversed(self._requests(request.wants, rank)))
        return None

    def _requests(self, wants: list[Want], rank: int) -> list[Request]:
        """Plan requests, in the order in which their chunks were asked for."""
        position = {want.chunk.id: index for index, want in enumerate(wants)}
        groups = neighbours(
            (want.chunk for want in wants), self.request_bytes[rank], REQUEST_PLAIN_BYTES
        )
        requests = []
        for indexes in sorted(
            ([position[chunk.id] for chunk in group] for group in groups), key=min
        ):
            requests.append(Request([wants[index] for index in indexes], rank))
            for want in requests[-1].wants:
                want.request = requests[-1]
        return requests

    def _may_start(self, rank: int) -> bool:
        if rank == DEMAND:
            return len(self.active) < self._connections
        return len(self.active) < (self.fill_connections if rank == FILL else self.bulk_connections)


def neighbours(
    chunks: Iterable[Chunk], limit: float = math.inf, plain_limit: float = math.inf
) -> Iterator[list[Chunk]]:
    """Group chunks into ranges that one request each can read, of at most `limit` stored bytes."""
    group: list[Chunk] = []
    plain = start = end = 0
    for chunk in sorted(chunks, key=attrgetter("pack", "offset")):
        size, pack, offset, stored = chunk.size, chunk.pack, chunk.offset, chunk.stored
        if group and not (
            pack == group[-1].pack
            and 0 <= offset - end <= MAX_GAP
            and offset + stored - start <= limit
            and plain + size <= plain_limit
        ):
            yield group
            group = []
        if not group:
            plain, start = 0, offset
        group.append(chunk)
        plain, end = plain + size, offset + stored
    if group:
        yield group
