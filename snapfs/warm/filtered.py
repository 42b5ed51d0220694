"""A cold start under the filter that refuses what CRIU can't dump, and a second one without it.

Most programs fall back when they are refused io_uring or MPTCP, but some can't run without them.
The supervisor decides whether an exit may be the filter's fault, and then raises
`FilteredExitError`.
"""

import logging
from contextlib import ExitStack

from msgspec.structs import replace

from snapfs.errors import FilteredExitError, SnapfsError
from snapfs.replicas.launch import Launched, launch_with
from snapfs.replicas.replay import MAX_KEPT, Replay
from snapfs.restore.linux import seccomp
from snapfs.warm import cold

log = logging.getLogger(__name__)

_SUSPICION = "The cause is unknown, but may be that snapfs's filter refuses io_uring and MPTCP"


def launch_cold(request: cold.ColdLaunch, stack: ExitStack) -> Launched:
    """Return once the replica has started. Its input is forwarded until `stack` is closed."""
    if cause := seccomp.obstacle():
        log.warning("%s", seccomp.unfiltered(cause))
        return launch_with(cold.supervise, request)
    replay = None if request.plan.detach else stack.enter_context(Replay())
    filtered = replace(request, plan=replace(request.plan, is_filtered=True))
    try:
        return launch_with(cold.supervise, filtered, replay)
    except FilteredExitError as error:
        if replay and not replay.rewind():
            raise SnapfsError(
                f"{error} {_SUSPICION}. It can't be started again, because it has read over "
                f"{MAX_KEPT >> 20} MiB of its input. Try --seccomp unconfined."
            ) from error
        log.warning(
            "%s %s. So it is started once more without the filter. "
            "--seccomp unconfined skips the first start.",
            error,
            _SUSPICION,
        )
        return launch_with(cold.supervise, request, replay)
    finally:
        if replay:
            replay.forget()
