"""The helper for /etc/fstab, through mount(8) itself."""

import os
import subprocess
import sys
from pathlib import Path

import snapfs

DEPLOY = Path(__file__).parents[2] / "tools" / "deploy"
PROGRAM = Path(sys.executable).with_name("snapfs")


def test_mount_and_umount_work_from_an_fstab(home, tmp_path):
    (tmp_path / "file").write_text("hello\n")
    snapfs.Client().publish("model:v2", tmp_path / "file")
    (tmp_path / "fstab").write_text(
        f"model:v2 /mnt/one snapfs _netdev,nofail,store={home}/store,cache_size=1G 0 0\n"
        f"snapfs /mnt/all snapfs allow_other,store={home}/store 0 0\n"
        f"missing /mnt/bad snapfs store={home}/store 0 0\n"
    )
    # The script runs in its own mount namespace, so that the machine's /sbin is not changed.
    script = """
        mount -t tmpfs none /mnt && mkdir /mnt/one /mnt/all /mnt/bad /mnt/sbin
        cp "$0" "$1" /mnt/sbin/ && PATH=/mnt/sbin:$PATH
        mount -t overlay -o lowerdir=/mnt/sbin:/sbin/ none /sbin/
        trap 'umount /mnt/one /mnt/all' EXIT
        mount --fstab fstab /mnt/one && mount --fstab fstab /mnt/all
        cat /mnt/one/file /mnt/all/model/v2/file
        mount --fstab fstab /mnt/bad || echo $?
        mount -t snapfs -o colour model /mnt/bad || echo $?
    """
    command = ["unshare", "--mount", "sh", "-ec", script, DEPLOY / "mount.snapfs", PROGRAM]
    env = os.environ | {"SNAPFS_STORE": "/nowhere"}
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "hello\nhello\n32\n1\n"), done.stderr
    assert "no ref missing" in done.stderr and "unknown option colour" in done.stderr
