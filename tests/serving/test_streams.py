"""Generators stream on request, and neither a client that leaves nor one that stalls holds them."""

import asyncio
import http.client
import itertools
import socket
import threading

import pytest

from snapfs import app
from snapfs.serving import media, response

EVENTS, LINES, RAW = "text/event-stream", "application/x-ndjson", "application/octet-stream"
both = pytest.mark.parametrize("kind", ["sync", "async"])


class Model:
    def __init__(self):
        self.log, self.threads = [], set()
        self.go, self.started, self.closed = (threading.Event() for _ in range(3))

    def _items(self, items, fail=False, wait=False, endless=0):
        try:
            self.started.set()
            for item in itertools.repeat("x" * endless) if endless else items:
                self.threads.add(threading.current_thread())
                self.log.append("item")
                yield item
                assert not wait or self.go.wait(60)
            if fail:
                raise ValueError("no\nmore")
        finally:
            self.threads.add(threading.current_thread())
            self.log.append("closed")
            self.closed.set()

    @app.method
    def sync_items(self, items=(), **options):
        self.kept = self._items(items, **options)  # The reference rules out a close by the GC.
        return self.kept

    @app.method
    def async_items(self, items=(), **options):
        async def generate():
            inner = self._items(items, **options)
            try:
                for item in inner:
                    yield item
            finally:
                await asyncio.sleep(0)
                inner.close()

        self.kept = generate()
        return self.kept

    @app.method
    async def hangs(self):
        try:
            self.started.set()
            await asyncio.Event().wait()
            yield
        finally:
            self.closed.set()

    @app.method
    async def returns_generator(self):
        return self._items([1, 2])

    @app.method
    def chunks(self, then=None):
        yield from (b"\xff\n", b"", bytearray(b"\0"))
        if then:
            yield then

    @app.method
    def unsendable(self):
        yield object()

    @app.method
    def bad_finally(self):
        try:
            while True:
                yield 1
        finally:
            raise OSError("can't clean up")

    @app.method
    def sync_note(self, word="note"):
        self.log.append(word)

    @app.method
    async def async_note(self, word="note"):
        self.log.append(word)

    @app.method
    def sync_block(self):
        self.started.set()
        assert self.go.wait(60)
        self.log.append("finished")

    @app.method
    async def async_block(self):
        self.sync_block()


def leave(connection):
    connection.sock.shutdown(socket.SHUT_RDWR)


@pytest.mark.parametrize(
    ("accept", "chosen"),
    [
        ("", None),
        ("*/*", None),
        ("text/*, application/*", None),
        ("text/html", None),
        ("text/event-stream;q=0", None),
        ("text/event-stream;q=0.5, application/json", None),
        ("application/json, text/event-stream", EVENTS),
        ("Text/Event-Stream; charset=utf-8, */*", EVENTS),
        ("nonsense, a/b/c, application/jsonl", "application/jsonl"),
        ("text/event-stream;q=0.2, application/x-ndjson;q=0.3, */*;q=0.1", LINES),
    ],
)
def test_only_a_client_that_names_a_stream_gets_one(accept, chosen):
    assert media.stream_type(accept.encode()) == chosen


@both
def test_each_format_keeps_an_item_in_one_piece(shared, kind):
    path, body = f"{kind}_items", {"items": ["a\n\nb\r\u2028", None]}
    assert shared.json(path, body, accept="*/*") == (200, body["items"])
    assert shared.json(path, body, accept=RAW) == (200, body["items"])
    for accept, expected in [
        (EVENTS, b'data: "a\\n\\nb\\r\\u2028"\n\ndata: null\n\n'),
        (LINES, b'"a\\n\\nb\\r\\u2028"\nnull\n'),
    ]:
        for given, wanted in (body, expected), ({}, b""):
            got = shared.open(path, given, accept=accept)
            assert (got.status, got.headers["content-type"], got.read()) == (200, accept, wanted)


def test_a_generator_of_bytes_is_raw_on_request_and_else_base64(shared):
    assert shared.open("chunks", accept=RAW).read() == b"\xff\n\0"
    assert shared.open("chunks", accept=LINES).read() == b'"/wo="\n""\n"AA=="\n'
    assert shared.json("chunks") == (200, ["/wo=", "", "AA=="])
    with pytest.raises(http.client.IncompleteRead) as cut:
        shared.open("chunks", {"then": "text"}, accept=RAW).read()
    assert cut.value.partial == b"\xff\n\0"


def test_a_plain_result_is_json_whatever_the_client_accepts(shared):
    assert shared.json("sync_note", accept=EVENTS) == (200, None)


@both
def test_an_item_arrives_before_the_next_is_made(host, kind):
    hosted = host(Model)
    got = hosted.open(f"{kind}_items", {"items": [1, 2], "wait": True}, accept=LINES)
    assert got.readline() == b"1\n" and hosted.model.log == ["item"]
    hosted.model.go.set()
    assert got.read() == b"2\n"
    assert hosted.model.threads == {hosted.thread if kind == "sync" else hosted.loop_thread}


