"""When to ask a registry again. The policy is that for a store, but it knows of rate limits."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from urllib3.exceptions import InvalidHeader
from urllib3.util import Retry

from snapfs.errors import UnavailableError
from snapfs.oci.registry.errors import RegistryDownError
from snapfs.oci.registry.transport import HttpReply
from snapfs.store.retry import DEADLINE, Policy, Transient, Tries, is_transient


class RegistryTries:
    """The retries of one call. Its deadline counts from when it last made progress."""

    def __init__(self, policy: Policy, deadline: float | None) -> None:
        self._policy = policy
        usual = DEADLINE if policy.chosen_deadline is None else policy.chosen_deadline
        self._deadline = usual if deadline is None else min(usual, deadline)
        self.progressed()

    def progressed(self) -> None:
        self._tries, self._start = Tries(self._policy, self._deadline), time.monotonic()

    def timeout(self) -> float:
        # A registry that mirrors another may fetch a whole layer before it sends the first byte.
        return max(self._tries.timeout(), self._deadline / 3 if self._policy.answered else 0)

    @contextmanager
    def attempt(self) -> Iterator[None]:
        """After a transient failure, wait for the next try, or raise if there is no time left."""
        try:
            yield
        except Transient as failure:
            spent = time.monotonic() - self._start
            with suppress(UnavailableError):
                if not failure.pause or spent + failure.pause <= self._deadline:
                    self._tries.failed(failure)
                    return
            advice = (
                "Try again later, or wait longer with SNAPFS_RETRY_DEADLINE."
                if self._policy.answered
                else "Check its address, the network and https_proxy."
            )
            if "HTTP 429" in str(failure):
                advice += " A login may raise the limit."
            error = RegistryDownError(
                f"the registry is unavailable: {failure} (tried for {spent:.0f} s). {advice}"
            )
            error.cause = str(failure)
            raise error from None


def raise_if_transient(reply: HttpReply) -> None:
    if is_transient(reply.status):
        what = "limits the rate of requests" if reply.status == 429 else "fails"
        pause = 0.0
        with suppress(InvalidHeader, OverflowError, ValueError):
            pause = float(Retry().parse_retry_after(reply.headers.get("Retry-After", "0")))
        wait = f" and asks for a wait of {pause:.0f} s" if pause else ""
        raise Transient(f"{reply.origin} {what} (HTTP {reply.status}){wait}", pause=pause)
