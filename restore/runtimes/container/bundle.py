"""The OCI bundle: a root filesystem and a configuration, in the replica's folder.

    changes/upper/       what the container writes
    run/                 a tmpfs, so that variables never reach a disk
    run/snapshot/        the lazy mount of the snapshot
    run/rootfs/          the overlay of the two

All of it is mounted in the replica's own mount namespace, and can't outlive it.
"""

import copy
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol

from msgspec.structs import replace

from snapfs.restore.description import ContainerSettings, ImageSettings, Json
from snapfs.restore.dump import Dump
from snapfs.restore.errors import RestoreError
from snapfs.restore.linux import deadlines, syscalls
from snapfs.restore.registry import RegistryEntry
from snapfs.restore.replica import Replica
from snapfs.restore.runtimes.container import added, labels, names, spec, volumes

if TYPE_CHECKING:
    from snapfs.restore.gpuchoice import GpuChoice

# With the first three features off, the upper folder holds each changed file in full and under its
# own name, so a checkpoint can read it from there. "volatile" skips syncs, which is safe because
# the folder is not used again after a crash. "xino" stays off, because it gives the image's files
# inode numbers over 2^63, which JavaScript rounds and a 32-bit `stat` refuses.
OVERLAY_OPTIONS = "redirect_dir=off,metacopy=off,index=off,volatile"
MNT_DETACH = 2


class Rootfs(Protocol):
    """What containers need from a snapshot beyond `Source`."""

    def mount(self, source: Any, path: str) -> AbstractContextManager[None]:
        """Mount the whole snapshot at `path`, so that other processes can read it."""

    def attributes(self, source: Any) -> tuple[int, int, int] | None:
        """Return the mode, owner and group of `rootfs/`, or None if there is none."""

    def read(self, source: Any, path: str) -> bytes:
        """Return the content of a small file in `rootfs/`, or empty bytes if it is missing."""

    def overlaid(self, entry: RegistryEntry, upper: str) -> AbstractContextManager[Any]:
        """Return a tree for `Dump.trees`: the replica's `rootfs/` plus the changes in `upper`."""

    def scanned(
        self, root: str, changing: Collection[int], stored: Callable[[], str | None]
    ) -> AbstractContextManager[Any]:
        """Return a tree of the folder `root` that reads only files changed since its checkpoint.

        Files whose inodes are in `changing` are always read. When the `with` block ends, `stored`
        is called to get the new snapshot's id.
        """


class Bundle:
    def __init__(self, folder: str) -> None:
        self.folder = folder
        self.path = os.path.join(folder, "run")
        self.snapshot = os.path.join(self.path, "snapshot")
        self.root = os.path.join(self.path, "rootfs")
        self.state = os.path.join(self.path, "state")  # The runtime keeps its own state here.
        self.config: Json = {}

    def configure(self, replica: Replica, rootfs: Rootfs) -> ContainerSettings:
        """Build the configuration. Record and return the settings that a checkpoint must store."""
        plan = replica.plan
        if rootfs.attributes(replica.source) is None:
            raise RestoreError(f"{plan.ref} has no root filesystem. Publish one with --rootfs.")
        kept = _restored_settings(replica) if plan.is_restore else _new_settings(replica, rootfs)
        self.config = config = copy.deepcopy(kept.spec)
        config["root"]["path"] = self.root
        config["linux"]["resources"] = {"devices": [{"allow": False, "access": "rwm"}]}
        process = config["process"]
        if plan.is_restore:
            labels.drop_missing(process)
        else:
            process["env"] = spec.with_variables(process["env"], plan.start_env)

        os.mkdir(self.path, 0o700)
        syscalls.mount(
            "snapfs", self.path, "tmpfs", syscalls.MS_NOSUID | syscalls.MS_NODEV, "mode=700"
        )
        # Detaching the tmpfs also unmounts everything below it, so that removing the replica's
        # folder can't delete files in a volume.
        replica.cleanup.callback(syscalls.libc.umount2, os.fsencode(self.path), MNT_DETACH)
        mounts = volumes.mounts(kept.volumes)
        if kept.host_names:
            config["mounts"] += self._name_files(replica, [m["destination"] for m in mounts])
        config["mounts"] += mounts
        if replica.gpus:
            self._add_gpus(kept, replica.gpus)
        replica.entry.notes.container = kept
        return kept

    def mount(self, replica: Replica, rootfs: Rootfs) -> None:
        attributes = rootfs.attributes(replica.source)
        assert attributes is not None
        for path in (self.snapshot, self.root):
            os.mkdir(path)
        replica.cleanup.callback(shutil.rmtree, f"{self.folder}/changes", ignore_errors=True)
        replica.cleanup.enter_context(rootfs.mount(replica.source, self.snapshot))
        # The kernel refuses an upper folder on overlayfs or NFS, and the state folder may be on
        # either. If the first mount fails, the second one puts the upper folder in the tmpfs.
        for place in ("changes", "run/changes"):
            upper = os.path.join(self.folder, place, "upper")
            os.makedirs(upper)
            os.mkdir(os.path.join(self.folder, place, "work"))
            added.copy(replica.plan.added_files, upper)
            os.chown(upper, *attributes[1:])
            os.chmod(upper, attributes[0])
            # A child process mounts the overlay, because this process is the FUSE server of the
            # lower folder. The paths are relative so that they need no quoting.
            layers = f"lowerdir=run/snapshot/rootfs,upperdir={place}/upper,workdir={place}/work"
            options = f"nodev,{layers},{OVERLAY_OPTIONS}"
            command = ["mount", "-n", "-t", "overlay", "-o", options, "snapfs", "run/rootfs"]
            done = deadlines.run(command, cwd=self.folder, wait=replica.wait)
            if done.returncode == 0:
                replica.entry.notes.upper = upper
                return
        cause = done.stderr.strip().partition("\n")[0]
        raise RestoreError(
            f"can't mount the overlay ({cause}). It needs Linux 5.10 with overlayfs."
        )

    def write(self) -> None:
        with open(os.path.join(self.path, "config.json"), "w", encoding="ascii") as file:
            json.dump(self.config, file)

    def _name_files(self, replica: Replica, taken: Collection[str]) -> Iterator[Json]:
        """Yield mounts of `hosts` and `resolv.conf`, except where a volume has `taken` the path."""
        # gVisor's sandbox has only loopback, so no choice of a name server would help it.
        viewer = replica.inside.guard if replica.entry.runtime == "runc" else "self"
        for name, content in (("hosts", names.hosts), ("resolv.conf", names.resolver)):
            if f"/etc/{name}" not in taken:
                with open(path := os.path.join(self.path, name), "wb") as file:
                    os.fchmod(file.fileno(), 0o644)
                    file.write(content(f"/proc/{viewer}/ns/net"))
                yield spec.bind(path, f"/etc/{name}")

    def _add_gpus(self, kept: ContainerSettings, choice: "GpuChoice") -> None:
        # This is imported here so that a start without GPUs doesn't pay for it.
        from snapfs.restore.runtimes.container import gpus

        before = len(self.config["mounts"])
        gpus.add(self.config, choice)
        files = [mount["destination"] for mount in self.config["mounts"][before:]]
        if kept.driver_files is None:
            kept.driver_files = files
        if missing := [path for path in kept.driver_files if path not in files]:
            raise RestoreError(
                f"the snapshot uses the GPU driver's {missing[0]}, which this worker doesn't "
                "provide. Restore it on a worker with the same driver, installed in the same way."
            )
        kept.gpus = choice.wanted


