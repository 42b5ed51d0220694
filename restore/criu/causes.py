"""The table of what stops a checkpoint or a restore, each with its way out.

A cause is recognized in two ways. Its `pattern` finds it in the first error line of CRIU's log. And
`runtimes.obstacles` finds those that have a name here in /proc, for `doctor --pid` and for the
message of a failed checkpoint.
"""

import re
from typing import NamedTuple


class Cause(NamedTuple):
    pattern: str
    fix: str


_REFUSED_BY_RUN = (
    "Start the program with `snapfs run`, without `--seccomp unconfined`. That refuses it {}, and "
    "most programs then do without."
)
_IN_A_HOOK = "in a `before_snapshot` hook, and {} again in an `after_restore` hook."
_CLOSE = "Turn that off in the workload. Or close it " + _IN_A_HOOK.format("open it")

SAME_FILES = (
    "The snapshot doesn't hold that file. Put the same file on this worker, or take the snapshot "
    "again."
)

# The kernel refuses to pass an io_uring to CRIU, with EINVAL.
IO_URING = Cause(r"io_uring|send_fds failed \(-22\)", _REFUSED_BY_RUN.format("io_uring"))
MPTCP = Cause(r"Unsupported proto 262 ", _REFUSED_BY_RUN.format("MPTCP"))
SOCKET = Cause(r"Unsupported proto|Unknown socket collected|Can't dump \d+ inet socket", _CLOSE)
NVIDIA = Cause(
    r"nvidia|\(chr 195:", "Close what holds the GPU's device files, such as NVML, first."
)
DESCRIPTOR = Cause(
    r"Can't dump file \d+ of that type|Unknown shit|non-regular mapping|Unsupported mapping|tun: "
    r"|secretmem",
    "Turn that off in the workload. Or close and unmap it " + _IN_A_HOOK.format("open it"),
)
MESSAGE_QUEUE = Cause(
    r"Can't lookup mount|mqueue",
    "Use a System V queue or a socket instead. Or close and unlink it "
    + _IN_A_HOOK.format("make it"),
)
TRACER = Cause(r"[Uu]nable to (interrupt|seize|attach)", "Detach that debugger or tracer first.")
NESTED = Cause(
    r"nested \w+ namespace|[Nn]ested namespaces|sub-task in NS|Unable to convert uid",
    "Turn off the workload's own sandbox, or end that process, and then take the snapshot.",
)
OTHER_NETWORK = Cause(
    r"Unix socket \d+ (not found|without peer)",
    "CRIU can't dump a Unix connection between network namespaces. Close it "
    + _IN_A_HOOK.format("make it"),
)
BUSY = Cause(
    r"half of stream|name-less external|in-flight|Dangling connection",
    "A Unix connection was being made at each try. Pause the workload's clients, or let the server "
    "accept its connections, and try again.",
)
WATCH = Cause(
    r"Can't dump that handle|Can't find suitable path for handle",
    "CRIU can't find the path of that inotify watch. Have the workload watch the file's folder "
    "instead, or keep the file in a volume. Or remove the watch " + _IN_A_HOOK.format("add it"),
)
# Of the lines above, only this one can be about a watch that was added just before the freeze.
NEW_WATCH = WATCH._replace(pattern=r"Can't dump that handle")
LOCK = Cause(
    r"Can not set \w* ?f?lock|Can't set lease",
    "Stop what holds the file, which may be another replica. `lslocks` and `fuser` show that.",
)
NETLINK = Cause(
    r"The socket has data to read",
    "Have the workload read those messages. Or close the socket " + _IN_A_HOOK.format("open it"),
)
PIDFD = Cause(
    r"pidfd pid \d+ is not a part",
    "A replica can't refer to a process outside its snapshot. Close that pidfd "
    + _IN_A_HOOK.format("open it"),
)
LOST_NAME = Cause(
    r"Can't link remap",
    "Have the workload open that file by the name that remains. Or close and unmap it "
    + _IN_A_HOOK.format("open it"),
)
TCP = Cause(r"Connected TCP socket", "Dump it with `snapfs checkpoint`, which closes connections.")

# The first cause that matches counts. Lines that end in a path come early, since that can hold any
# word.
TABLE = (
    Cause(r"No space left", "Free some space, or point SNAPFS_STATE at a larger disk."),
    Cause(r"killed by signal 9", "The kernel may have killed it for lack of memory. See `dmesg`."),
    Cause(r"Can't open file|has bad (size|mode|build-ID)|Can't open (cwd|root|dir)", SAME_FILES),
    Cause(
        r"fsnotify: Unable to open",
        "The workload watches that path with inotify. Create it on this worker, or take the "
        "snapshot again.",
    ),
    LOST_NAME,
    PIDFD,
    IO_URING,
    MPTCP,
    NVIDIA,
    DESCRIPTOR,
    TCP,
    SOCKET,
    TRACER,
    NESTED,
    OTHER_NETWORK,
    BUSY,
    WATCH,
    LOCK,
    Cause(
        r"Unable too cut",
        "The workload bound a Unix socket to a relative path, and then renamed it. Have it bind to "
        "an absolute path.",
    ),
    Cause(
        r"unix: Can't (bind|change working dir)",
        "Create the folder of that Unix socket on this worker, and remove any file in its place.",
    ),
    Cause(r"userfaultfd|[Ll]azy pages", "This kernel may lack userfaultfd. Try --eager."),
    Cause(r"already in use", "Stop what holds the address, or give the replica its own --netns."),
    Cause(
        r"Cannot assign requested address|couldn't find ifindex",
        "A socket is bound to an address or an interface that this worker lacks. Take the snapshot "
        "with it bound to 0.0.0.0 or 127.0.0.1.",
    ),
    Cause(
        r"corked dgram socket",
        "Turn UDP_CORK off, or close that socket " + _IN_A_HOOK.format("open it"),
    ),
    NETLINK,
    Cause(
        r"SysVIPC|[Ss]ysv shmem",
        "Detach that System V segment " + _IN_A_HOOK.format("attach it"),
    ),
    Cause(
        r"\b(lsm|LSM|apparmor)\b",
        "CRIU can't apply the workload's security profile here. Use a CRIU that was built with "
        "support for it, or take the snapshot on this worker.",
    ),
    Cause(
        r"Can't get rlimit|Can't (set|restore) rlimit",
        "snapfs needs CAP_SYS_RESOURCE for a workload with several users, or limits above its own.",
    ),
    Cause(r"Ghost file is too big|Can't dump ghost file", "Close that deleted file first."),
    Cause(r"mqueue", MESSAGE_QUEUE.fix),
    Cause(
        r"pid namespace|Can't lookup mount|mnt: ",
        "For a container, use --container. Otherwise close the files on mounts that are gone, or "
        "start the workload with `snapfs run`.",
    ),
)

UNKNOWN_IN_DUMP = (
    "`snapfs doctor --pid PID` may name the cause. If that is something that the workload holds, "
    "let go of it " + _IN_A_HOOK.format("take it")
)
UNKNOWN_IN_RESTORE = (
    "Check this worker with `snapfs doctor`, and the snapshot with `snapfs verify`. If both are "
    "fine, take the snapshot again on this worker."
)


def matches(cause: Cause, line: str) -> bool:
    return re.search(cause.pattern, line) is not None


def fix_for(line: str, *, is_dump: bool) -> str:
    """Return the way out of an error line of CRIU's. Every line has one."""
    unknown = UNKNOWN_IN_DUMP if is_dump else UNKNOWN_IN_RESTORE
    return next((cause.fix for cause in TABLE if matches(cause, line)), unknown)
