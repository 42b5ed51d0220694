"""Processes that belong to a workload, but have left the tree that CRIU dumps.

CRIU takes one process with its descendants. A helper that daemonizes becomes the child of its PID
namespace's init, and no call can move it back. Making the workload a subreaper would keep it in the
tree, but the workload's `wait()` would then block on it. So a snapshot that would lack such a
process is refused. In a container the workload is the init, and its daemons stay in the tree.
"""

import logging
import time
from collections.abc import Callable, Iterator, Sequence

from snapfs.restore.dump import Dump
from snapfs.restore.errors import RestoreError
from snapfs.restore.linux import processes
from snapfs.restore.registry import RegistryEntry

log = logging.getLogger(__name__)

# A stray process gets this many seconds to end, so that a health check or a brief background job
# doesn't make the checkpoint fail.
GRACE = 2.0
# Helpers that exit when their parent does, such as Python's resource tracker, are gone within this
# many seconds.
EXIT_GRACE = 0.3
MAX_NAMED = 3

KEEP_IN_TREE = (
    "Keep helpers in the foreground, as children of the workload, or run it as a container with "
    "`snapfs run --rootfs`, whose snapshot holds daemons too."
)


class EnteredError(RestoreError):
    """A process has entered a container from outside. It may be gone in a moment."""


def check_process(dump: Dump, *, frozen: bool) -> None:
    """Raise if a replica has a daemon that the dump would miss. For other trees, only warn.

    Only the check of the frozen workload is conclusive. The check before it avoids making a dump
    that would then be refused.
    """
    if (entry := dump.entry) and dump.pid == entry.pid:
        if found := _lasting(entry.daemons, 0 if frozen else GRACE):
            raise RestoreError(f"{describe_daemons(found)}. {KEEP_IN_TREE}")
    elif frozen and (found := suspects(dump.pid)):
        log.warning("%s. %s", describe_suspects(found), KEEP_IN_TREE)


def check_container(dump: Dump, *, frozen: bool) -> None:
    """Refuse to leave out a process that was started in the container from outside."""
    if found := _lasting(lambda: _entered_from_outside(dump), 0 if frozen else GRACE):
        raise EnteredError(
            f"the snapshot would lack {_named(found)}, which entered the container from outside, "
            "as with `runc exec`. End that first, or have the container's own command start it."
        )


def left_behind(entry: RegistryEntry) -> str | None:
    """Return a message about the processes that outlive the workload's first one, or None."""
    if not (found := _lasting(entry.daemons, EXIT_GRACE)):
        return None
    return (
        f"the workload's first process has exited and left {_named(found)} behind, which is ended "
        "with it. If the program daemonizes, keep it in the foreground, as with nginx's "
        "`daemon off`."
    )


def suspects(pid: int) -> list[int]:
    """Return the orphans that seem to have come from a process's tree.

    The kernel keeps no record of an orphan's original parent. So an orphan is suspected if a member
    of the tree leads its session or process group, or if it has the same address space layout as a
    member, as a fork does.
    """
    members = {process.host: processes.origin(process.host) for process in processes.tree(pid)}
    ancestors = dict(_ancestors(pid))
    if not (root := members.get(pid)):
        return []
    layouts = {member.layout for member in members.values() if member}
    layouts -= {None, *(ancestor.layout for ancestor in ancestors.values())}
    found = []
    for other in (child for ancestor in ancestors for child in processes.children(ancestor)):
        origin = processes.origin(other)
        if other in members or not origin or origin.started < root.started:
            continue
        # The commands of a shell pipeline share a process group without descending from each other.
        # So a shared group doesn't count for a sibling of the tree's root.
        in_group = origin.group in members and origin.parent != root.parent
        if origin.session in members or in_group or origin.layout in layouts:
            found.append(other)
    return found


def describe_daemons(found: Sequence[int]) -> str:
    return f"the snapshot would lack {_named(found)}, which left the workload's tree as a daemon"


def describe_suspects(found: Sequence[int]) -> str:
    return f"the snapshot leaves out {_named(found)}, which may have left the tree as a daemon"


def _named(pids: Sequence[int]) -> str:
    names = ", ".join(f"process {pid} ({processes.name(pid)})" for pid in pids[:MAX_NAMED])
    return names + (f" and {len(pids) - MAX_NAMED} more" if len(pids) > MAX_NAMED else "")


def _lasting(find: Callable[[], list[int]], seconds: float) -> list[int]:
    deadline = time.monotonic() + seconds
    while (found := find()) and time.monotonic() < deadline:
        time.sleep(0.05)
    return found


def _entered_from_outside(dump: Dump) -> list[int]:
    """Return the processes in a container's PID namespace whose parent is outside it."""
    namespace = processes.namespace(dump.pid, "pid")
    # The supervisor's `exec:` ready checks also enter from outside, but they are not part of the
    # workload.
    own = processes.tree(dump.entry.supervisor[0]) if dump.entry else []
    known = {process.host for process in (*dump.processes(), *own)}
    inside = set()
    for pid in {int(name) for name in processes.listing("/proc") if name.isdigit()} - known:
        try:
            if namespace and processes.namespace(pid, "pid") == namespace:
                inside.add(pid)
        except PermissionError:  # It has privileges that we lack, and so is not in the container.
            continue
    # A process that was forked after the tree was listed isn't in `known`, but its parent is.
    origins = {pid: processes.origin(pid) for pid in sorted(inside)}
    family = inside | known
    return [pid for pid, origin in origins.items() if origin and origin.parent not in family]


def _ancestors(pid: int) -> Iterator[tuple[int, processes.Origin]]:
    origin = processes.origin(pid)
    while origin and (pid := origin.parent) and (origin := processes.origin(pid)):
        yield pid, origin
