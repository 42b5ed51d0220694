"""Renaming the socket on which the driver listens in every CUDA process.

Its abstract name contains the inode number of the process's PID namespace, and its pid. If it were
restored unchanged, the name would collide with the original's and with every other replica's. So
each replica gets the number of its own namespace in that name.
"""

import os
import re

from snapfs.restore.linux import processes

_NAMESPACE = re.compile(rb"(?<=\0cuda-uvmfd-)\d+(?=-\d+)")


def rename(images: str, guard: int) -> None:
    """Rename the sockets in the staged images.

    Each name keeps its length, so the protobuf messages around it need not be encoded again.
    """
    # The guard of a container engine's container has no namespace of its own, so its pid serves.
    namespace = processes.namespace(guard, "pid")
    is_shared = namespace == processes.namespace("self", "pid")
    own = b"%d" % (guard if is_shared or namespace is None else namespace)
    with open(os.path.join(images, "files.img"), "r+b") as file:
        renamed = _NAMESPACE.sub(lambda old: own.zfill(len(old[0]))[-len(old[0]) :], file.read())
        file.seek(0)
        file.write(renamed)
