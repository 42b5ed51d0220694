"""The socket on which the driver listens in every CUDA process.

Its abstract name holds the process's PID namespace and pid. Restored as it is, it would collide
with the original's and with every other replica's, so each gets its own namespace's number.
"""

import os
import re

_NAMESPACE = re.compile(rb"(?<=\0cuda-uvmfd-)\d+(?=-\d+)")


def rename(images: str, guard: int) -> None:
    """Change the staged images. Each name keeps its length, so nothing around it changes."""
    own = b"%d" % os.stat(f"/proc/{guard}/ns/pid").st_ino
    with open(os.path.join(images, "files.img"), "r+b") as file:
        renamed = _NAMESPACE.sub(lambda old: own.zfill(len(old[0]))[-len(old[0]) :], file.read())
        file.seek(0)
        file.write(renamed)
