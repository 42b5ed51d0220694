"""A pod can change its folders while root reads them, and must not lead root out of them."""

import os

import pytest

from snapfs.errors import SnapfsError
from snapfs.node.wrapper import folders
from snapfs.publish.scan import Scan
from snapfs.restore.linux import syscalls


@pytest.fixture
def swap(tmp_path):
    for name in ("pod/folder", "node", "copy"):
        (tmp_path / name).mkdir(parents=True)
    (tmp_path / "pod/folder/own").touch()
    (tmp_path / "node/secret").touch()

    def swap():
        (tmp_path / "pod/folder").rename(tmp_path / "moved")
        (tmp_path / "pod/folder").symlink_to(tmp_path / "node")

    return swap


def test_a_scan_of_the_upper_folder_follows_no_link(tmp_path, swap):
    upper = syscalls.open_confined(str(tmp_path / "pod"))
    entries = iter(Scan(f"/proc/self/fd/{upper}/.", resolve=False))
    assert [next(entries)[0].path for _ in range(2)] == [b"", b"folder"]
    swap()
    with pytest.raises(SnapfsError):
        next(entries)
    os.close(upper)


def test_a_walk_of_a_volume_follows_no_link(tmp_path, swap):
    entries = folders.walk(str(tmp_path / "pod"))
    assert next(entries).path == "folder"
    swap()
    with pytest.raises(OSError):
        next(entries)
