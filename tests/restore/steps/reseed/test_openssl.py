"""The search for generators, on the structures of real releases of OpenSSL."""

import struct
from itertools import pairwise

import pytest

from snapfs.restore.addresses import PAGE
from snapfs.restore.criu import images
from snapfs.restore.criu.fields import MmEntry, PagemapHead, VmaEntry
from snapfs.restore.criu.protobuf import encode
from snapfs.restore.steps.reseed import openssl
from snapfs.restore.steps.reseed.source import MarkingSource

PID, HEAP, CODE, MOST = 4242, 0x5500_0000_1000, 0x7F00_0000_1000, 2**31 - 1
USUAL = 256, 65536, 32, MOST, 16, MOST, MOST, MOST
# For each release, these are the words before and after the fork id. Their pointers are replaced
# with HEAP and CODE.
RELEASES = {
    "1.1.1w primary": ((HEAP, 0, 906 << 32), (0, 0, *USUAL)),
    "1.1.1w": ((0, HEAP, 906 << 32), (0, HEAP, *USUAL)),
    "3.0": ((0, HEAP, *[CODE] * 4, HEAP, *[CODE] * 4, 0, CODE, CODE, 0), USUAL),
    "3.3": (
        (0, HEAP, *[CODE] * 4, HEAP, *[CODE] * 4, 0, CODE, CODE, 0),
        (256, 65536, 48, 48, 0, 0, 48, 48),
    ),
    "4.0": ((0, HEAP, *[CODE] * 4, HEAP, *[CODE] * 4, 0, CODE, CODE), USUAL),
}
EACH_RELEASE = pytest.mark.parametrize("release", RELEASES)


def pages(release, at, fork_id=PID, size=2 * PAGE, filler=0):
    """Return memory with one generator, whose fork id is at `at`."""
    before, after = RELEASES[release]
    data = bytearray(struct.pack("=Q", filler) * (size // 8))
    words = *before, fork_id, *after
    struct.pack_into(f"={len(words)}Q", data, at - 8 * len(before), *words)
    return bytes(data)


class Snapshot:
    """A minimal `Source` with one process. It records each read of the pages file."""

    def __init__(self, memory, mapped=(HEAP, CODE)):
        vmas = [encode({VmaEntry.START: at, VmaEntry.END: at + PAGE}) for at in mapped]
        mappings = b"".join(encode({MmEntry.VMAS: vma}) for vma in vmas)
        self.files = {
            b"pages-7.img": memory,
            b"pagemap-%d.img" % PID: images.build("pagemap", [encode({PagemapHead.PAGES_ID: 7})]),
            b"mm-%d.img" % PID: images.build("mm", [mappings]),
        }
        self.reads = []

    def names(self, path):
        return list(self.files)

    def open(self, path):
        return File(self, path.removeprefix(b"memory/"))

    def marked(self, *cuts):
        file = MarkingSource(self).open(b"memory/pages-7.img")
        ends = [0, *cuts, len(self.files[b"pages-7.img"])]
        return b"".join(file.read(a, b - a) for a, b in pairwise(ends))


class File:
    size = extents = prefetch = read_into = None

    def __init__(self, snapshot, name):
        self.snapshot, self.name = snapshot, name

    def read(self, offset, size, urgency="demand"):
        if self.name.startswith(b"pages"):
            self.snapshot.reads.append((offset, size))
        return self.snapshot.files[self.name][offset : offset + size]


@EACH_RELEASE
def test_only_the_fork_id_changes_wherever_a_read_ends(release):
    for cut in range(PAGE - 160, PAGE + 160):
        assert Snapshot(pages(release, PAGE)).marked(cut) == pages(release, PAGE, 2**32 - 1), cut


@EACH_RELEASE
def test_data_that_only_resembles_a_generator_is_left_alone(release):
    inherited = pages(release, PAGE, fork_id=PID + 1)
    assert Snapshot(inherited).marked() == inherited
    of_another_process = pages(release, PAGE)
    assert Snapshot(of_another_process, mapped=[PAGE]).marked() == of_another_process
    limits = PAGE + 8 * (len(RELEASES[release][1]) - 7)
    for at in range(limits, limits + 64):
        changed = bytearray(pages(release, PAGE))
        changed[at] ^= 1
        assert Snapshot(bytes(changed)).marked() == changed, at


def test_a_generator_is_found_among_copies_of_the_number_that_the_search_looks_for():
    for at in range(65536 - 96, 65536 + 96, 8):
        memory = pages("3.0", at, size=17 * PAGE, filler=65536)
        found = openssl.find(memory, 0, PID, None, {HEAP, CODE}.__contains__)
        assert [generator.offset for generator in found] == [at]


def test_a_read_fetches_no_neighbour_unless_a_generator_may_cross_its_end():
    snapshot = Snapshot(pages("3.0", PAGE // 2))
    assert snapshot.marked(PAGE) == pages("3.0", PAGE // 2, 2**32 - 1)
    assert snapshot.reads == [(0, PAGE), (PAGE, PAGE)]


def test_a_head_that_the_mount_renews_reaches_the_snapshot_itself():
    snapshot = Snapshot(b"")
    MarkingSource(snapshot).head = "renewed"
    assert snapshot.head == "renewed"
