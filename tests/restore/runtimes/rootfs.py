"""A small root filesystem, made in a moment from this machine's own programs."""

import os
import re
import shutil
import subprocess

PROGRAMS = ("sh", "cat", "id", "ln", "ls", "mkdir", "mv", "rm", "sleep", "chmod", "touch")


def make_rootfs(root, *programs):
    """Fill the folder `root` with a shell, a few tools, `programs`, and the libraries of all."""
    for name in ("bin", "etc", "tmp"):
        os.makedirs(root / name, exist_ok=True)
    os.chmod(root, 0o755)
    os.chmod(root / "tmp", 0o1777)
    (root / "etc/passwd").write_text("root:x:0:0::/root:/bin/sh\napp:x:1000:1001::/home/app:\n")
    (root / "etc/group").write_text("root:x:0:\napp:x:1001:\nstaff:x:50:app\n")
    paths = [shutil.which(name) for name in (*PROGRAMS, *programs)]
    for path in paths:
        shutil.copy(path, root / "bin")
    needs = subprocess.run(["ldd", *paths], capture_output=True, text=True, check=True).stdout
    for library in set(re.findall(r"(/\S+) \(0x", needs)):
        os.makedirs(root / os.path.dirname(library[1:]), exist_ok=True)
        shutil.copy(library, root / library[1:])
    return root
