"""Letting CRIU restore mappings that are larger than the worker's memory.

CUDA reserves host addresses for video memory, and GPU state may be mostly zeros. Neither takes
memory. But CRIU first maps each private mapping writable, and under the kernel's default overcommit
policy that fails if it is larger than RAM and swap together. MAP_NORESERVE lifts that limit.
"""

from snapfs.restore.criu import fields, images
from snapfs.restore.criu.fields import MmEntry, VmaEntry
from snapfs.restore.criu.protobuf import encode

# Any worker that can run CUDA has more memory than this.
LARGE = 1 << 30


def exempt(folder: str, pid: int) -> None:
    """Add the flag to the large anonymous mappings in a dumped process's image."""
    with images.reading(folder, name := f"mm-{pid}.img") as data:
        entry = next(images.entries("mm", data))
        raw = entry.raw
        for mapping in entry.messages(MmEntry.VMAS):
            flags = mapping.number(VmaEntry.FLAGS)
            size = mapping.number(VmaEntry.END) - mapping.number(VmaEntry.START)
            if size >= LARGE and flags & fields.MAP_ANONYMOUS:
                # Of a field that occurs twice, the last value counts.
                new = mapping.raw + encode({VmaEntry.FLAGS: flags | fields.MAP_NORESERVE})
                raw = raw.replace(encode({MmEntry.VMAS: mapping.raw}), encode({MmEntry.VMAS: new}))
    images.write(folder, name, "mm", [raw])
