"""The numbers in CRIU's image files: protobuf field numbers, flags and magic numbers.

Each class lists the fields that snapfs uses of one message in CRIU's `images/*.proto`. Messages,
fields and flags have CRIU's own names, so a search of its source finds them. They are plain
integers and not enums, because every restore waits for its pagemaps to be parsed.
"""

# An image starts with the common magic number, followed by the one for its kind.
IMG_COMMON_MAGIC = 0x54564319
MAGIC = {
    "core": 0x55053847,
    "fdinfo": 0x56213732,
    "filelocks": 0x54323616,
    "files": 0x56303138,
    "ids": 0x54432030,
    "inventory": 0x58313116,
    "ipcns-msg": 0x55453737,
    "ipcns-sem": 0x59573019,
    "ipcns-shm": 0x46283044,
    "irmap-cache": 0x57004059,
    "mm": 0x57492820,
    "pagemap": 0x56084025,
    "pstree": 0x50273030,
    "remap-fpath": 0x59133954,
    "seccomp": 0x64413049,
    "sk-queues": 0x56264026,
    "utsns": 0x54473203,
}
# The irmap cache has this in place of the common magic number, and the inventory has neither.
IMG_SERVICE_MAGIC = 0x55105940

# The bits of `PagemapEntry.FLAGS`.
PE_PARENT = 1 << 0  # The pages are stored in an earlier dump.
PE_LAZY = 1 << 1  # The pages may be placed after the process has started to run.
PE_PRESENT = 1 << 2  # The pages are stored in this dump's pages file.

# The bits of `VmaEntry.FLAGS`, which are those of mmap(2).
MAP_PRIVATE = 0x2
MAP_ANONYMOUS = 0x20
MAP_GROWSDOWN = 0x100
MAP_LOCKED = 0x2000
MAP_NORESERVE = 0x4000
MAP_HUGETLB = 0x40000

# The bits of `VmaEntry.STATUS`.
VMA_AREA_VSYSCALL = 1 << 2
VMA_AREA_VDSO = 1 << 3
VMA_AREA_VVAR = 1 << 12
VMA_AREA_GUARD = 1 << 16

# The values of a socket's `STATE`, Unix and UDP sockets included.
TCP_ESTABLISHED = 1
TCP_CLOSE = 7
TCP_LISTEN = 10
# The `SHUTDOWN` of a socket that can neither send nor receive.
SK_SHUTDOWN_BOTH = 3
# A bit of `UnixSkEntry.UFLAGS`: the socket is outside the dump, and only its peer is inside.
USK_EXTERN = 1 << 0
# The terminal index that CRIU gives to /dev/tty.
CTTY_INDEX = 1006

# The bits of `FileLockEntry.FLAG`.
FL_POSIX = 1
FL_FLOCK = 2
FL_OFD = 4
FL_LEASE = 8

# The values of `InventoryEntry.LSMTYPE`, which is 0 if the worker had no security module.
SELINUX = 1
APPARMOR = 2


class InventoryEntry:
    """The only entry of inventory.img."""

    LSMTYPE = 6


class CoreEntry:
    """One thread, in core-TID.img."""

    THREAD_CORE = 5


class ThreadCoreEntry:
    CREDS = 10


class CredsEntry:
    LSM_PROFILE = 15
    LSM_SOCKCREATE = 16  # The SELinux label for new sockets.


class PstreeEntry:
    """One process, in pstree.img."""

    PID = 1
    PPID = 2
    PGID = 3
    SID = 4
    THREADS = 5


class PagemapHead:
    """The first entry of pagemap-PID.img."""

    PAGES_ID = 1  # The N of the pages file, pages-N.img.


class PagemapEntry:
    """Every later entry of pagemap-PID.img: one run of consecutive pages."""

    VADDR = 1
    COMPAT_NR_PAGES = 2  # A 32-bit count, which applies only where `NR_PAGES` is absent.
    IN_PARENT = 3  # The older form of `PE_PARENT`.
    FLAGS = 4
    NR_PAGES = 5


class MmEntry:
    """A process's address space, in mm-PID.img."""

    EXE_FILE_ID = 12
    VMAS = 14


class VmaEntry:
    """One mapping, in `MmEntry.VMAS`."""

    START = 1
    END = 2
    FLAGS = 6
    STATUS = 7


