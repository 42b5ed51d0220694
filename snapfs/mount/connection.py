"""A mount, and the /dev/fuse descriptor that its requests arrive on.

The mount lives as long as any process holds that descriptor, whether or not one is answering. So
snapfs mounts and answers the kernel's first request by itself, and hands libfuse a connection that
is already running. A server that replaces a dead one then starts just as the first did, and we
can turn on kernel caches that pyfuse3 has no switch for. Layouts are those of <linux/fuse.h>.
"""

import ctypes
import errno
import os
import select
import socket
import struct
from contextlib import suppress

from snapfs.errors import SnapfsError
from snapfs.mount import mountinfo
from snapfs.restore.errors import RestoreError
from snapfs.restore.linux import deadlines

_IN_HEADER = struct.Struct("=IIQ24x")  # Length, opcode, request number.
_OUT_HEADER = struct.Struct("=IiQ")  # Length, error or kind of notice, request number.
_INIT_IN = struct.Struct("=5I")  # Major, minor, read-ahead, flags, more flags.
_INIT_OUT = struct.Struct("=4I2H2IH34x")
_INIT, _NOTIFY_RESEND = 26, 7
_VERSION = (7, 31)

_ASYNC_READ, _READDIRPLUS, _ASYNC_DIO, _PARALLEL_DIROPS = 1 << 0, 1 << 13, 1 << 15, 1 << 18
_POSIX_ACL, _MAX_PAGES, _CACHE_SYMLINKS, _HAS_RESEND = 1 << 20, 1 << 22, 1 << 23, 1 << 39
_WANTED = (
    _ASYNC_READ
    | _READDIRPLUS
    | _ASYNC_DIO
    | _PARALLEL_DIROPS
    | _POSIX_ACL
    | _MAX_PAGES
    | _CACHE_SYMLINKS
)

# The kernel's own read-ahead. It also reads this much around each page fault, so more would fetch
# unwanted data. Larger read-ahead is left to the reader, which can tell when reads are sequential.
READ_AHEAD = 128 << 10
# How many page-cache reads may be outstanding at once. The kernel's default of 12 would leave the
# link mostly idle when the store is 30 ms away.
MAX_BACKGROUND = 64
# This allows reads of 1 MiB, the kernel's own limit, so a large direct read takes few requests.
MAX_READ_PAGES = 256

_MS_RDONLY, _MS_NOSUID, _MS_NODEV = 1, 2, 4
_MNT_DETACH, _UMOUNT_NOFOLLOW = 2, 8

_libc = ctypes.CDLL(None, use_errno=True)


class Connection:
    def __init__(
        self, path: str, source: str, *, allow_other: bool, running: int | None = None
    ) -> None:
        """Mount at `path`, a resolved directory. Requests wait until a server answers them.

        `running` is the descriptor of a connection that is mounted already, and can resend. It is
        then mounted here too, and both mounts share the kernel's caches.
        """
        self.path = path
        options = "default_permissions" + (",allow_other" if allow_other else "")
        fd = None
        if os.geteuid() == 0:
            fd = _mount_directly(
                open_device() if running is None else running, path, source, options
            )
        self.fd = _mount_by_helper(path, source, options) if fd is None else fd
        self._mounted = mountinfo.at(path)
        try:
            self.can_resend = (fd is not None and fd == running) or bool(
                self._answer_init() & _HAS_RESEND
            )
        except BaseException:
            self.close()
            raise

    @property
    def alive(self) -> bool:
        """False once the filesystem is unmounted everywhere and its last file is closed."""
        poll = select.poll()
        poll.register(self.fd, select.POLLERR)
        return not poll.poll(0)

    def resend(self) -> None:
        """Have the kernel queue again the requests that a dead server took and never answered."""
        os.write(self.fd, _OUT_HEADER.pack(_OUT_HEADER.size, _NOTIFY_RESEND, 0))

    def set_read_ahead(self, size: int) -> None:
        """Raise this mount's read-ahead, which the first request can only lower. It needs /sys."""
        if self._mounted:
            path = f"/sys/class/bdi/{self._mounted.device}/read_ahead_kb"
            with suppress(OSError), open(path, "wb", buffering=0) as file:
                file.write(b"%d" % (size >> 10))

    def detach(self) -> None:
        """Take the mount off its path, unless it has gone already and another is there."""
        if self._mounted and mountinfo.at(self.path) == self._mounted and self.alive:
            with suppress(SnapfsError):  # Someone else has just unmounted it.
                unmount(self.path, lazy=True)

    def close(self) -> None:
        """Detach. When the last holder has closed, files that are still open get ENOTCONN."""
        try:
            self.detach()
        finally:
            os.close(self.fd)

    def _answer_init(self) -> int:
        """Answer the kernel's first request, and return the features that it offers."""
        request = os.read(self.fd, 1 << 16).ljust(_IN_HEADER.size + _INIT_IN.size, b"\0")
        _, _, number = _IN_HEADER.unpack_from(request)
        _, _, read_ahead, flags, more = _INIT_IN.unpack_from(request, _IN_HEADER.size)
        congested, max_write, time_unit_ns = MAX_BACKGROUND, 4096, 1
        reply = _INIT_OUT.pack(
            *_VERSION,
            min(read_ahead, READ_AHEAD),
            flags & _WANTED,
            MAX_BACKGROUND,
            congested,
            max_write,
            time_unit_ns,
            MAX_READ_PAGES,
        )
        os.write(self.fd, _OUT_HEADER.pack(_OUT_HEADER.size + len(reply), 0, number) + reply)
        # A request vanishes if its sender is killed, so a read can find nothing even after a poll.
        # pyfuse3 reads with the GIL held, so that read must not block.
        os.set_blocking(self.fd, False)
        return int(flags | more << 32)


