"""A process's mappings with their flags, as /proc/PID/smaps lists them."""

import re
from typing import NamedTuple

from snapfs.restore.linux import processes

# The codes in `VmFlags` for MADV_DONTFORK, MADV_WIPEONFORK and registration with a userfaultfd.
DONTFORK, WIPEONFORK, REGISTERED = b"dc", b"wf", b"um"

_MAPPING = re.compile(rb"^([0-9a-f]+)-([0-9a-f]+) .*\n(?:[A-Z].*\n)*?VmFlags:(.*)", re.MULTILINE)


class RegisteredMapping(NamedTuple):
    address: int
    size: int
    flags: list[bytes]


def registered(pid: int) -> list[RegisteredMapping]:
    """Return the mappings whose faults go to a userfaultfd. A process that is gone has none."""
    # If the main thread has exited, it shows no mappings. So use the first thread that shows any.
    text = next(filter(None, processes.of_threads(pid, "smaps")), b"")
    return [
        RegisteredMapping(int(start, 16), int(end, 16) - int(start, 16), flags.split())
        for start, end, flags in _MAPPING.findall(text)
        if REGISTERED in flags.split()
    ]
