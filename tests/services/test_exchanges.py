import pytest
from hypothesis import given
from hypothesis import strategies as st

from snapfs.services.exchanges import Exchanges

GET = b"GET / HTTP/1.1\r\nHost: a\r\n\r\n"
HEAD = GET.replace(b"GET", b"HEAD")
POST = b"POST / HTTP/1.1\r\nContent-Length: 3\r\n\r\nabc"
UPLOAD = b"POST / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n1\r\na\r\n0\r\n\r\n"
OK = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok"
STREAM = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n1\r\na\r\n0\r\n\r\n"

WHOLE = [
    (GET, OK),
    (POST, STREAM),
    (UPLOAD, b"HTTP/1.1 100 Continue\r\n\r\n" + OK),
    (HEAD, OK.removesuffix(b"ok")),
    (HEAD, b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n"),
    (HEAD, b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"),
    (GET, b"HTTP/1.1 304 Not Modified\r\nContent-Length: 9\r\n\r\n"),
    (GET, b"HTTP/1.1 204 No Content\r\n\r\n"),
]


@given(st.lists(st.sampled_from(WHOLE), min_size=1), st.integers(1, 80))
def test_a_connection_rests_exactly_after_each_response(pairs, size):
    exchanges = Exchanges()
    for request, response in pairs:
        for feed, data in (exchanges.from_client, request), (exchanges.from_server, response):
            for start in range(0, len(data), size):
                feed(data[start : start + size])
                assert exchanges.is_at_rest == (data is response and start + size >= len(data))


def test_pipelined_requests_rest_after_the_last_response():
    exchanges = Exchanges()
    exchanges.from_client(GET + POST)
    exchanges.from_server(OK)
    assert exchanges.awaits_response and not exchanges.is_at_rest
    exchanges.from_server(OK)
    assert exchanges.is_at_rest


def test_an_early_response_leaves_the_request_under_way():
    exchanges = Exchanges()
    exchanges.from_client(POST[:-1])
    exchanges.from_server(OK)
    assert not exchanges.is_at_rest
    exchanges.from_client(POST[-1:])
    assert exchanges.is_at_rest


@pytest.mark.parametrize(
    ("sent", "answer"),
    [
        (b"*1\r\n$4\r\nPING\r\n", b"+PONG\r\n"),
        (b"GET /key\r\n", b"$-1\r\n"),
        (b"\x16\x03\x01\x02\x00", b"\x16\x03\x03"),
        (b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", b"\0\0\0\4\0\0\0\0\0"),
        (b"\r\n", b"\r\n"),
        (
            b"GET / HTTP/1.1\r\nConnection: upgrade\r\nUpgrade: websocket\r\n\r\n",
            b"HTTP/1.1 101 Switching\r\nConnection: upgrade\r\nUpgrade: websocket\r\n\r\n",
        ),
        (GET.replace(b"1.1", b"1.0"), OK),
        (GET, OK.replace(b"OK\r\n", b"OK\r\nConnection: close\r\n")),
        (GET, b"HTTP/1.1 200 OK\r\n\r\nuntil the end of the stream"),
        (HEAD + GET, OK.removesuffix(b"ok") + OK),
    ],
)
def test_other_protocols_and_last_messages_never_rest(sent, answer):
    exchanges = Exchanges()
    exchanges.from_client(sent)
    exchanges.from_server(answer)
    assert not exchanges.is_at_rest
    assert not exchanges.awaits_response
