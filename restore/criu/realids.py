"""Dumping a workload of another user, on a worker whose root lacks CAP_SYS_RESOURCE.

CRIU reads each process's resource limits with prlimit(2). The kernel allows that to a caller with
this capability, or to one whose real user and group are the process's. So CRIU is given the
workload's real ids. Its effective user stays root, and it gains no capability. This can't help a
workload whose processes have different users.

CRIU can't be started with those ids: it would count as a setuid program, and libnftables, with
which it first probes the kernel, doesn't run in one. So the ids are set through ptrace after the
probes, while CRIU waits for its action script and has not yet touched the workload. Run as a
program, with CRIU's pid, a user and a group, this module does that.
"""

import os
import sys
import time

from snapfs.restore.errors import RestoreError
from snapfs.restore.linux import deadlines, memory, processes, ptrace

_CAP_SYS_RESOURCE = 24
_SYS_SETRESUID, _SYS_SETRESGID, _SYS_PRCTL = 117, 119, 157  # On x86-64, as `ptrace.borrowed` is.
_PR_SET_SECUREBITS, _SECBIT_NO_SETUID_FIXUP = 28, 4
_UNCHANGED = -1


def needed_for(pid: int) -> tuple[int, int] | None:
    """Return the real user and group that CRIU needs to dump `pid`, or None if ours will do."""
    effective = processes.read("/proc/self/status").partition(b"\nCapEff:")[2].split()[0]
    if int(effective, 16) >> _CAP_SYS_RESOURCE & 1 or not ptrace.CAN_BORROW:
        return None
    status = memory.counters(f"/proc/{pid}/status")
    ids = status.get("Uid", os.getuid()), status.get("Gid", os.getgid())
    return None if ids == (os.getuid(), os.getgid()) else ids


def give(criu: int, ids: tuple[int, int]) -> None:
    """Set the real ids of a CRIU that is waiting for its action script."""
    # A tracer waits for any child, so it must be a process of its own.
    done = deadlines.run([sys.executable, "-P", "-m", __name__, *map(str, (criu, *ids))])
    if done.returncode:
        cause = done.stderr.strip().rpartition("\n")[2]
        raise RestoreError(
            f"can't let CRIU read the limits of user {ids[0]}'s processes: {cause}. "
            "Give snapfs CAP_SYS_RESOURCE, or run the workload as root."
        )


def _set(pid: int, uid: int, gid: int) -> None:
    while ptrace.state(pid, pid) == b"R":  # It has started the script, and is about to wait.
        time.sleep(0.001)
    with ptrace.borrowed(pid, ptrace.stop(pid)) as call:
        for arguments in (
            # Without this bit, access(2) would answer for the real user.
            (_SYS_PRCTL, _PR_SET_SECUREBITS, _SECBIT_NO_SETUID_FIXUP, 0),
            (_SYS_SETRESGID, gid, _UNCHANGED, _UNCHANGED),
            (_SYS_SETRESUID, uid, _UNCHANGED, _UNCHANGED),
        ):
            if result := call(*arguments):
                raise OSError(-result, os.strerror(-result))


if __name__ == "__main__":
    _set(*map(int, sys.argv[1:]))
