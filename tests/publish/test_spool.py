import os
import shutil

import pytest

import snapfs
from snapfs import settings
from snapfs.format.ref import Ref
from snapfs.publish import spool, tree
from snapfs.publish.writer import Writer
from tests.snapshots import MIB, noise


@pytest.fixture
def source(tmp_path):
    (folder := tmp_path / "source").mkdir()
    (folder / "empty").touch()
    (folder / "sparse").write_bytes(noise(MIB))
    os.truncate(folder / "sparse", 1 << 30)
    os.link(folder / "sparse", folder / "link")
    (folder / "symlink").symlink_to("empty")
    return folder


def publish(files):
    with Writer(settings.load()) as writer:
        return tree.publish_tree(writer, Ref("spooled"), files)["id"]


def test_a_spooled_tree_is_the_same_snapshot_without_its_originals(source, home):
    expected = snapfs.Client().publish("direct", source)["id"]
    (scratch := home / "scratch").mkdir()
    files, is_copied = spool.spool(tree.Scan(source), str(scratch))
    shutil.rmtree(source)
    assert (publish(files), is_copied) == (expected, True)
    assert sum(path.stat().st_blocks * 512 for path in scratch.rglob("*")) < 1.5 * MIB


def test_without_room_nothing_is_copied_and_the_tree_is_whole(source, home, monkeypatch):
    monkeypatch.setattr(spool, "MAX_SHARE", 0)
    (scratch := home / "scratch").mkdir()
    files, is_copied = spool.spool(tree.Scan(source), str(scratch))
    assert (is_copied, os.listdir(scratch)) == (False, [])
    assert publish(files) == snapfs.Client().publish("direct", source)["id"]
