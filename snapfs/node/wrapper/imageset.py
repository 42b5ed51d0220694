"""The working set of a pod's image: the parts of its files that a restored container touches.

The node's mount serves those files, and can't record them, since it sees no read of a page that
another pod has brought into the page cache. But a restored process starts with empty page tables,
so its page tables show what it has touched since.
"""

import os
import stat
from collections.abc import Iterator
from contextlib import suppress

import numpy

from snapfs.errors import NotFoundError
from snapfs.node import images
from snapfs.node.wrapper.messages import Assignment
from snapfs.publish import workset
from snapfs.reader import BaseReader, Snapshot
from snapfs.replicas.recording import MAX_MAPPED_BYTES
from snapfs.replicas.rootfs import ROOTFS
from snapfs.restore.addresses import PAGE, joined
from snapfs.restore.linux import processes
from snapfs.restore.replica import Replica

# At a fault in a mapped file, the kernel reads this much on either side of the page.
AROUND = 64 << 10
# Metadata is small, so the working set has all of it, unless the image has more entries than this.
MAX_ENTRIES = 200_000

_Range = tuple[bytes, int, int]


def store(reader: BaseReader, replica: Replica, job: Assignment, is_new: bool) -> None:
    """Add what the container has touched to its image's working set.

    Unless the container's snapshot `is_new`, an earlier container has done so if it has one.
    """
    try:
        target = reader.repository.refs.resolve(images.ref_of(job.fit.overlay.image))
    except NotFoundError:  # No node has published the image, so all of them pull it whole.
        return
    earlier = reader.workset(target.id)
    if earlier and not is_new:
        return
    ranges = [one for process in replica.processes() for one in _touched(process.host)]
    image = Snapshot(reader, reader.head(target), recording=True)
    if image.head.entries <= MAX_ENTRIES:
        for _ in image.walk():
            pass
    # Small ranges go first. CRIU needs the start of each file before the container can run, and
    # a long run is read ahead anyway if it doesn't fit.
    ranges = sorted(set(ranges), key=lambda one: (bool(one[1]), one[2] > 32 * AROUND, one))
    found, room = [], MAX_MAPPED_BYTES
    for path, offset, size in (*ranges, *(earlier.ranges if earlier else ())):
        if room > 0 and (node := image.find(path)) and stat.S_ISREG(node.entry.mode):
            size = max(min(size, room, node.entry.size - offset), 0)
            found.append((file := image.file(node), offset, size))
            file.prefetch(offset, size, "ahead")
            room -= size
    for file, offset, size in found:
        file.read_parts(offset, size, "ahead")
    workset.save(job.settings, image)


def _touched(pid: int) -> Iterator[_Range]:
    """Yield ranges by their paths in the image's snapshot. Some of those may not exist there."""
    for link in processes.descriptors(pid).values():
        if link.startswith("/"):
            yield ROOTFS + os.fsencode(link), 0, 1
    with suppress(OSError), open(f"/proc/{pid}/pagemap", "rb", 0) as pagemap:
        for line in processes.read(f"/proc/{pid}/maps").splitlines():
            span, _, offset, _, _, *name = line.split(None, 5)
            if not (name and name[0].startswith(b"/")) or name[0].startswith(b"/dev/"):
                continue
            path = ROOTFS + name[0]
            yield path, 0, AROUND  # CRIU reads each mapped file's build id.
            start, end = (int(address, 16) // PAGE for address in span.split(b"-"))
            entries = numpy.frombuffer(
                os.pread(pagemap.fileno(), (end - start) * 8, start * 8), "i8"
            )
            # The top bit says that a page is present.
            places = numpy.flatnonzero(entries < 0) * PAGE + int(offset, 16)
            blocks = map(int, numpy.unique(places // AROUND))
            runs = joined((max(block - 1, 0) * AROUND, 3 * AROUND) for block in blocks)
            yield from ((path, *run) for run in runs)
