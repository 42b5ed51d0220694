"""A mount that is served by a thread of the process that uses it, under a container's overlay."""

import os
import shutil
import subprocess
import sys

# This runs in a separate process, so that a broken server can't hang pytest on its own mount.
SUPERVISOR = """
import subprocess, sys
from snapfs import settings
from snapfs.format.ref import Ref
from snapfs.mount.embedded import serving
from snapfs.reader import Reader

with Reader(settings.load()) as reader:
    snapshot = reader.open(Ref("image"))
    for _ in range(2):
        with serving(reader, snapshot, "lower", subtree=b"rootfs"):
            subprocess.run(["unshare", "--mount", "sh", "-ec", sys.argv[1]], check=True)
"""

CONTAINER = """
    mount -t tmpfs none scratch && mkdir scratch/upper scratch/work
    mount -t overlay -o lowerdir=lower,upperdir=scratch/upper,workdir=scratch/work none merged
    cd merged
    setpriv --reuid=65534 --regid=65534 --clear-groups ./id -u
    echo more >> note && cat note
    getfattr --only-values -n user.kept note
"""


def test_an_overlay_on_it_has_other_users_setuid_programs_and_xattrs(cli, tmp_path):
    for name in ("rootfs", "lower", "scratch", "merged"):
        (tmp_path / name).mkdir()
    shutil.copy("/usr/bin/id", tmp_path / "rootfs")
    os.chmod(tmp_path / "rootfs/id", 0o4755)
    (tmp_path / "rootfs/note").write_text("some ")
    os.setxattr(tmp_path / "rootfs/note", "user.kept", b"yes\n")
    cli("publish", "image", "--rootfs", tmp_path / "rootfs")
    done = subprocess.run(
        [sys.executable, "-c", SUPERVISOR, CONTAINER], cwd=tmp_path, capture_output=True, text=True
    )
    assert (done.stdout, done.stderr) == ("0\nsome more\nyes\n" * 2, "")
    assert not os.path.ismount(tmp_path / "lower")
