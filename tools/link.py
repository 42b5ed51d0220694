"""A link to an HTTP server on this machine that counts, delays, limits and breaks requests.

    with Link(server.port, **PROFILES["worker"]) as link:
        os.environ["AWS_ENDPOINT_URL"] = link.endpoint
        link.inject("cut", count=2, path="/packs/")
        ...
        print(link.counters())

This module controls the link. The link itself is `link_proxy.py`, which runs in a process of its
own, so that it never waits for the GIL of the program that it measures.
"""

import json
import subprocess
import sys
import threading
from pathlib import Path
from typing import NamedTuple

# Seconds to the first byte, and bytes a second for one connection and for all of them.
PROFILES = {
    "worker": {"delay": 0.030, "rate": 85e6, "total_rate": 125e6},
    "wide": {"delay": 0.030, "rate": 85e6},
}

FAULTS = {
    "throttle": "answer 503 SlowDown",
    "error": "answer 500 InternalError",
    "expired": "answer 400 ExpiredToken",
    "deny": "answer 403 AccessDenied, which is permanent",
    "reset": "reset the connection in place of an answer; without a count, the store is down",
    "stall": "never answer",
    "stall_body": "send half of the body, then nothing",
    "cut": "send half of the body, then close",
    "flip": "flip a bit in the reply's body",
    "flip_upload": "flip a bit in the request's body",
    "lose_reply": "let the request take effect, then reset the connection",
    "ignore_range": "send the whole object for a range",
}


class Counters(NamedTuple):
    requests: int
    fetched_bytes: int  # Bodies only, in both directions.
    uploaded_bytes: int
    connections: int
    faults: int


class LoggedRequest(NamedTuple):
    method: str
    path: str
    range: str | None
    fault: str | None


class Link:
    def __init__(self, port: int, **shape: float) -> None:
        """Start a link to `port` on 127.0.0.1. `shape` is as for the method of that name."""
        self._lock = threading.Lock()
        self._process = subprocess.Popen(
            [sys.executable, "-I", "-S", Path(__file__).with_name("link_proxy.py"), str(port)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            # The proxy ends when its stdin closes. A Ctrl-C must not end it earlier.
            start_new_session=True,
        )
        self.pid = self._process.pid
        self.port = self._ask("port")
        self.endpoint = f"http://127.0.0.1:{self.port}"
        self.shape(**shape)

    def __enter__(self) -> "Link":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def shape(self, delay: float = 0, rate: float = 0, total_rate: float = 0) -> None:
        """Set the delay to the first byte, and the rates in each direction. 0 is no limit."""
        self._ask("shape", delay=delay, rate=rate, total_rate=total_rate)

    def inject(
        self,
        fault: str,
        count: int | None = 1,
        *,
        method: str = "",
        path: str = "",
        skip: int = 0,
        chance: float = 1,
    ) -> None:
        """Break the next `count` requests that match, or with None all of them until `heal`.

        `path` is any part of the URL. The first `skip` matches pass, and each later one breaks
        with the given `chance`, drawn from a seeded generator.
        """
        if fault not in FAULTS:
            raise ValueError(f"no fault is called {fault!r}: choose from {', '.join(FAULTS)}")
        self._ask(
            "inject", fault=fault, count=count, method=method, path=path, skip=skip, chance=chance
        )

    def forget_connections(self, reset: bool = False) -> None:
        """Act like a NAT that has timed out: a request on any connection that is open now stalls.

        With `reset`, it is reset instead. New connections work.
        """
        self._ask("forget_connections", fault="reset" if reset else "stall")

    def heal(self) -> None:
        """Drop every fault, and reset the connections that one has stalled."""
        self._ask("heal")

    def counters(self) -> Counters:
        return Counters(**self._ask("counters"))

    def requests(self) -> list[LoggedRequest]:
        """Return the latest requests, oldest first."""
        return [LoggedRequest(*request) for request in self._ask("requests")]

    def reset(self) -> None:
        """Start the counters and the list of requests afresh."""
        self._ask("reset")

    def close(self) -> None:
        with self._process:
            self._process.kill()

    def _ask(self, command: str, **arguments: object):
        with self._lock:
            print(json.dumps([command, arguments]), file=self._process.stdin, flush=True)
            return json.loads(self._process.stdout.readline())
