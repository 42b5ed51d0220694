"""What a supervisor is asked to run. Plain data, since it may cross into another process."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

# Long enough for a cold start that compiles a model.
READY_TIMEOUT = 600.0
# Between SIGTERM and SIGKILL, as with `docker stop`.
STOP_GRACE = 10.0
# What --clean-env keeps. These are whole names, since a prefix could let a secret through.
KEPT_VARIABLES = {
    *("PATH", "HOME", "USER", "LOGNAME", "TMPDIR", "TZ", "LANG", "LC_ALL", "LC_CTYPE"),
    # An installation may need these to find its own code, as snapfs's server does.
    *("LD_LIBRARY_PATH", "PYTHONHOME", "PYTHONPATH"),
    # snapfs acts on these too, so the workload must see the same values.
    *("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"),
}


class Plan(NamedTuple):
    ref: str  # What `ps` shows.
    source: str | None = None  # The ref to open: what to restore, or a cold start's rootfs.
    command: Sequence[str] | None = None  # None restores. Empty is the image's own command.
    runtime: str = "criu"  # For a cold start. A restore follows the description.
    detach: bool = False
    eager: bool = False
    netns: str | None = None
    env: Mapping[str, str] = {}  # Never stored, not even in the replica's record.
    ready: str | None = None  # The replica counts as started once this check passes.
    ready_timeout: float = READY_TIMEOUT
    record: bool = False  # Store the working set: after `ready`, or else on a "record" request.
    record_missing: bool = False  # Turn `record` on if the snapshot has no working set.
    trace: str | None = None
    options: Mapping[str, Any] = {}  # For runtimes and steps, each under a key of its own.
    clean_env: bool = False  # A process on the host inherits only `KEPT_VARIABLES`.


def inherited_variables(clean: bool) -> list[tuple[str, str]]:
    """Return what a cold start on the host gets of this process's environment."""
    return [item for item in os.environ.items() if not clean or item[0] in KEPT_VARIABLES]
