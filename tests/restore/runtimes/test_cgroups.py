"""Where a container's cgroups are, and what it sees of them, cold and restored.

On a machine with cgroup v1, version 2 is tested in a mount namespace that has only the cgroup2
hierarchy. That has no controllers, so the limits are tested only in the machine's own version.
`tools/guest` gives such a machine the other one.
"""

import copy
import json
import os
import subprocess
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest

from snapfs.restore.criu import images
from snapfs.restore.linux import cgroups
from snapfs.restore.runtimes.container import cgroupview, runccriu
from tests.waiting import until

ROOT = cgroups.ROOT
IS_UNIFIED = cgroups.is_unified(cgroups.hierarchies())
VERSIONS = [2] if IS_UNIFIED else [1, 2]
# A file that every cgroup has. The workload keeps it open, as Go does with its CPU quota.
HELD = {1: f"{ROOT}/pids/cgroup.procs", 2: f"{ROOT}/cgroup.procs"}
QUIET = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)


class Worker:
    """A mount namespace with one version of cgroups, and new cgroups for a caller in it."""

    def __init__(self, version, pid):
        self.version, self.pid = version, pid
        self.enter = "nsenter", f"--mount=/proc/{pid}/ns/mnt"
        name = f"test-{os.urandom(4).hex()}"
        used = [m for m in cgroups.hierarchies() if (m.type == "cgroup2") == (version == 2)]
        # In version 2, only a cgroup without processes can have children with limits.
        above = 1 if IS_UNIFIED else 0
        self.folders = [
            Path(cgroups.lineage(mount)[: above + 1][-1], name)
            for mount in used
            if "cpuset" not in mount.options
        ]
        self.counted = next(at for at in self.folders if version == 2 or "/pids/" in str(at))
        self.inner = [self.inside(folder / "caller") for folder in self.folders]

    def inside(self, path):
        return str(path).replace(f"{ROOT}/unified", ROOT) if self.version == 2 else str(path)

    def cli(self, cli):
        joins = "".join(f"echo $$ > {folder}/cgroup.procs; " for folder in self.inner)
        inside = copy.copy(cli)
        inside.command = *self.enter, "sh", "-c", f'{joins}exec "$@"', "-", *cli.command
        return inside

    def limit(self, **values):
        """Set limits on the parent of the caller's cgroup."""
        for name, value in values.items():
            files = (folder / name.replace("_", ".", 1) for folder in self.folders)
            file = next(filter(Path.exists, files), None)
            assert file, f"no controller has {name}"
            file.write_text(str(value))

    def children(self):
        return [
            at for folder in self.folders for at in (folder / "caller").iterdir() if at.is_dir()
        ]


