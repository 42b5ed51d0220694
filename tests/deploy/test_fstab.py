"""The helper for /etc/fstab, through mount(8) itself."""

import os
import subprocess
import sys
from pathlib import Path

import snapfs
from tools import keys as throwaway

DEPLOY = Path(__file__).parents[2] / "tools" / "deploy"
PROGRAM = Path(sys.executable).with_name("snapfs")


def with_helper(script, folder):
    """Run a script in its own mount namespace, so that the machine's /sbin is not changed."""
    install = """
        mount -t tmpfs none /mnt && mkdir /mnt/one /mnt/all /mnt/bad /mnt/sbin
        cp "$0" "$1" /mnt/sbin/ && PATH=/mnt/sbin:$PATH
        mount -t overlay -o lowerdir=/mnt/sbin:/sbin/ none /sbin/
    """
    command = [
        "unshare",
        "--mount",
        "sh",
        "-ec",
        install + script,
        DEPLOY / "mount.snapfs",
        PROGRAM,
    ]
    env = os.environ | {"SNAPFS_STORE": "/nowhere"}
    return subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)


def test_mount_and_umount_work_from_an_fstab(home, tmp_path):
    (tmp_path / "file").write_text("hello\n")
    snapfs.Client().publish("model:v2", tmp_path / "file")
    (tmp_path / "fstab").write_text(
        f"model:v2 /mnt/one snapfs _netdev,nofail,store={home}/store,cache_size=1G 0 0\n"
        f"snapfs /mnt/all snapfs allow_other,store={home}/store 0 0\n"
        f"missing /mnt/bad snapfs store={home}/store 0 0\n"
    )
    script = """
        trap 'umount /mnt/one /mnt/all' EXIT
        mount --fstab fstab /mnt/one && mount --fstab fstab /mnt/all
        cat /mnt/one/file /mnt/all/model/v2/file
        mount --fstab fstab /mnt/bad || echo $?
        mount -t snapfs -o colour model /mnt/bad || echo $?
    """
    done = with_helper(script, tmp_path)
    assert (done.returncode, done.stdout) == (0, "hello\nhello\n32\n1\n"), done.stderr
    assert "no ref missing" in done.stderr and "unknown option colour" in done.stderr


def test_options_name_the_key_and_the_allowed_signers(home, tmp_path):
    (tmp_path / "file").write_text("hello\n")
    made = throwaway.make(home / "keys")
    snapfs.Client(key_file=made.key_file).init()
    for ref, signing_key in (("signed", made.signing_key), ("unsigned", None)):
        client = snapfs.Client(key_file=made.key_file, signing_key=signing_key)
        client.publish(ref, tmp_path / "file")
    options = f"store={home}/store,key_file={made.key_file},allowed_signers="
    script = f"""
        trap 'umount /mnt/one' EXIT
        mount -t snapfs -o {options}{made.allowed_signers} signed /mnt/one && cat /mnt/one/file
        mount -t snapfs -o {options}{made.allowed_signers} unsigned /mnt/bad || echo $?
        mount -t snapfs -o {options} unsigned /mnt/bad || echo $?
    """
    done = with_helper(script, tmp_path)
    assert (done.returncode, done.stdout) == (0, "hello\n32\n1\n"), done.stderr
    assert "not signed" in done.stderr and "needs the path of a file" in done.stderr