class TaskKobjIdsEntry:
    """The ids of the kernel objects that a process uses, in ids-PID.img."""

    FILES_ID = 2  # The N of its descriptor table, fdinfo-N.img.


class FdinfoEntry:
    """One descriptor, in fdinfo-N.img."""

    ID = 1  # The `FileEntry.ID` of the open file that it refers to.
    TYPE = 3
    FD = 4
    XATTR_SECURITY_SELINUX = 5  # A socket's SELinux label.


class FdTypes:
    """The values of `FdinfoEntry.TYPE` and `FileEntry.TYPE`."""

    REG = 1
    PIPE = 2
    FIFO = 3
    INETSK = 4
    UNIXSK = 5
    INOTIFY = 8
    TTY = 11


class FileEntry:
    """One open file, in files.img. Its type selects the field that holds its details."""

    TYPE = 1
    ID = 2
    REG = 3
    ISK = 4
    IFY = 13
    USK = 16
    FIFO = 17
    PIPE = 18
    TTY = 19


class RegFileEntry:
    """The details of a file that is opened by its path, which includes /dev/null."""

    ID = 1
    FLAGS = 2
    POS = 3
    FOWN = 5
    NAME = 6
    SIZE = 8
    MODE = 10


class FownEntry:
    """The receiver of an open file's SIGIO, as set by F_SETOWN."""

    UID = 1
    EUID = 2
    SIGNUM = 3
    PID_TYPE = 4
    PID = 5


class PipeEntry:
    PIPE_ID = 2  # The same for both ends of a pipe.
    FLAGS = 3


class FifoEntry:
    PIPE_ID = 2


class InotifyFileEntry:
    WD = 5  # Repeated: one `InotifyWdEntry` for each watch.


class InotifyWdEntry:
    F_HANDLE = 7


class FhEntry:
    """A file handle, in `InotifyWdEntry.F_HANDLE`."""

    PATH = 4


class InetSkEntry:
    FAMILY = 3
    TYPE = 4
    PROTO = 5
    STATE = 6
    SRC_PORT = 7
    DST_PORT = 8
    SRC_ADDR = 11  # Repeated: one 32-bit word for IPv4, and four for IPv6.
    DST_ADDR = 12
    OPTS = 14
    V6ONLY = 15
    IFNAME = 17  # The interface of a link-local `SRC_ADDR`.


class UnixSkEntry:
    INO = 2
    TYPE = 3
    STATE = 4
    UFLAGS = 6
    PEER = 8  # The `INO` of the socket that it is connected to.
    NAME = 11
    SHUTDOWN = 12
    FILE_PERMS = 13
    NAME_DIR = 14  # The folder in which a relative name was bound.
    DELETED = 15


class SkOptsEntry:
    """A socket's options, in `InetSkEntry.OPTS`."""

    SO_FILTER = 16  # Repeated: one 64-bit word for each BPF instruction, with its opcode on top.


class TtyFileEntry:
    TTY_INFO_ID = 2  # Twice the terminal's index, plus one for the master side.
    FLAGS = 3


class SkPacketEntry:
    """Data that a Unix socket has not read yet, in sk-queues.img. The data follows the entry."""

    ID_FOR = 1  # The socket's `FileEntry.ID`.
    LENGTH = 2
    SCM = 4  # The descriptors that were sent with the data.


class FileLockEntry:
    """One lock, in filelocks.img."""

    FLAG = 1
    TYPE = 2  # As in fcntl(2), such as F_WRLCK.
    PID = 3
    FD = 4
    START = 5
    LEN = 6


class RemapFilePathEntry:
    """An open file that is restored from the dump and not by its name, in remap-fpath.img."""

    ORIG_ID = 1


class IrmapCacheEntry:
    """The path of an inode, in the file irmap-cache."""

    DEV = 1
    INODE = 2
    PATH = 3


class IpcEntry:
    """A System V object, in ipcns-shm-N.img, ipcns-sem-N.img or ipcns-msg-N.img."""

    DESC = 1
    NSEMS = 2  # In a semaphore set. Their values follow the entry, in two bytes each.
    QNUM = 3  # In a message queue. This many `IpcMsg` follow the entry.


class IpcDescEntry:
    ID = 7


class IpcMsg:
    MSIZE = 2  # The size of the message, which follows the entry.


class UtsnsEntry:
    NODENAME = 1