@contextmanager
def worker(version, cli):
    narrow = f"mount --bind {ROOT}/unified {ROOT} && " if version == 2 and not IS_UNIFIED else ""
    command = ["unshare", "--mount", "sh", "-c", f"{narrow}echo && exec sleep 600"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as holder:
        made = Worker(version, holder.pid)
        try:
            assert holder.stdout.readline()
            for folder in made.folders:
                (folder / "caller").mkdir(parents=True)
            yield made
        finally:
            for row in cli.json("ps"):
                cli("stop", row["replica"], "--grace=0")
            holder.kill()
            cgroups.remove(list(map(str, made.folders)))


def holding(version):
    return "sh", "-c", f"exec 7<{HELD[version]}; touch /tmp/up; exec sleep 600"


def seen_by(pid, path):
    """Read a file from inside all of a process's namespaces."""
    command = ["nsenter", "--all", f"--target={pid}", "cat", path]
    return subprocess.check_output(command, text=True)


def check_view(pid, version):
    """Check that a process is at the root of its namespace and of every mount, all read-only."""
    assert {line.split(":")[2] for line in seen_by(pid, "/proc/1/cgroup").split()} == {"/"}
    rows = [line.split() for line in seen_by(pid, "/proc/1/mountinfo").splitlines()]
    mounts = [row for row in rows if row[4].startswith(ROOT) and row[-3] != "tmpfs"]
    assert all(row[5].startswith("ro,") for row in mounts)
    own = mounts[: 1 if version == 2 else None]
    assert {(row[3], row[-3]) for row in own} == {("/", "cgroup2" if version == 2 else "cgroup")}


def cgroup_of(pid, at):
    return next(Path(folder) for folder in cgroups.of_process(pid) if folder.startswith(str(at)))


@pytest.mark.parametrize("version", VERSIONS)
def test_replicas_are_below_the_caller_and_see_their_cgroups(cli, rootfs, version):
    with worker(version, cli) as here:
        snapfs, caller = here.cli(cli), here.counted / "caller"
        flags = "--rootfs", rootfs, "--ready", "exec:cat /tmp/up", "--detach"
        first, second = (snapfs.json("run", "app", *flags, "--", *holding(version)) for _ in "12")
        snapfs("checkpoint", "again", "--container", second["replica"], "--leave-running")
        third = snapfs.json("restore", "again", "--detach")
        assert not first["restored"] and second["restored"]
        for replica in (first, second, third):
            own = cgroup_of(pid := replica["pid"], here.counted)
            assert own.is_relative_to(caller / f"snapfs-{replica['replica']}")
            check_view(pid, version)
            assert os.path.samefile(f"/proc/{pid}/fd/7", f"/proc/{pid}/root{HELD[version]}")
            shown = own if version == 1 else caller
            assert os.path.samefile(f"/proc/{pid}/fd/7", shown / "cgroup.procs")
        if version == 2:
            assert (caller / "cgroup.type").read_text() == "domain\n"
            assert not (caller / "cgroup.subtree_control").read_text().strip()
        for replica in (first, second, third):
            snapfs("stop", replica["replica"], "--grace=0")
        until(lambda: not here.children())


@pytest.mark.parametrize("version", VERSIONS)
def test_the_device_rules_apply_to_the_container_alone(cli, rootfs, tmp_path, version):
    root = tmp_path / "root"
    subprocess.run(["cp", "-a", rootfs, root], check=True)
    subprocess.run(["cp", "/bin/mknod", root / "bin"], check=True)
    with worker(version, cli) as here:
        script = "mknod /dev/fuse c 10 229 && exec 3</dev/fuse"
        # The supervisor, which is in the caller's cgroup, opens that very device for the mount.
        message = here.cli(cli).fails(
            "run", "a", "--rootfs", root, "--", "sh", "-c", script, status=2
        )
        assert "/dev/fuse: Operation not permitted" in message


@pytest.mark.skipif(IS_UNIFIED, reason="this needs a machine with both versions")
def test_a_snapshot_moves_between_the_versions(cli, rootfs):
    with worker(1, cli) as one, worker(2, cli) as two:
        flags = "--rootfs", rootfs, "--ready", "exec:cat /tmp/up", "--detach"
        one.cli(cli)("run", "app", *flags, "--", *holding(1))
        done = two.cli(cli)("--json", "restore", "app", "--detach")
        assert f"holds {HELD[1]} open, which this worker's cgroups lack" in done.stderr
        check_view((moved := json.loads(done.stdout))["pid"], 2)
        two.cli(cli)("checkpoint", "back", "--container", moved["replica"])
        check_view(pid := one.cli(cli).json("restore", "back", "--detach")["pid"], 1)
        assert seen_by(pid, HELD[1]).split()[0] == "1"


def test_each_replica_finds_the_limits_of_its_own_caller(cli, rootfs):
    names = ["memory.max", "cpu.max"]
    if not IS_UNIFIED:
        names = ["memory/memory.limit_in_bytes", "cpu/cpu.cfs_quota_us"]
    flags = "--rootfs", rootfs, "--ready", "exec:cat /tmp/up", "--detach"
    for memory, quota, is_restored in ((1 << 30, 150_000, False), (1 << 29, 170_000, True)):
        with worker(VERSIONS[0], cli) as here:
            if IS_UNIFIED:
                here.limit(memory_max=memory, cpu_max=quota)
            else:
                here.limit(memory_limit_in_bytes=memory, cpu_cfs_quota_us=quota)
            replica = here.cli(cli).json("run", "app", *flags, "--", *holding(VERSIONS[0]))
            found = [int(seen_by(replica["pid"], f"{ROOT}/{name}").split()[0]) for name in names]
            assert (found, replica["restored"]) == ([memory, quota], is_restored)


def test_a_cgroup_that_allows_no_children_is_named(cli, rootfs):
    with worker(2, cli) as here:
        (here.counted / "caller/cgroup.max.depth").write_text("0")
        message = here.cli(cli).fails("run", "app", "--rootfs", rootfs, "--", "ls", status=125)
        assert f"can't make a cgroup for the container in {here.inner[0]}" in message


def test_a_gvisor_sandbox_stays_in_the_callers_cgroup(cli, rootfs):
    with worker(2, cli) as here:
        flags = "--rootfs", rootfs, "--runtime", "runsc", "--ready", "exec:true", "--detach"
        for is_restored in (False, True):
            replica = here.cli(cli).json("run", "app", *flags, "--", "sleep", "600")
            assert replica["restored"] == is_restored
            assert cgroup_of(replica["pid"], here.counted) == here.counted / "caller"


@pytest.mark.parametrize("version", VERSIONS)
def test_a_volume_can_take_the_place_of_the_cgroups(cli, rootfs, version):
    with worker(version, cli) as here:
        volume = "--volume", f"{ROOT}:{ROOT}:ro"
        listed = here.cli(cli)("run", "app", "--rootfs", rootfs, *volume, "--", "ls", ROOT).stdout
        assert ("pids" if version == 1 else "cgroup.procs") in listed.split()
        assert "container" not in listed.split()


@pytest.mark.parametrize("has_namespace", [False, True])
@pytest.mark.parametrize("version", VERSIONS)
def test_an_engines_container_sees_after_a_restore_what_it_saw_cold(
    cli, rootfs, tmp_path, version, has_namespace
):
    """The configuration is like containerd's, and each container has a cgroup of its own."""
    with worker(version, cli) as here:
        # These namespaces make the test's cgroups the root, so that runc changes no others.
        joins = "".join(f"echo $$ > {folder}/cgroup.procs; " for folder in here.inner)
        binds = "".join(
            f"mount --bind {folder} {ROOT if version == 2 else os.path.join(ROOT, name)}; "
            for folder in here.inner
            for name in [folder.split("/")[4]]
        )
        hide = f"umount {ROOT}/cpuset {ROOT}/unified; " if version == 1 else ""
        script = f"{joins}{binds}{hide}exec unshare --cgroup sh -c 'echo; exec sleep 600'"
        command = [*here.enter, "unshare", "--mount", "sh", "-c", script]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as engine:
            try:
                engine.stdout.readline()
                _cold_and_restored(engine.pid, here, rootfs, tmp_path, has_namespace)
            finally:
                engine.kill()


def _cold_and_restored(engine, here, rootfs, bundle, has_namespace):
    joins = "".join(f"echo $$ > {folder}/caller/cgroup.procs; " for folder in here.folders)
    runc = (
        *("sh", "-c", f'{joins}exec "$@"', "-", "nsenter", "--mount", "--cgroup", f"-t{engine}"),
        *("env", "-C", bundle, "runc", "--root", bundle / "state"),
    )
    subprocess.run(["cp", "-a", rootfs, bundle / "rootfs"], check=True)
    subprocess.run([*runc, "spec"], check=True)
    config = json.loads((bundle / "config.json").read_text())
    config["root"]["readonly"] = False
    config["process"] |= {"terminal": False, "args": holding(here.version)}
    kinds = ["pid", "mount", "ipc", "uts", *(["cgroup"] if has_namespace else [])]
    config["linux"]["namespaces"] = [{"type": kind} for kind in kinds]
    runccriu.configure(config, str(bundle), "leave-stopped")

    def start(name, *arguments, launcher=()):
        config["linux"]["cgroupsPath"] = f"/pods/{name}"
        (bundle / "config.json").write_text(json.dumps(config))
        environment = os.environ | {"PATH": runccriu._with_criu(str(bundle), [], launcher)}
        subprocess.run([*runc, *arguments, "--detach", name], check=True, env=environment, **QUIET)
        return json.loads(subprocess.check_output([*runc, "state", name]))["pid"], environment

    def view(name):
        command = [*runc, "exec", name, "cat", "/proc/self/cgroup", "/proc/self/mountinfo"]
        rows = subprocess.check_output(command, text=True).replace(name, "NAME").splitlines()
        return sorted(
            [row] if " " not in row else [*row.split()[3:5], row.split()[5][:2], row.split()[-3]]
            for row in rows
            if " " not in row or ROOT in row
        )

    try:
        _, environment = start("first", "run")
        until((bundle / "rootfs/tmp/up").exists)
        cold, folder = view("first"), str(bundle / "images")
        subprocess.run(
            [*runc, "checkpoint", "--image-path", folder, "first"], env=environment, check=True
        )
        replica = SimpleNamespace(images=folder, inside=SimpleNamespace(guard=engine))
        launcher = cgroupview.adapt(replica, config, images.files(folder))
        pid, _ = start("second", "restore", "--image-path", folder, launcher=launcher)
        assert view("second") == cold
        own = cgroup_of(pid, here.counted)
        assert own == here.counted / "caller/pods/second"
        if has_namespace or here.version == 1:
            assert os.path.samefile(f"/proc/{pid}/fd/7", own / "cgroup.procs")
    finally:
        for name in ("first", "second"):
            subprocess.run([*runc, "delete", "--force", name], **QUIET)
