"""The one retry policy: a failure is either permanent or worth another try until a deadline.

A failure that may go away by itself is raised as `Transient`. Every other exception ends the call
at once. The deadline counts only time without progress, so a transfer is never cut off just for
being long.
"""

import logging
import os
import threading
import time
from collections.abc import Callable
from typing import TypeVar

from snapfs.errors import UnavailableError
from snapfs.telemetry import trace

log = logging.getLogger(__name__)
T = TypeVar("T")

# The default deadline is longer than a store's restart or failover, and still shorter than the
# timeouts of the programs that wait for a read.
DEADLINE = 60.0
# The default deadline until the endpoint has answered once. An endpoint that has never answered is
# far more often a typo than an outage.
FIRST_CONTACT_DEADLINE = 4.0
# The pause between tries starts at about one round trip and doubles. It is capped so that the
# store's recovery is noticed soon.
FIRST_PAUSE, LONGEST_PAUSE = 0.05, 2.0
# The timeout of the first try. A connection that is silent for this long has stalled: S3's slowest
# first bytes take a tenth of it. The timeout doubles after each stall, so that a request to a store
# that is merely slow still succeeds.
FIRST_TIMEOUT = 3.0
# The shortest timeout. The last try before the deadline still needs time for a round trip.
MIN_TIMEOUT = 0.5


class Transient(Exception):
    """A failure that is worth a retry. Its text is safe to print."""

    def __init__(self, cause: str, *, stalled: bool = False, pause: float = 0) -> None:
        super().__init__(cause)
        self.stalled = stalled
        self.pause = pause  # The seconds that the store asked us to wait, in Retry-After.

    def report(self, url: str, seconds: float, answered: bool) -> str:
        """Return the message for when this failure has lasted until the deadline."""
        advice = (
            "Try again later, or wait longer with SNAPFS_RETRY_DEADLINE."
            if answered
            else "Check its address, and that it is running."
        )
        return f"the store {url} is unavailable: {self} (tried for {seconds:.0f} s). {advice}"


class Policy:
    def __init__(self, url: str, chosen_deadline: float | None) -> None:
        self.url = url
        self.answered = False
        self.closed = threading.Event()
        self.chosen_deadline = chosen_deadline

    def run(self, attempt: Callable[[float], T], deadline: float | None = None) -> T:
        """Call `attempt` until it returns. Its argument is the socket timeout for that try."""
        tries = Tries(self, deadline)
        while True:
            try:
                return attempt(tries.timeout())
            except Transient as failure:
                tries.failed(failure)


class Tries:
    """The timeout, backoff and deadline of one call, counted from when it last made progress."""

    def __init__(self, policy: Policy, deadline: float | None = None) -> None:
        self._policy = policy
        self._deadline = DEADLINE if policy.chosen_deadline is None else policy.chosen_deadline
        if deadline is not None:
            self._deadline = min(self._deadline, deadline)
        self._start = time.monotonic()
        self._pause = FIRST_PAUSE
        self._timeout = FIRST_TIMEOUT
        self._failed = False

    def timeout(self) -> float:
        left = self._start + self._deadline - time.monotonic()
        return max(MIN_TIMEOUT, min(self._timeout, left))

    def failed(self, failure: Transient) -> None:
        """Sleep until the next try, or raise `UnavailableError` if the deadline has passed.

        Closing the store ends the sleep, and raises the same error.
        """
        policy, now = self._policy, time.monotonic()
        if not self._failed:
            # The first try may have been receiving data until it failed. So the deadline counts
            # from the failure, or after a stall from when the connection went silent.
            self._failed = True
            self._start = max(self._start, now - self._timeout) if failure.stalled else now
        deadline = self._deadline
        if not policy.answered and policy.chosen_deadline is None:
            deadline = min(deadline, FIRST_CONTACT_DEADLINE)
        left = self._start + deadline - now
        jitter = 0.5 + os.urandom(1)[0] / 510
        if left <= 0 or policy.closed.wait(min(left, max(failure.pause, self._pause * jitter))):
            report = failure.report(policy.url, now - self._start, policy.answered)
            raise UnavailableError(report) from None
        log.debug("trying %s again: %s", policy.url, failure)
        trace.count("retries")
        self._pause = min(2 * self._pause, LONGEST_PAUSE)
        if failure.stalled:
            self._timeout *= 2


def is_transient(status: int) -> bool:
    """Return whether an HTTP status is worth a retry. 501, 505 and 507 (a full disk) are not."""
    return status in (408, 429) or (status >= 500 and status not in (501, 505, 507))
