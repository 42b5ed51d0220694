"""The one class of the public API."""

from snapfs.api.base import Verbs
from snapfs.api.execute import ExecuteVerbs
from snapfs.api.inspection import InspectionVerbs
from snapfs.api.keys import KeyVerbs
from snapfs.api.maintenance import MaintenanceVerbs
from snapfs.api.mounts import MountVerbs
from snapfs.api.node import NodeVerbs
from snapfs.api.replicas import ReplicaVerbs
from snapfs.api.trees import TreeVerbs
from snapfs.api.warm import WarmVerbs


class Client(
    TreeVerbs,
    MaintenanceVerbs,
    KeyVerbs,
    MountVerbs,
    NodeVerbs,
    ReplicaVerbs,
    WarmVerbs,
    ExecuteVerbs,
    InspectionVerbs,
    Verbs,
):
    """A store and a cache, with a method for each command.

    A client holds no connection or thread between calls, so it needs no closing. Each method
    returns what its command prints with `--json`, and fails only with a `SnapfsError`.
    """
