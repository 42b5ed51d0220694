import socket

import pytest

from snapfs.restore import ready
from snapfs.restore.errors import RestoreError
from snapfs.restore.linux.namespaces import Namespaces


@pytest.mark.parametrize(
    "text", ["", "8000", "tcp:0", "tcp:x", "exec: ", "https://a/", "http://:1"]
)
def test_what_is_no_check_is_refused(text):
    with pytest.raises(RestoreError, match="not a ready check"):
        ready.parse(text)


def test_a_url_stays_one_request_line():
    check = ready.parse("HTTP://user@127.0.0.1:81/a b?q=\r\nX: é")
    assert check.address == ("127.0.0.1", 81)
    assert check.request.split(b"\r\n")[:2] == [
        b"GET /a%20b?q=X:%20%C3%A9 HTTP/1.1",
        b"Host: 127.0.0.1:81",
    ]


def test_a_port_is_ready_once_it_listens():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        check = ready.parse(f"tcp:{listener.getsockname()[1]}")
        assert ready.probe(check, Namespaces(), 30)
        listener.listen()
        assert ready.probe(check, Namespaces(), 30) is None


def test_a_port_is_also_tried_on_ipv6(monkeypatch):
    def refuse(address, timeout):
        tried.append(address)
        raise ConnectionRefusedError("Connection refused")

    tried = []
    monkeypatch.setattr(socket, "create_connection", refuse)
    assert "refused" in ready.probe(ready.parse("tcp:81"), Namespaces(), 30)
    assert tried == [("localhost", 81), ("::1", 81)]


def test_a_connection_to_itself_is_no_listener(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = listener.getsockname()
    connect = socket.create_connection
    monkeypatch.setattr(socket, "create_connection", lambda *_: connect(address, 30, address))
    assert "refused" in ready.probe(ready.parse(f"tcp:{address[1]}"), Namespaces(), 30)


def test_a_command_that_fails_or_hangs_is_explained():
    def probe(command, timeout=30):
        return ready.probe(ready.parse(f"exec:{command}"), Namespaces(), timeout)

    assert probe("true") is None
    assert probe("echo no >&2; exit 3") == "exit status 3 (no)"
    assert probe("sleep 600", timeout=0.05) == "it didn't finish"
