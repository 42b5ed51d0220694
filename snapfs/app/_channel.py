"""The workload's end of the hook protocol: two pipes, and a memfd that announces them.

The memfd is called the notice. It holds JSON with the pipes' descriptor numbers and some flags.

A socket would not work: CRIU can't dump a connection to the outside, two replicas can't listen on
one name, and a container shares no path with its host. These descriptors have no name, and no end
in another process. CRIU creates new ones for each replica, and snapfs opens them through
/proc/PID/fd.
"""

import fcntl
import json
import os
import select
import stat
from contextlib import ExitStack
from typing import Any

from snapfs.app import _linux

VERSION = 1
# A process with GPU blocks announces this version, so that a worker that can't handle them says so.
GPU_VERSION = 2
# The notice is rewritten in place, padded to one size, so that a reader never finds it empty.
NOTICE_SIZE = 256


class Channel:
    def __init__(self, **flags: int) -> None:
        with ExitStack() as undo:
            self._notice = _linux.memfd_create("snapfs-app")
            undo.callback(os.close, self._notice)
            self._pipes: list[int] = []
            for _ in range(2):
                for end in os.pipe():
                    undo.callback(os.close, end)
                    self._pipes.append(end)
            self._requests, _, _, self._replies = self._pipes
            self._pending = b""
            self._fields = {
                "pid": os.getpid(),
                "requests": self._requests,
                "replies": self._replies,
            }
            # Every later notice starts with these bytes too.
            self._start = json.dumps(self._fields).encode().removesuffix(b"}")
            self.announce(**flags)
            undo.pop_all()

    def announce(self, **flags: int) -> None:
        notice = self._fields | flags | {"version": GPU_VERSION if "gpu" in flags else VERSION}
        os.pwrite(self._notice, json.dumps(notice).encode().ljust(NOTICE_SIZE), 0)

    def receive(self, timeout: float) -> dict[str, Any] | None:
        """Return the next request, or None after `timeout` seconds.

        Raise EOFError if the program has closed the channel.
        """
        while b"\n" not in self._pending:
            poller = select.poll()
            poller.register(self._requests, select.POLLIN)
            is_readable = poller.poll(timeout * 1000)
            if not self.is_intact():
                raise EOFError
            if not is_readable:
                return None
            if not (data := os.read(self._requests, 1 << 16)):
                raise EOFError
            self._pending += data
        line, _, self._pending = self._pending.partition(b"\n")
        try:
            request = json.loads(line)
        except ValueError:  # The line is incomplete, because its writer was killed.
            return None
        return request if isinstance(request, dict) else None

    def send(self, reply: dict[str, object]) -> None:
        with open(self._replies, "w", encoding="ascii", closefd=False) as pipe:
            pipe.write(json.dumps(reply) + "\n")

    def identity(self) -> tuple[int, int]:
        """Return a value that is different in every restored copy of this process."""
        status = os.fstat(self._requests)
        with open("/proc/sys/kernel/random/boot_id", "rb") as boot:
            return status.st_ino, hash(boot.read())

    def attended(self) -> bool:
        """Return whether snapfs is attached. While it is, it holds a lock on the notice."""
        try:
            fcntl.flock(self._notice, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        fcntl.flock(self._notice, fcntl.LOCK_UN)
        return False

    def close(self) -> None:
        """Close the descriptors, except those whose numbers the program may have reused."""
        pipes = self._pipes if self.is_intact() else []
        if self._has_notice():
            for descriptor in (self._notice, *pipes):
                os.close(descriptor)

    def is_intact(self) -> bool:
        """Return whether the descriptors still refer to the channel.

        A program that turns into a daemon closes all descriptors, and then reuses their numbers.
        """
        try:
            has_pipes = all(stat.S_ISFIFO(os.fstat(end).st_mode) for end in self._pipes)
        except OSError:
            return False
        return has_pipes and self._has_notice()

    def _has_notice(self) -> bool:
        # The notice is recognised by its content, since a restore changes its inode and a chroot
        # may have no /proc.
        try:
            has_size = os.fstat(self._notice).st_size == NOTICE_SIZE
            return has_size and os.pread(self._notice, len(self._start), 0) == self._start
        except OSError:
            return False
