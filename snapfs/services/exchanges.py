"""Following the HTTP/1 messages on a connection, to know when no request is under way.

Only then can a connection move to another replica, or outlast a sleep. The bytes are observed and
never changed, so a mistake in them harms nothing: a connection that doesn't parse is *opaque*, and
counts as busy until it closes. That covers TLS, HTTP/2, WebSockets and all other protocols.

There is no I/O here.
"""

from collections import deque

import httptools

_NOT_FOLLOWED = httptools.HttpParserError, httptools.HttpParserUpgrade


class Exchanges:
    def __init__(self) -> None:
        self.is_silent = True  # Whether neither end has sent a byte.
        self.is_opaque = False
        self._requests = _Requests()
        self._responses = _Responses(self._requests.unanswered)

    @property
    def is_at_rest(self) -> bool:
        """Tell whether all requests are complete and answered, and more may follow."""
        requests, responses = self._requests, self._responses
        return not (
            self.is_opaque
            or requests.unanswered
            or requests.is_open
            or requests.is_last
            or responses.is_open
            or responses.is_last
        )

    @property
    def is_answered(self) -> bool:
        """Tell whether it is HTTP, and the client has a whole response to each of its requests."""
        return not (self.is_silent or self.is_opaque or self._requests.unanswered)

    @property
    def awaits_response(self) -> bool:
        """Tell whether an HTTP client is waiting for a response of which it has no byte yet."""
        return bool(self._requests.unanswered) and not self._responses.is_open

    def from_client(self, data: bytes) -> None:
        # The parser skips empty lines, which may as well be the start of another protocol.
        self._requests.is_open |= self.is_silent
        self._feed(self._requests, data)

    def from_server(self, data: bytes) -> None:
        self._feed(self._responses, data)
        self._responses.is_open |= self.is_opaque

    def _feed(self, side: "_Requests | _Responses", data: bytes) -> None:
        self.is_silent = False
        if not self.is_opaque:
            try:
                side.feed(data)
            except _NOT_FOLLOWED:
                self.is_opaque = True


class _Requests:
    """The `on_` methods here and in `_Responses` are the parser's callbacks."""

    def __init__(self) -> None:
        self.unanswered: deque[bytes] = deque()  # Their methods, oldest first.
        self.is_open = False  # Whether a request has begun and not ended.
        self.is_last = False
        self._parser = httptools.HttpRequestParser(self)
        self.feed = self._parser.feed_data

    def on_message_begin(self) -> None:
        self.is_open = True

    def on_headers_complete(self) -> None:
        self.unanswered.append(self._parser.get_method())
        self.is_last = not self._parser.should_keep_alive()

    def on_message_complete(self) -> None:
        self.is_open = False


class _Responses:
    def __init__(self, unanswered: deque[bytes]) -> None:
        self.is_open = False
        self.is_last = False
        self._unanswered = unanswered
        self._answers_head = False
        self._parser = httptools.HttpResponseParser(self)

    def feed(self, data: bytes) -> None:
        self._parser.feed_data(data)
        if self._answers_head:  # The parser would wait for the body that the headers announce.
            self._answers_head = False
            self._parser = httptools.HttpResponseParser(self)
            self.on_message_complete()

    def on_message_begin(self) -> None:
        if not self._unanswered:
            raise httptools.HttpParserError("nothing was requested")
        self.is_open = True

    def on_headers_complete(self) -> None:
        if self._is_interim():
            return
        self._answers_head = self._unanswered[0] == b"HEAD"
        if self._answers_head and len(self._unanswered) > 1:
            raise httptools.HttpParserError("the next response would be taken for a body")
        self.is_last = not self._parser.should_keep_alive()

    def on_message_complete(self) -> None:
        if not self._answers_head:
            self.is_open = False
            if not self._is_interim():
                self._unanswered.popleft()

    def _is_interim(self) -> bool:
        return 100 <= self._parser.get_status_code() < 200
