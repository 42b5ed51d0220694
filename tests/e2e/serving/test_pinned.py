"""A pinned id never runs other code, and --restore-only never starts cold or moves a ref."""

import os
import shutil
import subprocess

import pytest

import snapfs
from snapfs.errors import NotFoundError, SnapfsError, UnavailableError
from snapfs.format.ref import Ref
from snapfs.restore.description import Volume
from snapfs.warm import recipe
from tests.restore.runtimes.rootfs import make_rootfs

MODEL = """
    from snapfs import app

    class Model:
        @app.method
        def word(self): return {!r}
"""
READY = {"ready": "exec:sleep 0", "detach": True}
NAP = ["sleep", "999"]


def refs(home):
    return {path: path.read_bytes() for path in home.glob("store/refs/*/*")}


def test_serve_restores_a_pinned_id_or_fails(serve, write, client):
    write("model.py", MODEL.format("old"))
    assert "there is no ref" in serve("model.py:Model", "--restore-only", status=1).stderr
    id = serve("model.py:Model")["id"]
    write("model.py", MODEL.format("new"))
    for ref, flags, way_out in [(f"model@{id}", [], "the id"), ("model", ["--restore-only"], "it")]:
        refused = serve("model.py:Model", *flags, ref=ref, status=1)
        assert "model.py has changed" in refused.stderr and way_out in refused.stderr
        assert not refused and len(client.ps()) == 1
    write("model.py", MODEL.format("old"))
    pinned = serve("model.py:Model", "--restore-only", ref=f"model@{id}")
    assert (pinned["restored"], pinned["id"], pinned.call("word")) == (True, id, "old")
    client.stop("model", grace=0)


def test_a_module_that_is_imported_only_after_the_snapshot_is_pinned_too(serve, write):
    write("model.py", MODEL.replace("return {!r}", "import helper; return helper.word"))
    write("helper.py", "from parts.inner import word")
    os.mkdir("parts")
    write("parts/inner.py", "from .text import word")
    write("parts/text.py", "word = 'old'")
    ref = f"model@{serve('model.py:Model')['id']}"
    write("unrelated.py", "word = 'new'")
    assert serve("model.py:Model", ref=ref).call("word") == "old"
    write("parts/text.py", "word = 'newer'")
    assert "text.py has changed" in serve("model.py:Model", ref=ref, status=1).stderr


@pytest.mark.parametrize("way", ["pinned", "restore-only"])
def test_a_process_that_cannot_be_restored_is_not_started(way, client, home, write, monkeypatch):
    def refused(kind, cause, command=("sh", "job.sh"), client=client, **options):
        with pytest.raises(kind, match=cause):
            client.run(ref, command, restore_only=way != "pinned", **READY, **options)
        assert (client.ps(), refs(home), os.listdir("starts")) == ([], before, [])

    os.mkdir("starts")
    write("job.sh", "touch starts/$$; touch up; sleep 999")
    first = client.run("job", ["sh", "job.sh"], ready="exec:test -e up", detach=True)
    client.stop(first["replica"], grace=0)
    os.unlink(f"starts/{os.listdir('starts')[0]}")
    ref, before = f"job@{first['id']}" if way == "pinned" else "job", refs(home)

    refused(NotFoundError, "another command", ["sh", "job.sh", "more"])
    refused(NotFoundError, "--setup-env", setup_env={"A": "b"})
    refused(NotFoundError, "--clean-env", clean_env=True)
    with monkeypatch.context() as patch:
        patch.setenv("PYTHONHASHSEED", "12345")
        refused(NotFoundError, "variable such as PYTHONPATH")
    with monkeypatch.context() as patch:
        patch.setattr(recipe, "worker_class", lambda: "other")
        refused(NotFoundError, "another kind of worker")
    with monkeypatch.context() as patch:
        patch.setenv("SNAPFS_CRIU", shutil.which("false"))
        refused(SnapfsError, "the restore failed")
    down = snapfs.Client("http://127.0.0.1:1/store", home / "empty", retry_deadline=0)
    refused(UnavailableError, "is unavailable", client=down)
    shutil.rmtree(home / "cache")
    for pack in home.glob("store/packs/*"):
        pack.write_bytes(bytes(pack.stat().st_size))
    refused(SnapfsError, "snapfs verify")


def test_a_pinned_checkpoint_does_not_run_the_command_in_its_place(client, cli):
    quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
    with subprocess.Popen(NAP, start_new_session=True, **quiet) as nap:
        try:
            id = client.checkpoint("nap", pid=nap.pid)["id"]
        finally:
            nap.kill()
    message = cli.fails("run", f"nap@{id}", "--", "touch", "ran", status=125)
    assert "not made by `run`" in message and "snapfs restore" in message
    assert not os.path.exists("ran")


