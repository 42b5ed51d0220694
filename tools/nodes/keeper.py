"""The process that makes a node and takes it down again: `keeper.py FOLDER HOSTNAME`.

It prints the node's first process and cgroups as JSON, and waits for its stdin to close. That also
happens if the owner is killed. Ending the first process ends every other in the PID namespace, and
the mounts and networks go with them. Only the cgroups and the folder need to be removed.
"""

import ctypes
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

CGROUPS = Path("/sys/fs/cgroup")
PREFIX = "snapfs-node-"
# These start empty. /run must be private too, since containerd's shims have its path built in.
EMPTY = ("/var/lib", "/var/log", "/var/cache", "/var/tmp")
# These show the machine's files, and keep changes to themselves.
OVERLAID = ("/etc", "/opt", "/usr/local")
# Settings of the whole machine. kubelet writes vm/*, kernel/panic* and kernel/keys/*.
GUARDED = (
    *(f"/proc/sys/{name}" for name in ("abi", "debug", "dev", "fs", "vm")),
    *(f"/proc/sys/kernel/{name}" for name in ("core_pattern", "keys", "panic", "panic_on_oops")),
    *("/proc/sysrq-trigger", "/sys/kernel/mm", "/sys/module"),
)
RDONLY, REMOUNT, BIND, REC, SHARED = 0x1, 0x20, 0x1000, 0x4000, 0x100000
DETACH = 2

libc = ctypes.CDLL(None, use_errno=True)


def mount(source, target, kind="", flags=0, options=""):
    texts = map(os.fsencode, (source, target, kind))
    if libc.mount(*texts, ctypes.c_ulong(flags), os.fsencode(options)):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), str(target))


def mounts():
    """Return the mountpoint, type and options of every mount."""
    return [line.split()[1:4] for line in Path("/proc/self/mounts").read_text().splitlines()]


def hierarchies():
    """Return the mountpoint, and the controllers on cgroup v1, of each cgroup hierarchy."""
    lines = Path("/proc/self/cgroup").read_text().splitlines()
    found = []
    for _, controllers, path in (line.split(":", 2) for line in lines):
        for point, kind, options in mounts():
            listed = set(controllers.split(",")) <= set(options.split(","))
            if Path(point).is_relative_to(CGROUPS) and (
                listed if controllers else kind == "cgroup2"
            ):
                found.append((Path(point), controllers, path))
                break
    return found


def make_cgroups(made):
    """Add a new cgroup in each hierarchy to the list `made`."""
    for point, controllers, path in hierarchies():
        # On cgroup v2, a group that has processes can't hand its controllers to children.
        parent = point if point == CGROUPS else point / path.lstrip("/")
        for stale in parent.glob(f"{PREFIX}*"):  # Its keeper was killed too.
            if not os.path.exists(f"/proc/{stale.name.removeprefix(PREFIX)}"):
                remove_cgroup(stale)
        group = parent / f"{PREFIX}{os.getpid()}"
        group.mkdir()
        made.append(group)
        if "cpuset" in controllers.split(","):
            for name in ("cpuset.cpus", "cpuset.mems"):
                (group / name).write_text((parent / name).read_text())


def delegate(group):
    """Return the cgroup for the node's daemons. On cgroup v2, that must be a child of its root."""
    if group.parent != CGROUPS:
        return group
    (group / "init").mkdir()
    for member in (group / "cgroup.procs").read_text().split():
        (group / "init/cgroup.procs").write_text(member)
    controllers = (group / "cgroup.controllers").read_text().split()
    (group / "cgroup.subtree_control").write_text(" ".join(f"+{name}" for name in controllers))
    return group / "init"


def remove_cgroup(group):
    for folder, _, _ in os.walk(group, topdown=False):
        with suppress(OSError):
            os.rmdir(folder)


