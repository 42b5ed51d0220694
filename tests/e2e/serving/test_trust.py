"""`run` and `serve` with keys: what they restore, what they refuse, and what a workload gets."""

import subprocess
from pathlib import Path

import pytest

import snapfs
from tests.keyed import new_key, new_signing_key, protect, signer_line, signing_variables
from tests.ports import free_port
from tests.restore.runtimes.rootfs import make_rootfs
from tools import nginx

NAP = "--ready=exec:true", "--detach", "--", "sleep", "999"
MODEL = """
    import os
    from snapfs import app

    class Model:
        @app.method
        def variables(self): return dict(os.environ)
"""


@pytest.fixture
def both(tmp_path):
    """The variables of a worker that signs and checks."""
    return signing_variables(tmp_path)


@pytest.fixture
def checker(both):
    return {"SNAPFS_ALLOWED_SIGNERS": both["SNAPFS_ALLOWED_SIGNERS"]}


def test_a_model_is_restored_from_an_encrypted_store_and_never_sees_a_key(
    serve, write, cli, tmp_path, home, monkeypatch
):
    protect(monkeypatch, tmp_path)
    write("model.py", MODEL)
    line = (tmp_path / "key").read_text().strip()
    monkeypatch.delenv("SNAPFS_KEY_FILE")
    monkeypatch.setenv("SNAPFS_KEY_COMMAND", f"echo >>{tmp_path}/runs; printenv FROM_VAULT")
    monkeypatch.setenv("FROM_VAULT", line)
    monkeypatch.setenv("FROM_CI", (tmp_path / "signing-key").read_text())
    monkeypatch.setenv("SNAPFS_LOG_LEVEL", "debug")
    monkeypatch.setenv("SNAPFS_CACHE_SIZE", "0")
    cold, restored = serve("model.py:Model"), serve("model.py:Model")
    assert (cold["restored"], restored["restored"]) == (False, True)
    assert (tmp_path / "runs").read_text() == "\n\n"
    hidden = {"FROM_VAULT", "FROM_CI", "SNAPFS_KEY_COMMAND", "SNAPFS_SIGNING_KEY"}
    assert not hidden & {*cold.call("variables"), *restored.call("variables")}

    cli("extract", "model", tmp_path / "out")
    files = [*(tmp_path / "out").rglob("*"), *(home / "state").rglob("*")]
    seen = [path.read_bytes() for path in files if path.is_file()]
    seen += [(cold.stderr + restored.stderr).encode()]
    seen += [
        Path(f"/proc/{one['supervisor_pid']}/cmdline").read_bytes() for one in (cold, restored)
    ]
    assert any(b"SNAPFS_CACHE_SIZE" in data for data in seen)
    for secret in (line[-64:].encode(), bytes.fromhex(line[-64:])):
        assert not any(secret in data for data in seen)


@pytest.mark.parametrize("name", ["key", "signing-key"])
def test_a_process_that_holds_a_key_is_not_stored_and_runs_on(
    cli, tmp_path, home, monkeypatch, name
):
    protect(monkeypatch, tmp_path)
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
    env = {"HELD": (tmp_path / name).read_text()}
    with subprocess.Popen(["sleep", "999"], env=env, start_new_session=True, **streams) as process:
        try:
            assert "in HELD, which no snapshot" in cli.fails(
                "checkpoint", "a", "--pid", process.pid
            )
            assert process.poll() is None and not (home / "store/packs").exists()
        finally:
            process.kill()


def test_a_refused_process_starts_cold_and_only_a_signer_replaces_it(cli, both, checker, home):
    planted = cli.json("run", "nap", *NAP)["id"]
    ref = (home / "store/refs/nap/latest").read_bytes()
    assert "is refused" in cli.fails("restore", "nap", "--detach", env=checker)
    assert "not signed" in cli.fails("run", "nap", "--restore-only", *NAP, env=checker)

    done = cli("run", "nap", "--json", *NAP, env=checker)
    assert '"restored": false' in done.stdout
    assert "not signed" in done.stderr and "moves no ref" in done.stderr
    assert (home / "store/refs/nap/latest").read_bytes() == ref
    assert cli.json("run", f"nap@{planted}", *NAP, env=checker)["restored"]

    own = cli.json("run", "nap", *NAP, env=both)
    assert not own["restored"] and own["id"] != planted
    assert [row["id"] for row in cli.json("ls")] == [own["id"]]
    assert cli.json("run", "nap", *NAP, env=checker)["id"] == own["id"]


def test_a_signer_signs_no_planted_snapshot_on_the_side_and_replaces_no_files(cli, both, tmp_path):
    planted = cli.json("run", "nap", *NAP)["id"]
    cli("run", "nap", *NAP, "1", env={"SNAPFS_SIGNING_KEY": both["SNAPFS_SIGNING_KEY"]})
    assert planted not in [row["id"] for row in cli.json("ls")]
    snapfs.Client().publish("files", tmp_path / "allowed-signers")
    assert "holds plain files" in cli.fails("run", "files", *NAP, env=both, status=2)


