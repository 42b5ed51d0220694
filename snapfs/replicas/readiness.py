"""Waiting until a workload is ready: after a restore, and before a cold start's first snapshot."""

import logging
import math
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

from snapfs.errors import SnapfsError
from snapfs.restore.errors import RestoreError
from snapfs.restore.plan import FirstSnapshot
from snapfs.restore.replica import Replica
from snapfs.restore.runtime import Runtime
from snapfs.restore.steps.hooks import workload

# `ready` is imported where it is used, so that a restore without a check doesn't load it.
if TYPE_CHECKING:
    from snapfs.restore.ready import Check

log = logging.getLogger(__name__)

# For a check's try before the workload has started. Whatever holds a local port answers sooner.
EARLY_PROBE_TIMEOUT = 0.25
# For its try after the workload has exited. A check that waits for the workload must not hang.
LAST_PROBE_TIMEOUT = 5.0
# While a check fails, the workload's ports are compared with it once in this many seconds.
PORT_HINT_INTERVAL = 5.0
# From here on, the kernel hands out ports by default. Libraries open them for their own use.
FIRST_RANDOM_PORT = 32_768


class PortHint:
    """Warns once if a check waits for one port while the workload listens on others."""

    def __init__(self, replica: Replica, check: "Check") -> None:
        self._replica, self._check = replica, check
        self._due = time.monotonic() + PORT_HINT_INTERVAL

    def consider(self) -> None:
        if not self._check.address or time.monotonic() < self._due:
            return
        self._due = time.monotonic() + PORT_HINT_INTERVAL
        try:
            ports = self._replica.listening_ports()
        except OSError:  # A hint is no reason to end a start.
            return
        others = sorted(port for port in ports if port < FIRST_RANDOM_PORT)
        if others and self._check.address[1] not in ports:
            self._due = math.inf
            log.warning(
                "still waiting for %s, but the workload listens on port %s. If the check's port is "
                "wrong, interrupt this start, and correct it in --ready or --publish.",
                self._check.text,
                ", ".join(map(str, others)),
            )


def await_check(replica: Replica, runtime: Runtime, has_exited: Callable[[], bool]) -> None:
    """Return once the plan's check has passed, if it has one."""
    if not (check := check_of(replica, runtime)):
        return
    from snapfs.restore import ready

    hint = PortHint(replica, check)

    def watch() -> None:
        if has_exited():
            status = replica.entry.status
            raise SnapfsError(f"the workload exited with status {status} before it was ready.")
        hint.consider()

    with replica.phase("ready"):
        ready.wait(check, replica.inside, replica.plan.ready_timeout, watch)


def refuse_early_answer(replica: Replica) -> None:
    """Raise if the check passes before the workload has started.

    The snapshot would otherwise be of a workload that is about to find its port taken.
    """
    from snapfs.restore import ready

    check = ready.parse(replica.plan.ready) if replica.plan.ready else None
    if check and check.address and not ready.probe(check, replica.inside, EARLY_PROBE_TIMEOUT):
        raise SnapfsError(
            f"something else already answers {check.text}. Stop it, choose another port, "
            "or give this replica a network of its own with --netns."
        )


def await_warm_up(
    replica: Replica,
    runtime: Runtime,
    first: FirstSnapshot,
    may_probe: Callable[[], bool] = lambda: True,
) -> bool:
    """Wait until a cold start announces that it is ready, as `app.ready()` does, or passes a check.

    Return False if the workload exits first, or if it times out and the snapshot is optional. The
    check is tried only while `may_probe` returns True.
    """
    from snapfs.restore import ready

    plan, check, start = replica.plan, check_of(replica, runtime), time.monotonic()
    problem = "it is still loading" if plan.is_served else "it hasn't called app.ready()"
    # In a pod, the check may be meant for another container.
    hint = PortHint(replica, check) if check and first.is_required else None
    with replica.phase("ready"):
        while replica.is_running():
            pids = (process.host for process in replica.processes())
            if any(notice.ready for notice in workload.find(pids)):
                return True
            left = start + plan.ready_timeout - time.monotonic()
            if left < 0 and not first.is_required:
                break
            if left < 0:
                raise SnapfsError(
                    f"the workload was not ready after {plan.ready_timeout:g} s: {problem}. "
                    "If it needs longer, raise --ready-timeout."
                )
            if check and may_probe():
                wrong = ready.probe(check, replica.inside, max(left, ready.LONGEST_PAUSE))
                if not wrong:
                    return True
                problem = f"{check.text}: {wrong}"
            if hint:
                hint.consider()
            ready.pause(time.monotonic() - start)
    return False


def passes_after_exit(replica: Replica, runtime: Runtime) -> bool:
    """Try an `exec:` check once more. In a container it fails, since that has ended too."""
    from snapfs.restore import ready

    with suppress(RestoreError):
        if (check := check_of(replica, runtime)) and check.command:
            return not ready.probe(check, replica.inside, LAST_PROBE_TIMEOUT)
    return False


def check_of(replica: Replica, runtime: Runtime) -> "Check | None":
    if not replica.plan.ready:
        return None
    from snapfs.restore import ready

    check = ready.parse(replica.plan.ready)
    if check.command:
        return check._replace(command=runtime.probe(replica, check.command))
    return check
