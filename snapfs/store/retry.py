"""The one retry policy: a failure is either permanent or worth another try until a deadline.

Whatever can pass by itself is raised as `Transient`. Every other exception ends the call at once.
The deadline counts time without progress, so a long transfer is never cut off for being long.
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

# Outlasts a store's restart or failover, and is still short of what callers of a read put up with.
DEADLINE = 60.0
# An endpoint that has never answered is far more often a typo than an outage.
FIRST_CONTACT_DEADLINE = 4.0
# The pause between tries doubles from about a round trip, and is capped to notice recovery soon.
FIRST_PAUSE, LONGEST_PAUSE = 0.05, 2.0
# Silence this long is a stall: S3's slowest first bytes take a tenth of it. It doubles with each
# stall, so that a store that is merely slow gets through.
FIRST_PATIENCE = 3.0
# The last try before a deadline still needs time for a round trip.
LEAST_PATIENCE = 0.5


class Transient(Exception):
    """A failure that may pass. Its text is safe to print."""

    def __init__(self, cause: str, *, stalled: bool = False, pause: float = 0) -> None:
        super().__init__(cause)
        self.stalled = stalled
        self.pause = pause  # What the store asked for with Retry-After.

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
        """Call `attempt` with the seconds of silence it may wait out, until it returns."""
        tries = Tries(self, deadline)
        while True:
            try:
                return attempt(tries.patience())
            except Transient as failure:
                tries.failed(failure)


class Tries:
    """The tries of one call since it last made progress."""

    def __init__(self, policy: Policy, deadline: float | None = None) -> None:
        self._policy = policy
        self._deadline = DEADLINE if policy.chosen_deadline is None else policy.chosen_deadline
        if deadline is not None:
            self._deadline = min(self._deadline, deadline)
        self._start = time.monotonic()
        self._pause = FIRST_PAUSE
        self._patience = FIRST_PATIENCE
        self._failed = False

    def patience(self) -> float:
        left = self._start + self._deadline - time.monotonic()
        return max(LEAST_PATIENCE, min(self._patience, left))

    def failed(self, failure: Transient) -> None:
        """Wait for the next try, or raise `UnavailableError` if there is to be none."""
        policy, now = self._policy, time.monotonic()
        if not self._failed:
            # The first try may have been moving bytes all along: only its silence counts.
            self._failed = True
            self._start = max(self._start, now - self._patience) if failure.stalled else now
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
            self._patience *= 2


def is_transient(status: int) -> bool:
    """Tell whether an HTTP status may pass. 501 and 505 never do, and 507 is a full disk."""
    return status in (408, 429) or (status >= 500 and status not in (501, 505, 507))
