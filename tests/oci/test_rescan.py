"""A folder's second checkpoint reads only what changed."""

import os

import snapfs
from snapfs import settings
from snapfs.format.ref import Ref
from snapfs.oci import rescan
from snapfs.publish import tree
from snapfs.publish.writer import Writer


def test_only_files_that_may_have_changed_are_read_again(tmp_path, monkeypatch):
    monkeypatch.setattr(rescan, "SETTLED_NS", 0)
    (root := tmp_path / "root").mkdir()
    for name in ("same", "edited", "mapped", "deleted"):
        (root / name).write_text(name)

    def checkpoint():
        read, ids, own = [], [], settings.load()
        changing = {(root / "mapped").stat().st_ino}
        with (
            rescan.rescanned(own, str(root), b"rootfs", changing, ids.pop) as files,
            Writer(own) as writer,
        ):
            write = writer.write

            def spy(blocks):
                read.append(b"".join(block for block in blocks if isinstance(block, bytes)))
                return write(read[-1:])

            writer.write = spy
            whole = tree.merge({b"rootfs": files})
            ids.append(tree.publish_tree(writer, Ref.parse("app"), whole)["id"])
        return sorted(read)

    assert checkpoint() == [b"deleted", b"edited", b"mapped", b"same"]
    before = (root / "edited").stat()
    (root / "edited").write_text("EDITED")
    os.utime(root / "edited", ns=(before.st_atime_ns, before.st_mtime_ns))
    (root / "deleted").unlink()
    assert checkpoint() == [b"EDITED", b"mapped"]
    snapfs.Client().extract("app", tmp_path / "out")
    found = {path.name: path.read_text() for path in (tmp_path / "out/rootfs").iterdir()}
    assert found == {"same": "same", "edited": "EDITED", "mapped": "mapped"}