def _new_settings(replica: Replica, rootfs: Rootfs) -> ContainerSettings:
    plan, read = replica.plan, partial(rootfs.read, replica.source)
    image = replica.description.image or ImageSettings()
    config = spec.from_image(image, plan.command or (), read, plan.user, plan.workdir)
    if plan.is_served:
        process = config["process"]
        search_path = (spec.variables(process["env"]) | plan.start_env)["PATH"]
        process["args"][0] = spec.python_name(search_path, read)
    if plan.seccomp:
        config["linux"]["seccomp"] = plan.seccomp
    by_target = {volume.target: volume for volume in plan.volumes}
    if plan.runtime == "runc":  # gVisor has a kernel of its own, whose cgroups limit nothing.
        spec.show_cgroups(config, list(by_target))
    return ContainerSettings(spec=config, volumes=list(by_target.values()), host_names=True)


def _restored_settings(replica: Replica) -> ContainerSettings:
    if (stored := replica.description.container) is None:
        raise RestoreError("the snapshot's description is damaged: it has no container settings.")
    moved = volumes.moved(stored.volumes, replica.plan.volumes)
    if replica.plan.gpus and not stored.gpus:
        raise RestoreError(
            "the snapshot was taken without GPUs, and a restore can't add any. "
            "Leave out --gpus, or start it with `snapfs run --gpus`."
        )
    # The stored configuration is filtered again, so that a forged snapshot can't add a hook that
    # would run on the host.
    return replace(stored, spec=spec.portable(stored.spec), volumes=moved)


def add_rootfs(dump: Dump, rootfs: Rootfs) -> None:
    """Add a frozen replica's root filesystem and settings to its checkpoint."""
    entry = dump.entry
    assert entry and entry.notes.upper
    dump.description.image = entry.description.image or ImageSettings()
    dump.description.container = entry.notes.container
    upper = entry.notes.upper
    in_memory = upper.startswith(Bundle(entry.folder).path)
    if in_memory or dump.leave_running:
        # The upper folder is copied so that the container can keep running during the upload. The
        # copy goes to the same kind of filesystem as the original, so that it can hold the same
        # files.
        kept = tempfile.mkdtemp(prefix="snapfs-", dir="/dev/shm" if in_memory else dump.folder)
        dump.cleanup.callback(shutil.rmtree, kept, ignore_errors=True)
        source = f"/proc/{dump.inside.guard}/root{upper}/."
        command = ["cp", "--archive", "--preserve=xattr", "--reflink=auto", source, upper := kept]
        done = deadlines.run(command)
        if done.returncode:
            cause = done.stderr.strip().partition("\n")[0]
            raise RestoreError(f"can't copy what the container wrote: {cause}")
    dump.trees[b"rootfs"] = dump.cleanup.enter_context(rootfs.overlaid(entry, upper))