def test_nothing_starts_with_the_wrong_key_or_with_a_key_in_a_volume(cli, tmp_path, monkeypatch):
    protect(monkeypatch, tmp_path)
    snapfs.Client().publish("web", rootfs=make_rootfs(tmp_path / "root"))
    command = "--", "echo", "started"
    for key, message in (("", "no key is set"), (new_key(tmp_path / "wrong"), "doesn't open")):
        done = cli("run", "web", *command, env={"SNAPFS_KEY_FILE": str(key)}, status=125)
        assert message in done.stderr and not done.stdout
    for flags in ([], ["--rootfs=root"]):
        words = "run", "web", *flags, "--volume=.:/data", *command
        assert "Move the key" in cli.fails(*words, env={"SNAPFS_SIGNING_KEY": ""}, status=2)


def test_a_container_never_starts_from_a_root_filesystem_that_is_not_trusted(
    cli, both, checker, tmp_path, home
):
    for name in ("planted", "own"):
        make_rootfs(tmp_path / name).joinpath("origin").write_text(name)
    command = "--", "sh", "-c", "cat /origin || echo host"
    snapfs.Client().publish("web", rootfs=tmp_path / "planted")
    assert cli("run", "web", *command).stdout == "planted"  # The worker remembers this rootfs.
    planted = (path := home / "store/refs/web/latest").read_bytes()

    for env in (both, checker, checker | {"SNAPFS_STATE": str(tmp_path / "new worker")}):
        done = cli("run", "web", *command, env=env, status=125)
        assert not done.stdout and "not signed" in done.stderr and "--rootfs" in done.stderr
    path.write_bytes(b"damage")
    assert not cli("run", "web", *command, env=checker, status=125).stdout
    path.write_bytes(planted)
    (home / "store/snapshots").rename(home / "heads")
    new = {name: str(tmp_path / name) for name in ("SNAPFS_STATE", "SNAPFS_CACHE")}
    assert not cli("run", "web", *command, env=checker | new, status=125).stdout
    (home / "heads").rename(home / "store/snapshots")

    # With a root filesystem from the caller, a checker starts cold and leaves the ref alone.
    done = cli("run", "web", "--rootfs=own", *command, env=checker)
    assert done.stdout == "own" and "not signed" in done.stderr and path.read_bytes() == planted
    assert cli("run", "web", "--rootfs=own", *command, env=both).stdout == "own"
    assert cli("run", "web", *command, env=checker).stdout == "own"

    # What a signer vouched for is not trusted once that signer is gone.
    Path(both["SNAPFS_ALLOWED_SIGNERS"]).write_text(signer_line(new_signing_key(tmp_path / "next")))
    path.write_bytes(b"damage")
    assert not cli("run", "web", *command, env=checker, status=125).stdout


def test_a_container_is_restored_from_an_encrypted_store(cli, tmp_path, home, monkeypatch):
    protect(monkeypatch, tmp_path)
    make_rootfs(tmp_path / "root")
    assert not cli.json("run", "web", "--rootfs=root", *NAP)["restored"]
    assert len(rows := cli.json("ls")) == 3 and not any(row["refused"] for row in rows)
    monkeypatch.delenv("SNAPFS_SIGNING_KEY")
    new = {"SNAPFS_CACHE": str(tmp_path / "empty")}
    assert cli.json("run", "web", "--rootfs=root", "--restore-only", *NAP, env=new)["restored"]

    # Another rootfs goes to the worker's own store, from which a checkpoint takes its files.
    (tmp_path / "root/new").write_text("new")
    cold = cli.json("run", "web", "--rootfs=root", *NAP)
    assert not cold["restored"] and cli.json("ls") == rows
    monkeypatch.setenv("SNAPFS_SIGNING_KEY", str(tmp_path / "signing-key"))
    cli("checkpoint", "later", "--container", cold["replica"])
    pid = cli.json("restore", "later", "--detach", env=new)["pid"]
    assert Path(f"/proc/{pid}/root/new").read_text() == "new"


def test_a_checked_ref_is_restored_over_plain_http(cli, both, checker, home, tmp_path):
    cli("run", "nap", *NAP, env=both)
    # The name is never resolved: a server on loopback is also the proxy for every request.
    site = f"server {{ listen 127.0.0.1:{(port := free_port())}; root {home}; }}"
    with nginx.running(tmp_path / "nginx", site, port):
        remote = {"SNAPFS_STORE": "http://store.invalid/store", "no_proxy": ""}
        remote |= {"http_proxy": f"http://127.0.0.1:{port}", "SNAPFS_CACHE": str(tmp_path / "new")}
        assert "set allowed_signers" in cli.fails("restore", "nap", env=remote, status=2)
        for words in (("restore", "nap", "--detach"), ("run", "nap", *NAP)):
            done = cli(*words, env=remote | checker)
            assert "restored nap" in done.stderr and "plain" not in done.stderr
