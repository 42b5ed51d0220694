"""Reading from a store across HTTP: what S3 and plain web servers have in common.

If the transfer of a range breaks, a new request continues from the byte where it stopped. A server
that ignores `Range`, or sends more or less than was asked for, makes a read slower but never makes
it return the wrong bytes.
"""

from abc import abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import cast

from snapfs.errors import StoreError
from snapfs.store.base import ReadableStore, Stream, ends_early, too_large
from snapfs.store.connection import HttpOrigin, Pool
from snapfs.store.response import SKIP_BLOCK, Response, number
from snapfs.store.retry import Policy, Transient, Tries
from snapfs.telemetry import trace

# The statuses of a GET for an object that exists. 416 means that it ends before the range starts.
FOUND = (200, 206, 416)
# An error's body is a few lines of XML. If one is longer than this, its start is enough.
MAX_ERROR_BODY = 16 << 10
# This is far above the size of any object that snapfs writes. It bounds the reading of a reply that
# ignores `Range` and never ends.
MAX_OBJECT = 5 << 30


class RemoteStore(ReadableStore):
    def __init__(self, url: str, retry_deadline: float | None) -> None:
        self.url = url
        self._policy = Policy(url, retry_deadline)
        self._pool = Pool()

    @abstractmethod
    def _open(
        self, key: str, headers: dict[str, str], timeout: float
    ) -> AbstractContextManager[Response]:
        """Try once to get a response whose status is in `FOUND`."""

    def get(self, key: str, *, limit: int, deadline: float | None = None) -> bytes:
        def attempt(timeout: float) -> bytes:
            with self._open(key, {}, timeout) as response:
                if response.status != 200:
                    raise Transient("the reply is a range that was not asked for")
                if (response.length or 0) > limit:
                    raise too_large(self, key, limit)
                data = response.read_up_to(limit + 1)
                trace.count("fetched_bytes", len(data))
                if len(data) > limit:
                    raise too_large(self, key, limit)
                return data

        return self._policy.run(attempt, deadline)

    @contextmanager
    def stream(
        self, key: str, offset: int, length: int, deadline: float | None = None
    ) -> Iterator[Stream]:
        with ExitStack() as request:
            yield _Range(self, key, offset, offset + length, request, deadline)

    def tail(self, key: str, length: int) -> tuple[bytes, int]:
        def attempt(timeout: float) -> tuple[bytes, int]:
            with self._open(key, {"Range": f"bytes=-{max(length, 1)}"}, timeout) as response:
                if response.status == 416:
                    return b"", 0
                end, size = response.content_range()
                kept = b""
                while block := response.read(max(length, SKIP_BLOCK)):
                    trace.count("fetched_bytes", len(block))
                    end += len(block)
                    kept = (kept + block)[-length:] if length else b""
                    if end > MAX_OBJECT:
                        raise too_large(self, key, MAX_OBJECT)
                if size not in (None, end) or len(kept) < min(length, end):
                    raise Transient("the reply is not the range that was asked for")
                return kept, end

        return self._policy.run(attempt)

    def grant(self) -> object:
        return self._policy.answered, self._pool.trust.used

    def adopt(self, grant: object) -> None:
        answered, self._pool.trust.lent = cast("tuple[bool, frozenset[str]]", grant)
        # The store has answered the lender, so its URL is right and outages get the full deadline.
        if answered:
            self._policy.answered = True

    def close(self) -> None:
        self._policy.closed.set()
        self._pool.close()

    @contextmanager
    def _send(
        self, key: str, origin: HttpOrigin, target: str, headers: dict[str, str], timeout: float
    ) -> Iterator[Response]:
        trace.count("requests")
        if not origin.tls and origin.host not in self.plain_hosts:
            self.plain_hosts |= {origin.host}
        with (
            trace.span("request", "GET", key=key, range=headers.get("Range")),
            self._pool.request(
                origin, target, headers | {"Accept-Encoding": "identity"}, timeout
            ) as reply,
        ):
            self._policy.answered = True
            encoding = reply.headers.get("content-encoding", "").lower()
            if reply.status in FOUND and encoding in ("gzip", "br", "zstd", "deflate"):
                raise StoreError(
                    f"the store {self.url} sent {key} as {encoding}. Turn its compression off."
                )
            yield reply


class _Range:
    def __init__(
        self,
        store: RemoteStore,
        key: str,
        position: int,
        end: int,
        request: ExitStack,
        deadline: float | None,
    ) -> None:
        self._store, self._key, self._request = store, key, request
        self._position, self._end = position, end
        self._new_tries = partial(Tries, store._policy, deadline)
        self._response: Response | None = None

    def read(self, size: int) -> bytes:
        end = self._position + size
        if end > self._end:
            raise ends_early(self._store, self._key, end)
        blocks = []
        tries = None
        while self._position < end:
            try:
                block = self._receive(end, tries)
            except Transient as failure:
                tries = tries or self._new_tries()
                tries.failed(failure)
            else:
                tries = None
                blocks.append(block)
                self._position += len(block)
        trace.count("fetched_bytes", size)
        return b"".join(blocks)

    def _receive(self, end: int, tries: Tries | None) -> bytes:
        """Return at least one of the bytes up to `end`, with a new request if need be."""
        with ExitStack() as guard:
            # On any exception, close the request. Closing also replaces the exception with the
            # socket's own error, if there is one.
            guard.push(self._request)
            response, self._response = self._response, None
            block = response.read(end - self._position) if response else b""
            if response is None or not block:
                self._request.close()
                response = self._request_rest((tries or self._new_tries()).timeout())
                if response.status == 416 or not (block := response.read(end - self._position)):
                    raise ends_early(self._store, self._key, end)
            self._response = response
            guard.pop_all()
            return block

    def _request_rest(self, timeout: float) -> Response:
        headers = {"Range": f"bytes={self._position}-{self._end - 1}"}
        response = self._request.enter_context(self._store._open(self._key, headers, timeout))
        start, _ = response.content_range()
        if start > self._position:
            raise Transient("the reply is not the range that was asked for")
        if start < self._position:
            response.skip(self._position - start)
        return response


def retry_after(response: Response) -> int:
    return number(response.headers.get("retry-after", "")) or 0
