"""Runs kubelet in a user namespace of a node: `userns.py COMMAND...`.

kubelet sets sysctls of the whole machine when it starts. A node's are read-only, and kubelet
accepts that only in a user namespace, where it also can't make them writable again.

A user namespace needs a mount namespace of its own, whose mounts don't reach the node's. But
containerd must see the volumes that kubelet mounts. So the node gets a peer of kubelet's folder.
"""

import ctypes
import os
import subprocess
import sys
from pathlib import Path

FOLDER = "/var/lib/kubelet"
SYSCTLS = (
    *("vm/overcommit_memory", "vm/panic_on_oom", "kernel/panic", "kernel/panic_on_oops"),
    *("kernel/keys/root_maxkeys", "kernel/keys/root_maxbytes"),
)
OPEN_TREE, OPEN_TREE_CLONE, MOVE_MOUNT, FROM_DESCRIPTOR, AT_FDCWD = 428, 1, 429, 4, -100

libc = ctypes.CDLL(None, use_errno=True)


def checked(result):
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def main(command):
    for name in SYSCTLS:
        if not os.statvfs(f"/proc/sys/{name}").f_flag & os.ST_RDONLY:
            sys.exit(f"{command[0]} was not started, because it could change /proc/sys/{name}.")
    os.makedirs(FOLDER, exist_ok=True)
    # On a shared mount, the peer would travel back to kubelet's namespace and cover its original.
    subprocess.run(["mount", "--bind", "--make-private", FOLDER, FOLDER], check=True)
    unshare = ["unshare", "--user", "--mount", "--propagation=unchanged"]
    script = 'echo; read -r _ && exec "$@" >&2'
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    child = subprocess.Popen([*unshare, "sh", "-c", script, "sh", *command], **pipes)
    child.stdout.readline()
    for name in ("uid_map", "gid_map"):
        Path(f"/proc/{child.pid}/{name}").write_text("0 0 65536\n")
    with open("/proc/self/ns/mnt") as own, open(f"/proc/{child.pid}/ns/mnt") as kubelets:
        checked(libc.setns(kubelets.fileno(), 0))
        subprocess.run(["mount", "--make-shared", FOLDER], check=True)
        peer = checked(libc.syscall(OPEN_TREE, AT_FDCWD, FOLDER.encode(), OPEN_TREE_CLONE))
        checked(libc.setns(own.fileno(), 0))
    checked(libc.syscall(MOVE_MOUNT, peer, b"", AT_FDCWD, FOLDER.encode(), FROM_DESCRIPTOR))
    os.close(peer)
    child.communicate(b"\n")
    sys.exit(child.returncode)


if __name__ == "__main__":
    main(sys.argv[1:])
