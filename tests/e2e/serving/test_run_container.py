"""`snapfs run` for containers: which rootfs a start uses, and which memory."""

import json
import os
import shutil

import pytest

from tests.restore.runtimes.rootfs import make_rootfs

# The script writes two words to /born at its cold start: a random id that identifies that start,
# and the version of the rootfs that it saw.
SCRIPT = """cat /code/plugin.py
echo "$(cat /proc/sys/kernel/random/uuid) $(cat /version)" > /born; exec sleep 999"""


@pytest.fixture
def rootfs(tmp_path):
    make_rootfs(tmp_path / "root").joinpath("version").write_text("one")
    return tmp_path / "root"


def test_a_changed_rootfs_command_or_volume_never_gets_the_old_memory(
    cli, client, rootfs, tmp_path
):
    (tmp_path / "code").mkdir()
    (tmp_path / "code" / "plugin.py").write_text("old")

    def run(*flags, script=SCRIPT, **options):
        flags = *flags, "--volume=code:/code:ro", "--ready=exec:test -s /born", "--detach"
        started = cli.json("run", "web", *flags, "--", "sh", "-c", script, **options)
        with open(f"/proc/{started['pid']}/root/born") as born:
            words = born.read().split()
        client.stop(started["replica"], grace=0)
        return started["restored"], *words

    restored, born, version = run("--rootfs", rootfs)
    assert (restored, version) == (False, "one")
    elsewhere = {"SNAPFS_CACHE": str(tmp_path / "empty")}
    assert run(env=elsewhere) == run("--rootfs", rootfs) == (True, born, "one")

    # Another command starts from the pristine image, without the file that the first one wrote.
    other = run(script="test ! -e /born && " + SCRIPT)
    assert not other[0] and other[1] != born
    assert run() == (True, born, "one")

    (tmp_path / "code" / "plugin.py").write_text("new")
    assert not run()[0]

    (rootfs / "version").write_text("two")
    client.publish("web", rootfs=rootfs)
    assert run()[::2] == (False, "two")
    (rootfs / "version").write_text("three")
    assert run("--rootfs", rootfs)[::2] == (False, "three")


@pytest.mark.parametrize("runtime", ["runc", "runsc"])
def test_of_a_volume_only_the_code_that_was_loaded_counts(cli, client, rootfs, tmp_path, runtime):
    (code := tmp_path / "code").mkdir()
    (code / "start").write_text(". /code/part.sh; echo up > $1; exec sleep 999")
    for name in ("part.sh", "unused.sh"):
        (code / name).touch()
    flags = "--rootfs", rootfs, "--runtime", runtime, "--volume=code:/code", "--detach"
    command = "sh", "/code/start", "/code/log"
    cli("run", "web", *flags, "--ready=exec:test -s /code/log", "--", *command)
    client.extract("web", tmp_path / "out")
    listing = json.loads((tmp_path / "out/fingerprint/code.json").read_text())
    assert sorted(listing) == [str(code / "part.sh"), str(code / "start")]


def test_a_rootfs_that_holds_the_store_and_the_cache_still_restores(cli, rootfs):
    env = {f"SNAPFS_{name.upper()}": str(rootfs / name) for name in ("store", "cache")}
    for folder in env.values():
        os.mkdir(folder)
    words = "run", "web", "--rootfs", rootfs, "--ready=exec:true", "--detach", "--", "sleep", 999
    assert [cli.json(*words, env=env)["restored"] for _ in range(2)] == [False, True]


def test_with_the_store_down_a_container_still_starts_and_never_on_the_host(cli, rootfs, home):
    words = "run", "web", "--env=WHO=me", "--", "sh", "-c", "cat /version; echo $WHO; exit 3"
    assert cli(*words[:2], "--rootfs", rootfs, *words[2:], status=3).stdout == "oneme\n"
    (home / "store" / "refs" / "web" / "latest").write_text("damaged")
    assert cli(*words, status=3).stdout == "oneme\n"
    shutil.rmtree(home / "store")  # This simulates a store whose filesystem isn't mounted.
    assert cli(*words, status=3).stdout == "oneme\n"

    down = {"SNAPFS_STORE": "s3://bucket/down", "SNAPFS_RETRY_DEADLINE": "0.2s"}
    down |= {"AWS_ACCESS_KEY_ID": "key", "AWS_SECRET_ACCESS_KEY": "key"}
    done = cli(*words[:2], "--json", "--rootfs", rootfs, *words[2:], env=down, status=3)
    assert "starting cold" in done.stderr and "oneme\n" in done.stdout
    assert not json.loads(done.stdout[done.stdout.index("{") :].splitlines()[0])["restored"]
