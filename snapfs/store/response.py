"""An HTTP/1.1 response, parsed from a buffered stream of bytes.

`http.client` would work, but it imports `ssl` and `email`, which takes longer than the round trips
of a restore. A GET needs only a status, some headers, and a body in one of HTTP's three framings.
Any violation of the protocol raises `Transient`, since the network is its likeliest cause.
"""

from typing import BinaryIO

from snapfs.store.retry import Transient

# These are several times the limits of common servers and caches.
MAX_LINE, MAX_HEADERS = 32 << 10, 200
# The most that one read allocates, whatever length a header claims. It is larger than any pack.
MAX_READ = 128 << 20
# Skipped bytes are read and dropped in blocks that are small enough to stay in the CPU's cache.
SKIP_BLOCK = 256 << 10


class Response:
    def __init__(self, source: BinaryIO) -> None:
        self._source = source
        for _ in range(MAX_HEADERS):
            version, _, rest = self._line().partition(" ")
            if not version.startswith("HTTP/1.") or (status := number(rest[:3])) is None:
                raise Transient("the reply is not HTTP")
            self.status = status
            self.headers = self._headers()
            if status >= 200:  # A 1xx reply is informational, and the final reply follows it.
                break
        self._chunked = "chunked" in self.headers.get("transfer-encoding", "").lower()
        self.length = None if self._chunked else number(self.headers.get("content-length", ""))
        # The bytes that remain of the body, or with chunked encoding of its current piece.
        self._left = 0 if self._chunked else self.length
        self.finished = self.length == 0
        self.keep_alive = (
            version == "HTTP/1.1"
            and self._left is not None
            and "close" not in self.headers.get("connection", "").lower()
        )

    def read(self, size: int) -> bytes:
        """Return up to `size` bytes, usually all of them. The result is empty only at the end."""
        if self._chunked and not self._left and not self.finished:
            self._next_piece()
        if self.finished or not size:
            return b""
        data = self._source.read(min(size, MAX_READ, self._left or size))
        if self._left is None:
            self.finished = not data
            return data
        if not data:
            raise Transient("the reply was cut short")
        self._left -= len(data)
        self.finished = not self._left and not self._chunked
        return data

    def read_up_to(self, size: int) -> bytes:
        """Return the next `size` bytes, or fewer if the body ends first."""
        blocks = []
        while block := self.read(size):
            blocks.append(block)
            size -= len(block)
        return b"".join(blocks)

    def skip(self, size: int) -> None:
        while block := self.read(min(size, SKIP_BLOCK)):
            size -= len(block)

    def content_range(self) -> tuple[int, int | None]:
        """Return where in its object the body starts, and the object's size where it is given."""
        if self.status != 206:
            return 0, self.length
        span, _, total = self.headers.get("content-range", "").removeprefix("bytes ").partition("/")
        if (start := number(span.partition("-")[0])) is None:
            raise Transient("the reply has no valid Content-Range")
        return start, number(total)

    def _next_piece(self) -> None:
        # Every piece ends with a line break, which reads as a blank line before the next size.
        text = (self._line() or self._line()).partition(";")[0].strip()
        if not 0 < len(text) <= 15 or text.strip("0123456789abcdefABCDEF"):
            raise Transient("the reply's framing is broken")
        self._left = int(text, 16)
        if not self._left:
            self._headers()
            self.finished = True

    def _headers(self) -> dict[str, str]:
        headers: dict[str, str] = {}
        for _ in range(MAX_HEADERS):
            if not (line := self._line()):
                return headers
            name, _, value = line.partition(":")
            headers[name.lower()] = value.strip()
        raise Transient("the reply has too many headers")

    def _line(self) -> str:
        line = self._source.readline(MAX_LINE)
        if not line.endswith(b"\n"):
            raise Transient("the reply is not HTTP" if line else "the connection was closed")
        return line.decode("latin-1").rstrip("\r\n")


def number(text: str) -> int | None:
    return int(text) if len(text) < 20 and text.isascii() and text.isdigit() else None
