"""What `create` and a container's supervisor tell each other, under `snapfs.protocol`."""

import signal
import time

from msgspec import Struct, field

from snapfs.node.wrapper.annotations import Options
from snapfs.node.wrapper.container import Container, Reason
from snapfs.node.wrapper.key import Fit
from snapfs.settings import Settings

RUNTIME = "snapfs-runc"  # The runtime that a pod's snapshot names.
# This signal makes a supervisor give a restore up. Other processes ignore it by default.
GIVE_UP = signal.SIGWINCH


class Assignment(Struct, kw_only=True):
    """What a supervisor is launched with."""

    settings: Settings
    container: Container
    options: Options
    fit: Fit
    history: str  # The path of the container's `History`.
    pid: int = 0  # In a cold start, the container's first process.
    is_filtered: bool = False
    began: float = field(default_factory=time.monotonic)


class Verdict(Struct, tag=True):
    """How a restore went. With a reason, it has failed, and its processes are gone."""

    reason: Reason | None = None
    text: str = ""
