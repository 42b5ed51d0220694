"""The command of the DaemonSet's pod: `python3 -m snapfs.node.install VALUES READY`.

It starts from the image, enters the node, copies snapfs there, and starts again from that copy. It
keeps a descriptor of the pod's root folder, through which it goes on reading the pod's volumes.
"""

import argparse
import logging
import os
import signal
import sys
from pathlib import Path

from snapfs.errors import NotFoundError, SnapfsError
from snapfs.node.install import daemon, releases, values
from snapfs.node.install.folders import Installation
from snapfs.restore.linux import processes, syscalls


def main() -> int:
    parser = argparse.ArgumentParser(prog="snapfs.node.install", description=__doc__)
    parser.add_argument("values", type=os.path.abspath, help="the chart's values, as JSON")
    parser.add_argument("ready", type=os.path.abspath, help="a file to create when all is done")
    parser.add_argument("--pod-root", type=int, help=argparse.SUPPRESS)
    args = parser.parse_args()
    logging.basicConfig(format="snapfs: %(message)s", level=logging.INFO)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    try:
        if args.pod_root is None:
            _move_to_node(args.values, args.ready)
        else:
            _run_on_node(Path(f"/proc/self/fd/{args.pod_root}"), args.values, args.ready)
    except SnapfsError as error:
        logging.error("%s", error)
        return error.exit_status
    except OSError as error:
        logging.error("%s. The pod must be privileged, and the node's folders writable.", error)
        return 1
    return 0


def _move_to_node(values_file: str, ready: str) -> None:
    chosen = values.read(Path(values_file))
    tree = _own_tree()
    root = os.open("/", os.O_PATH)
    # The pod's volumes stay mounted only as long as something holds its mount namespace.
    for fd in (root, os.open("/proc/self/ns/mnt", os.O_RDONLY)):
        os.set_inheritable(fd, True)
    # From here on, no module can be imported until the copy runs.
    _enter(1)
    try:
        _enter(daemon.find(chosen.containerd.socket).pid)
    except NotFoundError as error:
        raise NotFoundError(
            f"{error} Set the value containerd.socket, or keep the chart off nodes without "
            "containerd."
        ) from None
    source = Path(f"/proc/self/fd/{root}{tree}")
    python = releases.install(source, str(tree), Installation(chosen.root).releases) / "bin/python3"
    command = ["-P", "-m", __package__, values_file, ready, f"--pod-root={root}"]
    # The image's SNAPFS_* variables are not meant for the node.
    env = {name: value for name, value in os.environ.items() if not name.startswith("SNAPFS_")}
    try:
        os.execve(python, [str(python), *command], env)
    except PermissionError:
        raise SnapfsError(
            f"can't run programs from {chosen.root}, which seems to be mounted with noexec. Set "
            "the value paths.root to another folder."
        ) from None


def _run_on_node(pod_root: Path, values_file: str, ready: str) -> None:
    from snapfs.node.install.pod import InstallerPod  # gRPC starts threads, which forbid setns.

    chosen = values.read(Path(f"{pod_root}{values_file}"))
    pod = InstallerPod(chosen, _own_tree(), pod_root, Path(f"{pod_root}{ready}"))
    if chosen.remove:
        pod.remove()
    else:
        pod.install()


def _own_tree() -> Path:
    return Path(sys.executable).parents[1]


def _enter(pid: int) -> None:
    for kind in ("cgroup", "ipc", "mnt"):
        if processes.namespace(pid, kind) != processes.namespace("self", kind):
            with open(f"/proc/{pid}/ns/{kind}", "rb") as namespace:
                syscalls.setns(namespace.fileno(), 0)


if __name__ == "__main__":
    sys.exit(main())
