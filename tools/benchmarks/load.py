"""An HTTP client that sends one request again and again, and takes little of the CPU itself."""

import selectors
import socket
import time
import urllib.request

import httptools

from tools.benchmarks.lab import TIMEOUT


def ask(port: int, path: str, body: bytes) -> bytes:
    with urllib.request.urlopen(f"http://127.0.0.1:{port}{path}", body, TIMEOUT) as reply:
        return reply.read()


class _Client:
    """One connection. The `on_` methods are the parser's callbacks."""

    def __init__(self, port: int) -> None:
        self.socket = socket.create_connection(("127.0.0.1", port))
        self.parser = httptools.HttpResponseParser(self)
        self.body, self.is_answered = b"", False

    def on_body(self, data: bytes) -> None:
        self.body += data

    def on_message_complete(self) -> None:
        self.is_answered = True


def rate(
    port: int, path: str, body: bytes, right: bytes, *, clients: int, seconds: float, keep: bool
) -> float:
    """Return the right answers a second. Without `keep`, each request has a new connection."""
    request = b"POST %b HTTP/1.1\r\nHost: a\r\nContent-Length: %d\r\n\r\n%b"
    request %= path.encode(), len(body), body
    with selectors.DefaultSelector() as selector:

        def send(client: _Client) -> None:
            client.body, client.is_answered = b"", False
            client.socket.sendall(request)

        def connect() -> None:
            client = _Client(port)
            selector.register(client.socket, selectors.EVENT_READ, client)
            send(client)

        start, answers = time.perf_counter(), 0
        for _ in range(clients):
            connect()
        while selector.get_map():
            for key, _ in selector.select():
                client = key.data
                if not (data := client.socket.recv(1 << 16)):
                    raise ConnectionError("the server closed a connection")
                client.parser.feed_data(data)
                if not client.is_answered:
                    continue
                if client.body != right:
                    raise AssertionError(f"wrong answer: {client.body[:200]!r}")
                answers += 1
                goes_on = time.perf_counter() - start < seconds
                if keep and goes_on:
                    send(client)
                    continue
                selector.unregister(client.socket)
                client.socket.close()
                if goes_on:
                    connect()
    return answers / (time.perf_counter() - start)