def keep(folder, hostname):
    groups, process = [], None
    folder.mkdir(parents=True)
    try:
        make_cgroups(groups)

        def join():
            for group in groups:
                (group / "cgroup.procs").write_text("0")

        namespaces = ["--net", "--mount", "--pid", "--uts", "--ipc", "--cgroup"]
        command = ["setpriv", "--pdeathsig", "KILL", "unshare", *namespaces, "--kill-child"]
        command += ["--mount-proc", sys.executable, "-I", "-S", __file__, folder, hostname]
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, preexec_fn=join
        )
        if process.stdout.readline():
            pid = int(Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text())
            entered = [delegate(group) for group in groups]
            print(json.dumps({"pid": pid, "cgroups": list(map(str, entered))}), flush=True)
            sys.stdin.read()
    finally:
        if process:
            process.kill()
            process.wait()
        take_down(groups)
        shutil.rmtree(folder, ignore_errors=True)


def take_down(groups):
    deadline = time.monotonic() + 60
    while any(map(os.path.exists, groups)) and time.monotonic() < deadline:
        for group in groups:
            for state in group.rglob("freezer.state"):  # On cgroup v1, the frozen can't die.
                with suppress(OSError):
                    state.write_text("THAWED")
            remove_cgroup(group)
        time.sleep(0.02)


def first_process(folder, hostname):
    socket.sethostname(hostname)
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    drop_others_mounts(folder)
    mount_sys()
    mount_folders(folder)
    for path in filter(os.path.exists, GUARDED):
        mount(path, path, flags=BIND | REC)
        mount("", path, flags=BIND | REMOUNT | RDONLY)
    for name, text in (("hosts", f"127.0.0.1 localhost {hostname}\n"), ("resolv.conf", "")):
        Path("/etc", name).unlink(missing_ok=True)
        Path("/etc", name).write_text(text)
    mount("", "/", flags=SHARED | REC)  # As systemd leaves it.
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel then reaps orphans.
    print("ready", flush=True)
    while True:
        signal.pause()


def drop_others_mounts(folder):
    """A copy of a mount would keep it alive after the test that made it has unmounted it."""
    needed = (folder, *map(Path, (__file__, sys.executable, sys.base_prefix, *OVERLAID)))
    for point, kind, _ in reversed(mounts()):
        transient = kind.startswith(("fuse.", "overlay", "nsfs")) or kind == "fuse"
        if transient and not any(path.is_relative_to(point) for path in needed):
            libc.umount2(os.fsencode(point), DETACH)


def mount_sys():
    """Mount /sys anew, so that it shows the node's own network and cgroups."""
    found = hierarchies()
    links = {path: path.readlink() for path in CGROUPS.iterdir() if path.is_symlink()}
    libc.umount2(b"/sys", DETACH)
    mount("sysfs", "/sys", "sysfs")
    with suppress(OSError):
        mount("fusectl", "/sys/fs/fuse/connections", "fusectl")
    if any(point == CGROUPS for point, _, _ in found):
        mount("cgroup2", CGROUPS, "cgroup2")
        return
    mount("tmpfs", CGROUPS, "tmpfs", options="mode=755")
    for point, controllers, _ in found:
        point.mkdir()
        options = f"none,{controllers}" if controllers.startswith("name=") else controllers
        mount("cgroup", point, "cgroup" if controllers else "cgroup2", options=options)
    for path, target in links.items():
        path.symlink_to(target)


def mount_folders(folder):
    mount("tmpfs", "/run", "tmpfs", options="mode=755")
    mount("tmpfs", "/dev/shm", "tmpfs")
    for path in OVERLAID:
        upper, work = (folder / kind / path[1:] for kind in ("root", "work"))
        upper.mkdir(parents=True)
        work.mkdir(parents=True)
        layers = f"lowerdir={path},upperdir={upper},workdir={work}"
        # Without `volatile`, the end of the node would sync the machine's whole disk.
        mount("overlay", path, "overlay", options=f"{layers},volatile")
    for name in ("snapfs", "containerd", "cni"):
        shutil.rmtree(f"/etc/{name}", ignore_errors=True)
    for path in EMPTY:
        own = folder / "root" / path[1:]
        own.mkdir(parents=True)
        mount(own, path, flags=BIND)


if __name__ == "__main__":
    os.umask(0o022)
    (first_process if os.getpid() == 1 else keep)(Path(sys.argv[1]), sys.argv[2])
