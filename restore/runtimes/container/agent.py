"""The part of the relay that runs inside a gVisor sandbox, on a minimal copy of our Python.

Whenever the addresses that the workload listens on change, it prints them on one line. For each
line `TOKEN ADDRESS PORT` that it reads, it connects both to that port and to the relay's socket,
and forwards data between the two connections.

It may import only what is built into Python or listed in `relay.MODULES`.
"""

import _socket
import _thread
import select
import sys

# Ports open mostly while a workload starts, so poll for them often at first and seldom later.
FIRST_PAUSE_SECONDS = 0.01
LAST_PAUSE_SECONDS = 0.25
BUFFER_BYTES = 1 << 16

_LISTEN = "0A"  # The state of a listening socket in /proc/net/tcp.


def join(one: _socket.socket, other: _socket.socket) -> None:
    """Forward data between two sockets until both directions have ended, then close them."""
    copying = _thread.allocate_lock()
    copying.acquire()

    def backwards() -> None:
        _copy(other, one)
        copying.release()

    _thread.start_new_thread(backwards, ())
    _copy(one, other)
    with copying:
        one.close()
        other.close()


def _copy(source: _socket.socket, sink: _socket.socket) -> None:
    ends = [(sink, _socket.SHUT_WR)]
    try:
        while data := source.recv(BUFFER_BYTES):
            sink.sendall(data)
    except OSError:
        ends = [(sink, _socket.SHUT_RDWR), (source, _socket.SHUT_RDWR)]
    for end, how in ends:
        try:
            end.shutdown(how)
        except OSError:
            continue


def _listening() -> str:
    found = set()
    for table, family in (("tcp", _socket.AF_INET), ("tcp6", _socket.AF_INET6)):
        with open(f"/proc/net/{table}", encoding="utf-8") as file:
            rows = [line.split() for line in file]
        for address, _, port in (row[1].partition(":") for row in rows if row[3] == _LISTEN):
            words = (int(address[at : at + 8], 16) for at in range(0, len(address), 8))
            packed = b"".join(word.to_bytes(4, sys.byteorder) for word in words)
            found.add(f"{_socket.inet_ntop(family, packed)},{int(port, 16)}")
    return " ".join(sorted(found))


def _connect(relay: str, token: bytes, address: bytes, port: bytes) -> None:
    outer = _socket.socket(_socket.AF_UNIX)
    inner = _socket.socket(_socket.AF_INET6 if b":" in address else _socket.AF_INET)
    try:
        outer.connect(relay)
        outer.sendall(token)
        inner.setsockopt(_socket.IPPROTO_TCP, _socket.TCP_NODELAY, 1)
        loopback = {b"0.0.0.0": b"127.0.0.1", b"::": b"::1"}.get(address, address)
        inner.connect((loopback, int(port)))
    except OSError:
        outer.close()
        inner.close()
    else:
        join(outer, inner)


def main(relay: str) -> None:
    reported, pause, pending = None, FIRST_PAUSE_SECONDS, b""
    with open(0, "rb", buffering=0) as requests:
        while True:
            if (now := _listening()) != reported:
                print(reported := now, flush=True)
            pause = min(pause * 1.1, LAST_PAUSE_SECONDS)
            if select.select([requests], [], [], pause)[0]:
                if not (data := requests.read(BUFFER_BYTES)):
                    return
                *lines, pending = (pending + data).split(b"\n")
                for line in lines:
                    token, address, port = line.split()
                    _thread.start_new_thread(_connect, (relay, token, address, port))


if __name__ == "__main__":
    main(sys.argv[1])