def queued_init() -> int:
    """Return a descriptor with a first request queued on it, for libfuse to start from."""
    body = _INIT_IN.pack(*_VERSION, READ_AHEAD, _WANTED, 0)
    # libfuse's reply goes to the real connection. The kernel drops it, since it never sent a
    # request with this number.
    header = _IN_HEADER.pack(_IN_HEADER.size + len(body), _INIT, 1 << 62)
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with ours:
        ours.send(header + body)
    return theirs.detach()


def unmount(path: str, *, lazy: bool) -> None:
    """Unmount. `lazy` frees the path even while files are open."""
    if _libc.umount2(os.fsencode(path), _UMOUNT_NOFOLLOW | (_MNT_DETACH if lazy else 0)) == 0:
        return
    cause = os.strerror(ctypes.get_errno())
    if ctypes.get_errno() == errno.EPERM:
        cause = _fusermount("-uz" if lazy else "-u", "--", path)
    if "busy" in cause:
        raise SnapfsError(
            f"{path} is busy: a process has a file or its working directory there. "
            "End it (`fuser -vm` names it), or pass --lazy."
        )
    if cause:
        way_out = (
            "Have root run `ln -s /proc/self/mounts /etc/mtab`."
            if "failed to open /etc/mtab" in cause
            else "Unmount as the user who mounted it."
        )
        raise SnapfsError(f"can't unmount {path}: {cause}. {way_out}")


def load_libfuse() -> None:
    """Import pyfuse3, with a message for where its system library is missing."""
    try:
        import pyfuse3  # noqa: F401
    except ImportError as error:
        raise SnapfsError(
            f"mounts need libfuse 3, which did not load: {error}. Install the fuse3 package."
        ) from error


def open_device() -> int:
    try:
        return os.open("/dev/fuse", os.O_RDWR)
    except OSError as error:
        way_out = (
            "Let this user read and write it (its usual mode is 666)."
            if error.errno == errno.EACCES
            else "Run `modprobe fuse`, or start the container with `--device /dev/fuse`."
        )
        raise SnapfsError(f"can't open /dev/fuse: {error.strerror}. {way_out}") from None


def _mount_directly(fd: int, path: str, source: str, options: str) -> int | None:
    """Return `fd`. Where this process may not mount, close it and return None."""
    data = f"fd={fd},rootmode=40000,user_id={os.getuid()},group_id={os.getgid()},{options}"
    flags = ctypes.c_ulong(_MS_RDONLY | _MS_NOSUID | _MS_NODEV)
    names = map(os.fsencode, (source, path, mountinfo.TYPE))
    if _libc.mount(*names, flags, data.encode()) == 0:
        return fd
    code = ctypes.get_errno()
    os.close(fd)
    if code == errno.EPERM:
        return None
    raise SnapfsError(f"can't mount at {path}: {os.strerror(code)}. Give an existing directory.")


def _mount_by_helper(path: str, source: str, options: str) -> int:
    os.close(open_device())  # If this fails, its message is clearer than the helper's.
    name = source.replace("\\", "\\\\").replace(",", "\\,")
    options = f"ro,nosuid,nodev,subtype=snapfs,fsname={name},{options}"
    ours, theirs = socket.socketpair()
    with ours, theirs:
        if cause := _fusermount("-o", options, "--", path, channel=theirs.fileno()):
            raise SnapfsError(
                f"can't mount at {path}: {cause}. Without root, mount on a directory that you "
                "own. A container needs CAP_SYS_ADMIN."
            )
        (fd,) = socket.recv_fds(ours, 1, 1)[1]
    os.set_inheritable(fd, False)
    return fd


def _fusermount(*arguments: str, channel: int | None = None) -> str:
    """Run the helper that mounts for ordinary users. Return its complaint, or "" if it worked."""
    try:
        done = deadlines.run(
            ["fusermount3", *arguments],
            env=os.environ | {"_FUSE_COMMFD": str(channel), "LC_ALL": "C"},
            pass_fds=() if channel is None else (channel,),
        )
    except FileNotFoundError:
        raise SnapfsError(
            "without root, mounts need fusermount3. Install the fuse3 package."
        ) from None
    except RestoreError as error:
        raise SnapfsError(str(error)) from error
    complaint = done.stderr.strip().removeprefix("fusermount3: ")
    return (complaint or "fusermount3 failed") if done.returncode else ""
