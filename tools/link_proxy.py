"""The process behind `link.Link`: an HTTP proxy with a thread for each connection.

Bodies move from socket to socket with splice, so the link takes little of the CPU that it shares
with what it measures. Commands come as JSON lines on stdin, and it ends when stdin does.
"""

import fcntl
import json
import os
import random
import select
import socket
import struct
import sys
import threading
import time
from collections import Counter, deque
from contextlib import suppress

# A body is moved in slices of this size. One takes about 3 ms at the rate of one connection, which
# keeps the rate smooth with few wake-ups.
SLICE = 256 << 10
# A transfer this small gets its fair share at once, and does not queue behind whole slices.
SMALL = 64 << 10
# A thread that wakes late may make up for this many seconds, so that a busy machine doesn't lower
# the rate.
CATCH_UP = 0.005
MAX_LOGGED = 100_000
TLS_HANDSHAKE = b"\x16"  # Its first byte. A registry's client tries that before plain HTTP.
ANSWERS = {
    "throttle": (503, "SlowDown"),
    "error": (500, "InternalError"),
    "expired": (400, "ExpiredToken"),
    "deny": (403, "AccessDenied"),
}


class Direction:
    """One direction of the link, whose rate all connections share."""

    def __init__(self, counter):
        self.counter = counter
        self.free_at = 0.0
        self.transfers = 0


class LinkState:
    """The link's settings and counters. Each public method is a command that `link.Link` sends."""

    def __init__(self, listener):
        self.lock = threading.Lock()
        self.down, self.up = Direction("fetched_bytes"), Direction("uploaded_bytes")
        self.rules = []
        self.healed = 0
        # One entry for each `forget_connections` call: the fault that older connections then get.
        self.forgotten = []
        self._listener = listener
        self._random = random.Random(0)
        self.shape(0, 0, 0)
        self.reset()

    def port(self):
        return self._listener.getsockname()[1]

    def shape(self, delay, rate, total_rate):
        self.delay, self.rate, self.total_rate = delay, rate, total_rate

    def inject(self, **rule):
        self.rules.append(rule)

    def forget_connections(self, fault):
        self.forgotten.append(fault)

    def heal(self):
        self.rules = []
        self.healed += 1

    def counters(self):
        names = ("requests", "fetched_bytes", "uploaded_bytes", "connections", "faults")
        return {name: self.counts[name] for name in names}

    def requests(self):
        return list(self.log)

    def reset(self):
        self.counts, self.log = Counter(), deque(maxlen=MAX_LOGGED)

    def _admit(self, method, path, byte_range, generation):
        """Count a request, and return the fault to inject into it, if any."""
        with self.lock:
            fault = next(iter(self.forgotten[generation:]), None)
            for rule in () if fault else self.rules:
                if (
                    rule["count"] == 0
                    or rule["method"] not in ("", method)
                    or rule["path"] not in path
                ):
                    continue
                rule["skip"] -= 1
                if rule["skip"] < 0 and self._random.random() < rule["chance"]:
                    rule["count"] = rule["count"] and rule["count"] - 1
                    fault = rule["fault"]
                    break
            self.counts.update(requests=1, faults=fault is not None)
            self.log.append((method, path, byte_range, fault))
            return fault

    def _due(self, direction, size, previous):
        """Count bytes, and return when they are due, given that the last were due at `previous`."""
        now = time.monotonic()
        due = max(previous, now - CATCH_UP) + size / self.rate if self.rate else now
        with self.lock:
            self.counts[direction.counter] += size
            if self.total_rate:
                takes = size / self.total_rate
                shared = direction.free_at = max(direction.free_at, now - CATCH_UP) + takes
                if size <= SMALL:
                    shared = min(shared, now + takes * direction.transfers)
                due = max(due, shared)
        return due


class MessageHead:
    """The start line and headers of a message. Nothing past them is taken from the socket."""

    def __init__(self, source):
        self.start, *lines = read_through(source, b"\r\n\r\n").decode("latin-1").split("\r\n")[:-2]
        self.lines = [(line.partition(":")[0].lower(), line) for line in lines]

    def get(self, name):
        return next(
            (line.partition(":")[2].strip() for key, line in self.lines if key == name), None
        )

    def encode(self, *without):
        lines = [line for key, line in self.lines if key not in without]
        return "\r\n".join([self.start, *lines, "", ""]).encode("latin-1")


