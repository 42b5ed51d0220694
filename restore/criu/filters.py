"""Giving snapfs's seccomp filter its flag back in the staged images.

The kernel doesn't tell CRIU that a filter was installed with SECCOMP_FILTER_FLAG_SPEC_ALLOW. So on
Linux before 5.16, a replica would run with Spectre mitigations that its original didn't have.
The workload's other filters are left as they are.
"""

from snapfs.restore.criu import images
from snapfs.restore.criu.protobuf import Message, encode
from snapfs.restore.linux import seccomp

_FILTERS = 1  # The field of `seccomp_entry`.
_PROGRAM, _FLAGS = 1, 3  # The fields of `seccomp_filter`.


def allow_speculation(folder: str) -> None:
    """Edit the images in `folder`."""
    old = images.optional(folder, "seccomp")
    new = [
        b"".join(encode({_FILTERS: _flagged(one)}) for one in entry.messages(_FILTERS))
        for entry in old
    ]
    if new != [entry.raw for entry in old]:
        images.write(folder, "seccomp.img", "seccomp", new)


def _flagged(stored: Message) -> bytes:
    if stored.text(_PROGRAM) != seccomp.program():
        return stored.raw
    return stored.edited({_FLAGS: stored.number(_FLAGS) | seccomp.FLAG_SPEC_ALLOW})
