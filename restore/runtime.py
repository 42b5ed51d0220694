"""A runtime starts, dumps and restores one kind of workload: plain CRIU, runc or gVisor.

It knows nothing of stores, steps or the control of replicas. One instance serves one replica or
one checkpoint, so it may keep state between calls, but `clean` must manage without.
"""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

from snapfs.restore.dump import Dump
from snapfs.restore.errors import RestoreError
from snapfs.restore.registry import RegistryEntry
from snapfs.restore.replica import Replica

# It turns a path of the workload into one in `replica.inside`, or into None if no other process can
# reach that file.
Locate = Callable[[bytes], bytes | None]


class Runtime(ABC):
    name: str  # As in a description's "runtime".
    # Whether its images are CRIU's. The supervisor then stages them, and a pager serves the memory.
    uses_criu = True

    @abstractmethod
    def start(self, replica: Replica) -> int:
        """Start `replica.plan.command` cold, and return its pid on the host once it runs.

        Start everything through `replica.inside`, so that it ends with the replica. Leave the
        workload to the guard, as `runc run -d` does, or set `replica.child` to its process.
        """

    @abstractmethod
    def preparing_restore(self, replica: Replica) -> AbstractContextManager[None]:
        """Check and prepare a restore. While the block runs, the supervisor stages the images."""

    @abstractmethod
    def restore(self, replica: Replica) -> int:
        """Restore `replica.source`, under the same rules as `start`."""

    def admit(self, replica: Replica) -> None:  # noqa: B027 - most runtimes hold no client back
        """Let clients reach the workload, now that its hooks have run."""

    @abstractmethod
    def dump(self, dump: Dump) -> AbstractContextManager[None]:
        """Write the workload's images to `dump.images`, and hold it still while the block runs.

        After the block the workload ends, or runs on with `dump.leave_running`. If the block
        fails or this process is killed, it runs on.
        """

    def find(self, container: str) -> int:
        """Return the pid on the host of a container that is not a replica."""
        raise RestoreError(f"there is no replica {container}. `snapfs ps` lists them.")

    def signal(self, replica: Replica, number: int) -> None:
        os.kill(replica.entry.pid, number)

    def probe(self, replica: Replica, command: Sequence[str]) -> Sequence[str]:
        """Return what to start in `replica.inside` to run an `exec:` check's command."""
        return command

    def clean(self, entry: RegistryEntry) -> None:  # noqa: B027 - most runtimes leave nothing
        """Remove what outlives the replica's processes, mounts and folder, such as a cgroup.

        Runs once those processes are gone: in the supervisor, or in `stop` after a crash or a
        reboot. It may run twice, and after a start that failed half-way.
        """
