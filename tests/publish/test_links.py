"""Links that lead out of a published tree: the warning, and `--dereference`."""

import json
import os
import shutil
import subprocess

import pytest

import snapfs
from tests import trees
from tests.snapshots import MIB, noise


@pytest.fixture
def tree(tmp_path):
    """A folder with `file` and `sub/inner`, beside the folder `outside`."""
    for name in ("tree/file", "tree/sub/inner", "outside/data", "outside/deep/leaf"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(name)
    return tmp_path / "tree"


@pytest.fixture
def model(tmp_path):
    """A revision of a model, as the Hugging Face cache lays it out."""
    blobs, revision = tmp_path / "model/blobs", tmp_path / "model/snapshots/abc"
    blobs.mkdir(parents=True)
    (revision / "pooling").mkdir(parents=True)
    (blobs / "weights").write_bytes(noise(2 * MIB))
    (blobs / "config").write_text("{}")
    for name in ("model.bin", "same.bin"):
        (revision / name).symlink_to("../../blobs/weights")
    (revision / "config.json").symlink_to("../../blobs/config")
    (revision / "pooling/config.json").symlink_to("../../../blobs/config")
    return revision


def link(tree, links):
    for name, target in links.items():
        (tree / name).symlink_to(target.replace("TOP", str(tree.parent)))


def publish(path, **options):
    return snapfs.Client().publish("it", path, **options)


def extracted(folder):
    shutil.rmtree(folder, ignore_errors=True)
    snapfs.Client().extract("it", folder)
    return folder


def test_a_model_folder_warns_and_dereference_publishes_its_files(cli, model, tmp_path):
    warning = cli("publish", "it", model).stderr
    assert f"4 links lead out of {model}: config.json -> ../../blobs/config, model.bin" in warning
    assert "and 1 more" in warning and "--dereference" in warning
    assert os.readlink(extracted(tmp_path / "copy") / "model.bin") == "../../blobs/weights"

    done = cli("--json", "publish", "it", model, "--dereference")
    published, copy = json.loads(done.stdout), extracted(tmp_path / "copy")
    assert done.stderr == ""
    assert (published["bytes"], published["new_bytes"]) == (4 * MIB + 4, 2 * MIB + 2)
    for name in ("model.bin", "same.bin", "config.json", "pooling/config.json"):
        assert (copy / name).read_bytes() == (model / name).read_bytes()
        assert not (copy / name).is_symlink() and (copy / name).stat().st_nlink == 1
    # Publishing the parent folder gives no warning, because the links' targets are inside it.
    assert cli("publish", "it", tmp_path / "model").stderr == ""


@pytest.mark.parametrize(
    ("links", "outward"),
    [
        ({"a": "file", "sub/b": "../file", "c": "sub", "d": "c/b", "e": "./sub//../file"}, []),
        ({"a": "missing", "b": "b", "c": "d", "d": "c", "e": "."}, []),
        ({"a": "../outside/data", "sub/b": "../../outside"}, ["a", "sub/b"]),
        ({"a": "TOP/outside/data", "b": "TOP/tree/file"}, ["a", "b"]),
        ({"a": "../tree/file"}, ["a"]),
        ({"a": "../missing"}, ["a"]),
        ({"a": "b", "b": "../outside", "c": "a/data"}, ["a", "b", "c"]),
        ({"sub/up": "..", "a": "sub/up/../outside"}, ["a"]),
        ({"a": "sub/deep/../..", "sub/deep": "../sub"}, ["a"]),
    ],
)
def test_the_warning_names_exactly_the_links_that_lead_out(tree, caplog, links, outward):
    link(tree, links)
    publish(tree)
    named = ", ".join(f"{name} -> {os.readlink(tree / name)}" for name in outward)
    assert [f": {named}. " in message for message in caplog.messages] == [True] * bool(outward)


def test_a_name_in_the_warning_stays_text(cli, tree):
    link(tree, {"%s\x1b[2J": "/\n%d"})
    assert "%s\\x1b[2J -> /\\n%d. " in cli("publish", "it", tree).stderr


def test_dereference_gives_the_tree_that_cp_gives(tree, tmp_path):
    link(tree, {"in": "file", "folder": "sub", "out": "../outside", "chain": "out/relay"})
    link(tree, {"absolute": "TOP/outside/deep", "back": "../tree/sub/inner"})
    link(tmp_path / "outside", {"relay": "deep/leaf", "home": "../tree/sub"})
    os.setxattr(tmp_path / "outside/data", "user.origin", b"hub")
    os.chmod(tmp_path / "outside/data", 0o640)
    command = ["cp", "-RL", "--preserve=mode,ownership,timestamps,xattr", tree, tmp_path / "cp"]
    subprocess.run(command, check=True)
    published = publish(tree, dereference=True)
    assert trees.describe(extracted(tmp_path / "copy")) == trees.describe(tmp_path / "cp")
    assert published["id"] == publish(tmp_path / "cp")["id"]


def test_hard_links_stay_and_a_copy_is_not_one_of_them(tree, tmp_path):
    os.link(tree / "file", tree / "hard")
    link(tree, {"early": "file", "late": "hard"})
    totals = set()
    published = publish(tree, dereference=True, progress=lambda _, total: totals.add(total))
    copy = extracted(tmp_path / "copy")
    names = "early", "file", "hard", "late"
    assert [(copy / name).stat().st_nlink for name in names] == [1, 2, 2, 1]
    assert totals == {published["bytes"]}


def test_a_file_with_data_but_no_size_fails_by_name(tree):
    (tree / "empty").touch()
    publish(tree, dereference=True)
    link(tree, {"version": "/proc/version"})
    for path in (tree, "/proc/version"):
        with pytest.raises(snapfs.SnapfsError, match=r"^/proc/version has data although its size"):
            publish(path, dereference=True)


def test_the_next_publish_notices_a_changed_target(model, tmp_path):
    publish(model, dereference=True)
    blob = (model / "config.json").resolve()
    before = blob.stat()
    blob.write_text("[]")
    os.utime(blob, ns=(before.st_atime_ns, before.st_mtime_ns))
    (model / "same.bin").unlink()
    (model / "same.bin").symlink_to(blob)
    assert publish(model, dereference=True)["new_bytes"] < MIB
    copy = extracted(tmp_path / "copy")
    assert (copy / "config.json").read_text() == (copy / "same.bin").read_text() == "[]"


@pytest.mark.parametrize(
    ("links", "cause"),
    [
        ({"a": "missing"}, "tree/a -> missing points to nothing"),
        ({"a": "file/below"}, "tree/a -> file/below points to nothing"),
        ({"a": "b", "b": "a"}, "tree/a -> b is in a loop"),
        ({"sub/a": "."}, r"sub/a -> \. is in a loop"),
        ({"a": "/"}, "tree/a -> / is in a loop"),
        ({"a": "../outside", "../outside/deep/b": "TOP/tree"}, "deep/b -> .* is in a loop"),
    ],
)
def test_a_link_that_cannot_be_followed_is_named(tree, links, cause):
    link(tree, links)
    with pytest.raises(snapfs.SnapfsError, match=f"{cause}.*without --dereference"):
        publish(tree, dereference=True)
    assert snapfs.Client().ls() == []


def test_links_that_multiply_without_a_loop_are_refused(tree):
    for level in range(31):
        (tree / str(level)).mkdir()
    for level in range(30):
        link(tree, {f"{level}/{name}": f"../{level + 1}" for name in "ab"})
    with pytest.raises(snapfs.SnapfsError, match="1000 copies"):
        publish(tree, dereference=True)


@pytest.mark.parametrize("own", ["store", "cache"])
def test_no_link_brings_in_the_store_or_the_cache(tree, home, tmp_path, caplog, own):
    publish(tree)
    link(tree, {"direct": str(home / own), "above": str(home)})
    publish(tree, dereference=True)
    assert f"leaving out {home / own}," in caplog.text
    copy = extracted(tmp_path / "copy")
    assert sorted(os.listdir(copy)) == ["above", "file", "sub"]
    assert own not in os.listdir(copy / "above")
    link(tree, {"into": str(next((home / own).iterdir()))})
    with pytest.raises(snapfs.SnapfsError, match=f"into -> .* leads into {home / own},"):
        publish(tree, dereference=True)


def test_a_model_that_lies_in_the_cache_folder_is_published(cli, model, tmp_path):
    published = cli.json("publish", "it", model, "--dereference", "--cache", tmp_path / "model")
    assert published["bytes"] == 4 * MIB + 4


@pytest.mark.parametrize("dereference", [False, True])
def test_a_path_that_is_a_link_is_followed(tree, model, tmp_path, caplog, dereference):
    link(tree, {"sub/a": "../file", "../door": "tree"})
    ids = {publish(path, dereference=dereference)["id"] for path in (tree, tmp_path / "door")}
    assert len(ids) == 1
    publish(model / "config.json", dereference=dereference)
    assert (extracted(tmp_path / "copy") / "config.json").read_text() == "{}"
    assert caplog.messages == []


def test_a_rootfs_keeps_its_links_and_a_dump_is_like_any_folder(cli, tree, tmp_path):
    link(tree, {"absolute": "/file", "above": "../../file"})
    assert cli("publish", "it", "--rootfs", tree).stderr == ""
    assert "Leave it out" in cli.fails("publish", "it", "--rootfs", tree, "--dereference", status=2)

    (dump := tmp_path / "dump").mkdir()
    link(dump, {"inventory.img": "../outside/data"})
    both = "publish", "it", "--rootfs", tree, "--memory", dump
    assert f"1 link leads out of {dump}: inventory.img" in cli(*both).stderr
    assert cli(*both, "--dereference").stderr == ""
    copy = extracted(tmp_path / "copy")
    assert (copy / "memory/inventory.img").read_text() == "outside/data"
    assert os.readlink(copy / "rootfs/absolute") == "/file"
