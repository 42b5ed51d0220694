"""A mount's status file, which shows which processes run the mount and what state it is in.

The keeper and the server each lock one byte of it while they live. The kernel reports the pid of a
lock's holder and drops the lock when that process dies, so nobody ever signals a stale pid. The
state is appended as lines of JSON. A process that has the file open can still read them after the
mount has ended and the file has been removed.
"""

import fcntl
import hashlib
import json
import os
import re
import signal
import struct
from contextlib import suppress

from snapfs import protocol
from snapfs.protocol import Outcome

KEEPER, SERVER = 0, 1

_FLOCK = struct.Struct("hhqqi4x")  # Type, whence, start, length, pid.


class Facts(Outcome, kw_only=True):
    ready: bool = False  # Whether a server has begun to answer.
    ref: str | None = None  # This and `id` are None if the whole store is mounted.
    id: str | None = None
    recording: bool = False
    ended: bool = False  # Whether the filesystem has been unmounted.
    recorded: bool = False  # Whether a working set has been stored.
    node: str = ""  # The value of `MountPlan.node`.


def location(state: str, mountpoint: str) -> str:
    """Return the path of a mount's status file. Its log has ".log" added."""
    name = re.sub(r"[^A-Za-z0-9_-]", "_", os.path.basename(mountpoint))[:40]
    digest = hashlib.sha256(os.fsencode(mountpoint)).hexdigest()[:12]
    return os.path.join(state, "mounts", f"{name}-{digest}")


class Status:
    def __init__(self, fd: int, path: str) -> None:
        self.fd = fd
        self.path = path

    @classmethod
    def create(cls, path: str) -> "Status":
        os.makedirs(os.path.dirname(path), 0o700, exist_ok=True)
        with suppress(FileNotFoundError):
            # The old file is unlinked rather than reused, because a mount that was lazily unmounted
            # may still be writing to it.
            os.unlink(path)
        return cls(os.open(path, os.O_RDWR | os.O_APPEND | os.O_CREAT | os.O_EXCL, 0o600), path)

    @classmethod
    def find(cls, path: str) -> "Status | None":
        try:
            return cls(os.open(path, os.O_RDWR | os.O_APPEND), path)
        except OSError:
            return None

    def close(self) -> None:
        os.close(self.fd)

    def remove(self) -> None:
        with suppress(FileNotFoundError):
            if os.path.samestat(os.stat(self.path), os.fstat(self.fd)):
                os.unlink(self.path)
                if not os.path.getsize(f"{self.path}.log"):
                    os.unlink(f"{self.path}.log")

    def hold(self, role: int) -> None:
        fcntl.lockf(self.fd, fcntl.LOCK_EX, 1, role)

    def holder(self, role: int) -> int | None:
        question = _FLOCK.pack(fcntl.F_RDLCK, os.SEEK_SET, role, 1, 0)
        kind, *_, pid = _FLOCK.unpack(fcntl.fcntl(self.fd, fcntl.F_GETLK, question))
        return None if kind == fcntl.F_UNLCK or pid <= 0 else int(pid)

    def holders(self) -> list[int]:
        return list(filter(None, map(self.holder, (KEEPER, SERVER))))

    def stop(self) -> None:
        """Ask the mount's processes to finish."""
        for pid in self.holders():
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGTERM)

    def wait(self) -> None:
        """Wait, with no timeout, until the keeper and the server have ended."""
        fcntl.lockf(self.fd, fcntl.LOCK_SH, 2, KEEPER)

    def has_ended(self) -> bool:
        try:
            fcntl.lockf(self.fd, fcntl.LOCK_SH | fcntl.LOCK_NB, 2, KEEPER)
        except BlockingIOError:
            return False
        return True

    def note(self, facts: Facts) -> None:
        os.write(self.fd, protocol.encode(facts))

    def facts(self) -> Facts:
        # The lines are merged, because the first release writes only the changed fields in each.
        lines = os.pread(self.fd, os.fstat(self.fd).st_size, 0).split(b"\n")[:-1]
        merged = {key: value for line in lines for key, value in json.loads(line).items()}
        facts: Facts = protocol.convert(merged, Facts)
        return facts

    def outcome(self) -> Facts:
        """Return the facts, or raise the error if they record one."""
        facts = self.facts()
        facts.check()
        return facts
