"""The one class of the public API."""

from snapfs.api.base import Verbs
from snapfs.api.inspection import Inspecting
from snapfs.api.maintenance import Maintenance
from snapfs.api.mounts import Mounts
from snapfs.api.replicas import Replicas
from snapfs.api.trees import Trees
from snapfs.api.warm import Warm


class Client(
    Trees,
    Maintenance,
    Mounts,
    Replicas,
    Warm,
    Inspecting,
    Verbs,
):
    """A store and a cache, with a method for each command.

    A client holds no connection or thread between calls, so it needs no closing. Each method
    returns what its command prints with `--json`, and fails only with a `SnapfsError`.
    """