def test_a_sync_generator_from_an_async_method_runs_on_the_models_thread(host):
    hosted = host(Model)
    assert hosted.open("returns_generator", accept=LINES).read() == b"1\n2\n"
    assert hosted.model.threads == {hosted.thread}


@both
def test_an_error_is_a_500_before_the_first_item_and_a_cut_stream_after_it(shared, kind, capsys):
    path, error = f"{kind}_items", {"error": "ValueError: no\nmore"}
    assert shared.json(path, {"fail": True}, accept=EVENTS) == (500, error)
    assert shared.json(path, {"fail": True, "items": [1]}) == (500, error)
    assert shared.json("unsendable", accept=LINES)[0] == 500
    line = b'{"error": "ValueError: no\\nmore"}\n'
    for accept, expected in [
        (EVENTS, b"data: 1\n\nevent: error\ndata: " + line + b"\n"),
        (LINES, b"1\n" + line),
    ]:
        with pytest.raises(http.client.IncompleteRead) as cut:
            shared.open(path, {"fail": True, "items": [1]}, accept=accept).read()
        assert cut.value.partial == expected
    assert capsys.readouterr().err.count("raise ValueError") == 4


@both
@pytest.mark.parametrize("accept", [EVENTS, "*/*"])
def test_a_client_that_leaves_closes_its_generator(host, kind, accept, capsys, caplog):
    hosted = host(Model)
    connection = hosted.send(f"{kind}_items", {"endless": 1}, accept=accept)
    assert hosted.model.started.wait(60)
    leave(connection)
    assert hosted.model.closed.wait(60)
    assert hosted.model.threads == {hosted.thread if kind == "sync" else hosted.loop_thread}
    assert hosted.json("sync_note") == (200, None)
    assert (capsys.readouterr().err, caplog.text) == ("", "")


@pytest.mark.parametrize("accept", [EVENTS, "*/*"])
def test_an_async_generator_is_interrupted_where_it_waits(host, accept):
    hosted = host(Model)
    connection = hosted.send("hangs", accept=accept)
    assert hosted.model.started.wait(60)
    leave(connection)
    assert hosted.model.closed.wait(60)


def test_a_finally_that_fails_is_logged_and_frees_the_thread(host, capsys):
    hosted = host(Model)
    connection = hosted.send("bad_finally", accept=LINES)
    assert connection.sock.recv(1)
    leave(connection)
    assert hosted.json("sync_note") == (200, None)
    hosted.stop()
    hosted.loop_thread.join()
    assert "OSError: can't clean up" in capsys.readouterr().err


def test_a_sync_call_waits_for_the_end_of_a_stream_and_an_async_one_does_not(host):
    hosted = host(Model)
    stream = hosted.open("sync_items", {"items": [1, 2], "wait": True}, accept=LINES)
    waiting = hosted.send("sync_note", {"word": "sync"})
    assert hosted.queued.acquire(timeout=60) and hosted.queued.acquire(timeout=60)
    hosted.json("async_note", {"word": "async"})
    hosted.model.go.set()
    assert (stream.read(), waiting.getresponse().read()) == (b"1\n2\n", b"null")
    assert hosted.model.log == ["item", "async", "item", "closed", "sync"]


@both
def test_a_client_that_stalls_holds_the_generator_back_and_is_then_cut_off(
    host, kind, monkeypatch, capsys
):
    monkeypatch.setattr(response, "STALL_SECONDS", 0.3)
    hosted = host(Model)
    stream = hosted.open(f"{kind}_items", {"endless": 1 << 20}, accept=LINES)
    assert hosted.model.closed.wait(60) and hosted.json("sync_note") == (200, None)
    with pytest.raises(http.client.IncompleteRead) as cut:
        stream.read()
    # Beyond what the kernel had taken, at most the item in progress and the next were made.
    assert hosted.model.log.count("item") <= cut.value.partial.count(b"\n") + 2
    assert "has read nothing for 0.3 seconds" in capsys.readouterr().err


@both
def test_a_waiting_call_whose_client_has_gone_never_runs(host, kind, caplog):
    """An async method that blocks keeps the event loop from seeing the clients leave."""
    hosted = host(Model)
    running = hosted.send(f"{kind}_block")
    assert hosted.model.started.wait(60)
    paths = f"{kind}_note", "sync_note", "sync_items"
    gone = [hosted.send(path) for path in paths]
    for _ in range(1 + len(gone) if kind == "sync" else 0):
        assert hosted.queued.acquire(timeout=60)
    kept = hosted.send("sync_note", {"word": "kept"})
    for connection in running, *gone:
        leave(connection)
    hosted.model.go.set()
    assert kept.getresponse().read() == b"null"
    assert hosted.model.log == ["finished", "kept"] and not hasattr(hosted.model, "kept")
    assert caplog.text == ""


@both
def test_a_server_that_stops_closes_an_endless_stream(host, kind, caplog):
    hosted = host(Model)
    stream = hosted.open(f"{kind}_items", {"endless": 1 << 20}, accept=LINES)
    hosted.stop()
    hosted.loop_thread.join()
    assert hosted.model.closed.is_set() and "Traceback" not in caplog.text
    with pytest.raises(http.client.IncompleteRead):
        stream.read()