class ProxyConnection:
    def __init__(self, state, client, port):
        self.state, self.client, self.port = state, client, port
        self.server = None
        self.generation = len(state.forgotten)
        self.pipe = os.pipe()
        with suppress(OSError):
            fcntl.fcntl(self.pipe[1], fcntl.F_SETPIPE_SZ, 2 * SLICE)

    def run(self):
        try:
            with suppress(OSError, EOFError, ValueError):
                while self.exchange():
                    pass
        finally:
            for end in (self.client, self.server):
                if end:
                    end.close()
            for descriptor in self.pipe:
                os.close(descriptor)

    def exchange(self):
        """Relay one request and its reply. Return whether the connection goes on."""
        if self.client.recv(1, socket.MSG_PEEK) == TLS_HANDSHAKE:  # Its header would never end.
            self.client.recv(1 << 16)
            self.client.sendall(b"HTTP/1.1 400 Bad Request\r\n\r\n")
            return False
        state, request = self.state, MessageHead(self.client)
        method, path, _ = request.start.split(" ")
        fault = state._admit(method, path, request.get("range"), self.generation)
        if fault == "reset":
            return self.abort()
        if request.get("expect"):
            time.sleep(state.delay)
            self.client.sendall(b"HTTP/1.1 100 Continue\r\n\r\n")
        if fault in ANSWERS or fault == "stall":
            self.relay(request, self.client, None, state.up)
            return self.stall() if fault == "stall" else self.answer(method, *ANSWERS[fault])

        # An idle connection that is readable has been closed by the server.
        if self.server is None or readable(self.server, 0):
            if self.server:
                self.server.close()
            self.server = socket.create_connection(("127.0.0.1", self.port))
            self.server.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.server.sendall(request.encode("expect", "range" if fault == "ignore_range" else ""))
        whole = True
        try:
            self.relay(request, self.client, self.server, state.up, flip=fault == "flip_upload")
        except (BrokenPipeError, ConnectionResetError):
            if not readable(self.server, 0):
                raise
            whole = False  # The server refused part-way, and its reply says why.
        due = time.monotonic() + state.delay
        reply = MessageHead(self.server)
        if fault == "lose_reply":
            return self.abort()
        sleep_until(due)
        self.client.sendall(reply.encode())
        if method == "HEAD" or reply.start.split(" ")[1] in ("204", "304"):
            return whole
        if fault in ("cut", "stall_body"):
            self.move(
                self.server, self.client, int(reply.get("content-length") or 0) // 2, state.down
            )
            return fault == "stall_body" and self.stall()
        if reply.get("content-length") is None and not reply.get("transfer-encoding"):
            self.move(self.server, self.client, sys.maxsize, state.down)
        self.relay(reply, self.server, self.client, state.down, flip=fault == "flip")
        return whole and reply.get("connection") != "close"

    def relay(self, head, source, sink, direction, flip=False):
        if not head.get("transfer-encoding"):
            return self.move(source, sink, int(head.get("content-length") or 0), direction, flip)
        size = None
        while True:
            line = read_through(source, b"\r\n")
            if sink:
                sink.sendall(line)
            if size == 0:  # Trailers, up to a blank line.
                if line == b"\r\n":
                    return None
            elif size := int(line.partition(b";")[0], 16):
                self.move(source, sink, size + 2, direction, flip)
                flip = False

    def move(self, source, sink, size, direction, flip=False):
        state, due = self.state, time.monotonic()
        # Where to flip a bit, counted in bytes from the end.
        flip_at = size - size // 2 if flip else -1
        with state.lock:
            direction.transfers += 1
        try:
            while size:
                copying = sink is None or size == flip_at
                if copying:
                    data = source.recv(min(size, SLICE))
                    got = len(data)
                else:
                    got = os.splice(
                        source.fileno(), self.pipe[1], min(size - max(flip_at, 0), SLICE)
                    )
                if not got:
                    raise EOFError
                due = state._due(direction, got, due)
                sleep_until(due)
                size -= got
                if copying and sink:
                    sink.sendall(bytes([data[0] ^ 4]) + data[1:])
                    flip_at = -1
                while got and not copying:
                    got -= os.splice(self.pipe[0], sink.fileno(), got)
        except OSError:
            # Replace the pipe, which may still hold bytes of this body.
            for descriptor in self.pipe:
                os.close(descriptor)
            self.pipe = os.pipe()
            raise
        finally:
            with state.lock:
                direction.transfers -= 1

    def answer(self, method, status, code):
        body = f"<Error><Code>{code}</Code><Message>Injected by the link.</Message></Error>"
        head = f"HTTP/1.1 {status} {code}\r\nContent-Length: {len(body)}\r\n\r\n"
        time.sleep(self.state.delay)
        self.client.sendall((head if method == "HEAD" else head + body).encode())
        return True

    def stall(self):
        healed = self.state.healed
        while healed == self.state.healed and not readable(self.client, 0.05):
            pass
        return self.abort()

    def abort(self):
        self.client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        return False


def read_through(source, end):
    """Read up to and including `end`, and leave what follows in the socket for splice."""
    taken = b""
    while not taken.endswith(end):
        if not (seen := source.recv(8192, socket.MSG_PEEK)):
            raise EOFError
        found = (taken + seen).find(end)
        taken += source.recv(len(seen) if found < 0 else found + len(end) - len(taken))
    return taken


def readable(source, seconds):
    poll = select.poll()
    poll.register(source, select.POLLIN)
    return bool(poll.poll(seconds * 1000))


def sleep_until(moment):
    if (left := moment - time.monotonic()) > 0:
        time.sleep(left)


def accept(listener, state, port):
    while True:
        client, _ = listener.accept()
        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with state.lock:
            state.counts["connections"] += 1
        threading.Thread(target=ProxyConnection(state, client, port).run, daemon=True).start()


def main():
    listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
    state = LinkState(listener)
    threading.Thread(target=accept, args=(listener, state, int(sys.argv[1])), daemon=True).start()
    for line in sys.stdin:
        command, arguments = json.loads(line)
        with state.lock:
            reply = json.dumps(getattr(state, command)(**arguments))
        print(reply, flush=True)


if __name__ == "__main__":
    main()