def test_a_pinned_container_starts_cold_only_with_its_own_code(client, tmp_path, home):
    def run(id, script=". /code/part.sh; exec sleep 999", volume="code", more=()):
        options = {
            "volumes": [f"{volume}:/code", *more],
            "ready": "exec:test -e /up",
            "detach": True,
        }
        return client.run(f"web@{id}" if id else "web", ["sh", "-c", script], **options)

    image = client.publish("web", rootfs=make_rootfs(tmp_path / "root"))["id"]
    for folder in ("code", "other"):
        os.mkdir(folder)
        (tmp_path / folder / "part.sh").write_text(f"echo {folder} > /up")
    id = run(None)["id"]
    (tmp_path / "root" / "newer").touch()
    client.publish("web", rootfs=tmp_path / "root")
    before = refs(home)

    assert run(id)["id"] == id
    for pinned in (image, id):
        cold = run(pinned, "test ! -e /newer && touch /up; exec sleep 999")
        assert (cold["restored"], cold["id"], cold["ref"]) == (False, None, f"web@{image}")
        assert id not in str(client.ps()[-1])
    with pytest.raises(NotFoundError, match="other volumes"):
        run(id, volume="other")
    with pytest.raises(NotFoundError, match=r"no volume at /code/part\.sh"):
        run(id, more=["other/part.sh:/code/part.sh"])
    (tmp_path / "code" / "part.sh").write_text("touch /up")
    with pytest.raises(NotFoundError, match=r"part\.sh has changed"):
        run(id)
    assert refs(home) == before


def test_a_pinned_container_says_why_it_starts_cold_and_takes_no_new_volume(cli, tmp_path):
    flags = "--detach", "--ready=exec:sleep 0"
    id = cli.json("run", "web", "--rootfs", make_rootfs(tmp_path / "root"), *flags, "--", *NAP)[
        "id"
    ]
    assert "no snapshot for this command" in cli("run", f"web@{id}", "--", "sleep", "0").stderr
    words = "run", f"web@{id}", f"--volume={tmp_path}/root/bin:/bin", *flags, "--", *NAP
    assert "no volume at /bin" in cli.fails(*words)


def test_an_exec_check_in_a_container_without_a_shell_fails_at_once(client, tmp_path):
    root = make_rootfs(tmp_path / "root")
    (root / "bin/sh").unlink()
    with pytest.raises(SnapfsError, match="needs /bin/sh"):
        client.run("web", NAP, rootfs=root, **READY)


def test_restore_only_compares_a_rootfs_and_never_publishes_it(client, tmp_path, home):
    def run(rootfs, **options):
        return client.run("web", NAP, rootfs=rootfs, **READY, **options)

    root = make_rootfs(tmp_path / "root")
    with pytest.raises(NotFoundError, match="--restore-only forbids"):
        run(root, restore_only=True)
    assert not (home / "store").exists()
    client.publish("web", rootfs=root)
    with pytest.raises(NotFoundError, match="is an image"):
        run(root, restore_only=True)
    id, before = run(root)["id"], refs(home)

    # A copy has the same content but new inodes and ctimes, as it would on another worker.
    subprocess.run(["cp", "-a", root, "copy"], check=True)
    assert run("copy", restore_only=True)["id"] == id
    (root / "newer").touch()
    with pytest.raises(NotFoundError, match="--rootfs differs"):
        run(root, restore_only=True)
    assert refs(home) == before and len(client.ps()) == 2
    assert not list(home.glob("state/rootfs-*"))


def test_the_keys_of_stored_snapshots_stay_the_same(monkeypatch):
    """These are the keys that the first release computes."""
    monkeypatch.setattr(recipe, "worker_class", lambda: "worker")
    monkeypatch.setattr(os, "environ", {"PYTHONPATH": "/code", "LD_X": "y", "OTHER": "z"})
    monkeypatch.chdir("/")
    asked = recipe.Recipe(Ref("a"), ["/no/program"], setup_env={"A": "b"})
    assert (asked.key(None), asked.key("0" * 64)) == (
        "b704804d40cef5378ef4dc4fc2b958d7",
        "16a4ec1a18682209688123e05f6aba09",
    )
    volume = Volume(source="/a", target="/b", read_only=True)
    assert asked._replace(volumes=[volume]).key("0" * 64) == "09d5d5f6c24115da5ab41020a2bb77aa"
    assert asked._replace(gpus="all").key("0" * 64) == "85f66697d94ac96b1e71b2b108921734"
