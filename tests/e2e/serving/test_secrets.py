"""A warning names snapfs's credentials if a dump holds them, and they can be kept out of it."""

import os
import subprocess
import sys

import pytest

from snapfs.warm.recipe import CODE_VARIABLES
from tests.conftest import warnings_in
from tests.restore.runtimes.rootfs import make_rootfs
from tools.servers import KEY, SECRET

WARNING = "holds snapfs's own credentials"
NAP = "--ready=exec:true", "--detach", "--", "sleep", "999"
PROFILE = f"[own]\naws_access_key_id = {KEY}\naws_secret_access_key = {SECRET}\n"
MODEL = """
    import os
    from snapfs import app

    class Model:
        @app.method
        def variables(self): return dict(os.environ)
"""


@pytest.fixture
def client(bucket, client):
    return client


@pytest.fixture
def stored(cli, tmp_path):
    """Returns every byte of a snapshot, with its description."""

    def stored(ref):
        cli("extract", ref, folder := tmp_path / os.urandom(4).hex())
        files = (path for path in folder.rglob("*") if path.is_file())
        described = cli("inspect", ref, "--json").stdout.encode()
        return described + b"".join(path.read_bytes() for path in files)

    return stored


def named(done):
    """Return what a command's one warning names."""
    assert SECRET not in done.stderr + done.stdout
    (line,) = [line for line in done.stderr.splitlines() if WARNING in line]
    return line.partition("(")[2].partition(")")[0].split(", ")


def test_an_inherited_key_is_stored_and_named_and_a_clean_start_has_its_own_snapshot(
    serve, write, stored
):
    write("model.py", MODEL)
    env = {"MINE": "mine", "LD_SDK_KEY": SECRET, "TZ": "Asia/Tokyo"}
    usual = serve("model.py:Model", env=env)
    assert usual.call("variables")["AWS_SECRET_ACCESS_KEY"] == SECRET
    assert SECRET.encode() in stored("model")
    assert f"{WARNING} (AWS_SECRET_ACCESS_KEY, LD_SDK_KEY)" in usual.stderr

    flags = "--clean-env", "--setup-env=MINE"
    clean = serve("model.py:Model", *flags, env=env)
    variables = clean.call("variables")
    assert (variables["MINE"], variables["TZ"]) == ("mine", "Asia/Tokyo")
    assert not [name for name in variables if name.startswith("AWS_")]
    assert SECRET.encode() not in stored("model") and WARNING not in clean.stderr
    again = serve("model.py:Model", *flags, env=env | {"LD_SDK_KEY": "other"})
    assert (again["restored"], again["id"]) == (True, clean["id"])


def test_clean_env_never_restores_a_snapshot_that_inherited_everything(client, monkeypatch):
    def run(**options):
        return client.run("nap", ["sleep", "999"], ready="exec:true", detach=True, **options)

    for name in [name for name in os.environ if name.startswith(CODE_VARIABLES)]:
        # These variables are part of the key, and would give the two starts different keys even if
        # --clean-env itself did not.
        monkeypatch.delenv(name)
    started = [run(), run(clean_env=True), run(), run(clean_env=True)]
    assert [each["restored"] for each in started] == [False, False, True, True]
    assert started[0]["id"] == started[2]["id"] != started[1]["id"] == started[3]["id"]


@pytest.mark.minio
def test_with_a_profile_the_environments_keys_are_the_workloads(cli, home, stored, monkeypatch):
    (home / "aws-credentials").write_text(PROFILE)
    monkeypatch.setenv("SNAPFS_AWS_PROFILE", "own")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "workload")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "the-workloads-secret")
    assert not warnings_in(cli("run", "nap", *NAP).stderr)
    data = stored("nap")
    assert b"the-workloads-secret" in data and SECRET.encode() not in data
    again = cli("run", "nap", "--json", *NAP)
    assert '"restored": true' in again.stdout and not warnings_in(again.stderr)
    # This succeeds only if the supervisor could store the working set, using the profile.
    cli("prefetch", "nap", "--hot")

    assert named(cli("run", "other", *NAP, env={"SAME": SECRET})) == ["SAME"]


@pytest.mark.parametrize("runtime", ["runc", "runsc"])
def test_a_container_holds_only_what_it_is_given(runtime, cli, stored, tmp_path):
    flags = "--rootfs", make_rootfs(tmp_path / "root"), "--runtime", runtime
    flags += "--ready=exec:sleep 0", *NAP[1:]
    if runtime == "runc":
        assert WARNING not in cli("run", "plain", *flags).stderr
        assert SECRET.encode() not in stored("plain")
        assert cli.json("run", "plain", "--clean-env", *flags)["restored"]
    assert named(cli("run", "given", f"--setup-env=GIVEN={SECRET}", *flags)) == ["GIVEN"]


def test_a_checkpoint_searches_every_process_and_so_does_publish(cli, tmp_path):
    script = f'env CHILDS="$(cat secret)" {sys.executable} -c "print(flush=True); input()"; :'
    (tmp_path / "secret").write_text(SECRET)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(["sh", "-c", script], env={}, start_new_session=True, **pipes) as tree:
        tree.stdout.readline()
        assert named(cli("checkpoint", "tree", "--pid", tree.pid, "--leave-running")) == ["CHILDS"]
    cli("extract", "tree", "copy")
    assert named(cli("publish", "again", "--memory", "copy/memory")) == ["CHILDS"]
    (tmp_path / "links").mkdir()
    for image in (tmp_path / "copy/memory").iterdir():
        (tmp_path / "links" / image.name).symlink_to(image)
    assert named(cli("publish", "copied", "--memory", "links", "--dereference")) == ["CHILDS"]
    assert WARNING not in cli("publish", "linked", "--memory", "links").stderr
