"""Deciding what to request next. This has no I/O, threads or clock: the fetcher supplies those.

Each wanted chunk belongs to one request, which is a range of neighbouring chunks in one pack.
Requests start in the order of their rank. The ranks after `DEMAND` are bulk reads, and leave some
connections free for demand reads. The background fill starts only when nothing else is waiting or
under way.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator

from snapfs.chunker.ids import Bytes
from snapfs.format.pack import Chunk

# The ranks of reads, most urgent first. HOT is the working set.
DEMAND, AHEAD, HOT, GPU, FILL = range(5)
RANKS = {"demand": DEMAND, "ahead": AHEAD, "hot": HOT, "gpu": GPU, "fill": FILL}

# The most bytes in a request, by rank. Requests are small where a reader is waiting, and one
# connection moves 1 MiB in 12 ms. For bulk reads, larger ones cost less CPU and fewer round trips.
REQUEST_BYTES = (1 << 20, 4 << 20, 4 << 20, 8 << 20, 8 << 20)

# Reading over a gap this small takes far less time than a request.
MAX_GAP = 32 << 10


class Want:
    """A chunk that is queued or being fetched. Everyone who waits for its id shares this object."""

    __slots__ = ("callbacks", "chunk", "data", "error", "request")

    def __init__(self, chunk: Chunk) -> None:
        self.chunk = chunk
        self.request: Request | None = None
        self.data: Bytes | None = None
        self.error: Exception | None = None
        self.callbacks: list[Callable[[], None]] = []

    @property
    def done(self) -> bool:
        return self.data is not None or self.error is not None


class Request:
    def __init__(self, wants: list[Want], rank: int, is_hedge: bool = False) -> None:
        self.wants = wants  # In the order of their offsets.
        self.rank = rank
        # A hedged request repeats one that is slow. It may deliver chunks, but never fails them.
        self.is_hedge = is_hedge
        self.started = False
        self.has_hedge = False
        self.progress_at: float | None = None  # None while it isn't waiting for the store.


class Queue:
    def __init__(self, connections: int, bulk_connections: int) -> None:
        self._connections = connections
        self._bulk = bulk_connections
        self._waiting: list[deque[Request]] = [deque() for _ in RANKS]
        self.wants: dict[bytes, Want] = {}
        self.active: set[Request] = set()

    def __len__(self) -> int:
        return sum(map(len, self._waiting))

    def add(self, chunks: Iterable[Chunk], rank: int) -> list[Want]:
        """Queue these chunks at this rank, or raise them to it if they are queued less urgently."""
        wants, unassigned = [], []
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
                    unassigned.append(want)
                elif rank == DEMAND:
                    # The same reader will want the neighbours next, so the whole request moves up.
                    self._waiting[request.rank].remove(request)
                    request.rank = rank
                    self._waiting[rank].append(request)
            wants.append(want)
        self._waiting[rank].extend(_requests(unassigned, rank))
        return wants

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
                left = [want for want in request.wants if want.request is request]
                if request.is_hedge or len(left) == len(request.wants):
                    request.started = True
                    self.active.add(request)
                    return request
                # More urgent requests took some of its chunks. Split it, so as not to fetch those.
                waiting.extendleft(reversed(_requests(left, rank)))
        return None

    def demanded(self) -> bool:
        return any(request.rank == DEMAND for request in self.active)

    def _may_start(self, rank: int) -> bool:
        if rank == DEMAND:
            return len(self.active) < self._connections
        if rank == FILL and any(request.rank < FILL for request in self.active):
            return False
        return len(self.active) < self._bulk


def neighbours(chunks: Iterable[Chunk], limit: int) -> Iterator[list[Chunk]]:
    """Group chunks into ranges of at most `limit` bytes that one request each can read."""
    group: list[Chunk] = []
    for chunk in sorted(chunks, key=lambda chunk: (chunk.pack, chunk.offset)):
        if group and not (
            chunk.pack == group[-1].pack
            and 0 <= chunk.offset - group[-1].end <= MAX_GAP
            and chunk.end - group[0].offset <= limit
        ):
            yield group
            group = []
        group.append(chunk)
    if group:
        yield group


def _requests(wants: list[Want], rank: int) -> list[Request]:
    """Plan requests, in the order in which their chunks were asked for."""
    position = {want.chunk.id: index for index, want in enumerate(wants)}
    groups = neighbours((want.chunk for want in wants), REQUEST_BYTES[rank])
    requests = []
    for indexes in sorted(([position[chunk.id] for chunk in group] for group in groups), key=min):
        requests.append(Request([wants[index] for index in indexes], rank))
        for want in requests[-1].wants:
            want.request = requests[-1]
    return requests
