"""What a restored container sees of its cgroups: /sys/fs/cgroup and its cgroup namespace.

runc puts a restored container into its new cgroups, but CRIU is told to leave cgroups alone, or it
would bring back the old ones. It then makes no cgroup namespace, and the mounts show the cgroups of
runc's caller, or the whole hierarchy. So this module replaces the cgroup mounts in the staged
images with bind mounts of the container's new cgroups, laid out as runc would on this worker. That
also lets a snapshot move between cgroup v1 and v2. `cgrouplauncher` does the rest.
"""

import itertools
import logging
import os
import stat
import sys
from collections.abc import Iterator

from snapfs.restore.criu import images
from snapfs.restore.criu.fields import CoreEntry, FdTypes, PstreeEntry, RegFileEntry
from snapfs.restore.criu.protobuf import Change, Message, encode
from snapfs.restore.description import Json
from snapfs.restore.linux import cgroups, syscalls
from snapfs.restore.linux.mounttable import MountEntry
from snapfs.restore.replica import Replica

log = logging.getLogger(__name__)

_ROOT = os.fsencode(cgroups.ROOT)
_LAUNCHER = os.path.join(os.path.dirname(__file__), "cgrouplauncher.py")
_MS_RDONLY, _MS_RELATIME = 0x1, 0x200000
_FLAGS = syscalls.MS_NOSUID | syscalls.MS_NODEV | syscalls.MS_NOEXEC | _MS_RELATIME
# The mounts that are added get their ids from here on, and the low bits as their minor device
# numbers. Both are far above any that the kernel hands out.
_FIRST_ID, _MINOR = 0x7FFF0000, 0xFFFFF
_FILE_MNT_ID = 7  # The field of a `RegFileEntry` that names the file's mount.
_THREAD_CG_SET = 16  # The field of a `ThreadCoreEntry` that names the thread's cgroups.
_TMPFS, _CGROUP, _CGROUP2 = 5, 12, 23  # Values of `MntEntry.FSTYPE`.
_HEADER_SIZE = 8


class MntEntry:
    """The fields of one mount, in mountpoints-N.img."""

    FSTYPE, MNT_ID, ROOT_DEV, PARENT_MNT_ID, FLAGS, ROOT, MOUNTPOINT, SOURCE, OPTIONS = range(1, 10)
    SB_FLAGS = 17
    EXT_KEY = 18  # The name under which CRIU is given the source of a bind mount.


def adapt(
    replica: Replica, config: Json, files: list[images.OpenFile], limits: str | None = None
) -> list[str]:
    """Edit the staged images, and return the command through which CRIU must be started, if any.

    `files` are the dump's open files. `limits` is the folder of a cgroup of version 2, which is
    mounted on top of the container's own.
    """
    has_namespace = any(item["type"] == "cgroup" for item in config["linux"].get("namespaces", ()))
    options = []
    if has_namespace:
        options.append("--namespace")
        _keep_threads_together(replica.images)
    if mount := _only_mount(config):
        found = cgroups.hierarchies(viewer := replica.inside.guard or "self")
        if not cgroups.is_unified(found):
            found = [hierarchy for hierarchy in found if hierarchy.type == "cgroup"]
            limits = None
        is_read_only = "ro" in (mount.get("options") or ()) or cgroups.ROOT in (
            config["linux"].get("readonlyPaths") or ()
        )
        view = _View(replica.images, found, bool(limits), _FLAGS | is_read_only * _MS_RDONLY)
        view.replace_mounts()
        if any(map(_is_cgroup_file, files)):
            view.reopen_files(limits and f"/proc/{viewer}/root{limits}")
        for hierarchy in found:
            if hierarchy.type == "cgroup":
                options += ["--own", _key(hierarchy), hierarchy.options, hierarchy.root]
            elif has_namespace:
                options += ["--own", _key(hierarchy), "", hierarchy.root]
            else:  # As under runc, such a container sees the whole hierarchy.
                options += ["--fixed", _key(hierarchy)]
            options.append(hierarchy.path)
        if limits:
            options += ["--fixed", "limits", limits]
    return [sys.executable, "-IS", _LAUNCHER, *options, "--"] if options else []


def _keep_threads_together(folder: str) -> None:
    """Let every thread stay in the cgroups of its process.

    In a cgroup namespace, CRIU 4.2 records a different set of cgroups for each thread of a child
    process. It then tries to move those threads, even if told to leave cgroups alone, and fails.
    """
    for process in images.optional(folder, "pstree")[1:]:
        for thread in process.numbers(PstreeEntry.THREADS)[1:]:
            with images.reading(folder, name := f"core-{thread}.img") as data:
                core, _ = images.entry_at(data, images.first_entry("core", data))
                edited = core.message(CoreEntry.THREAD_CORE).edited({_THREAD_CG_SET: None})
            images.write(folder, name, "core", [core.edited({CoreEntry.THREAD_CORE: edited})])


def _only_mount(config: Json) -> Json | None:
    """Return the mount of type "cgroup", unless other mounts share its place, such as a volume."""
    there = [m for m in config["mounts"] if _is_within(os.fsencode(m["destination"]))]
    return there[0] if [mount.get("type") for mount in there] == ["cgroup"] else None


class _View:
    """The mounts that a container is to have at /sys/fs/cgroup, for the images in `folder`."""

    def __init__(self, folder: str, found: list[MountEntry], has_limits: bool, flags: int) -> None:
        self._folder, self._found, self._has_limits, self._flags = folder, found, has_limits, flags
        self._paths = {os.fsencode(hierarchy.path) for hierarchy in found}
        self._ids = itertools.count(_FIRST_ID)

    def replace_mounts(self) -> None:
        for name in os.listdir(self._folder):
            if name.startswith("mountpoints-"):
                self._replace_in(name)

    def _replace_in(self, name: str) -> None:
        entries, at = [], _HEADER_SIZE
        with images.reading(self._folder, name) as data:
            while at < len(data):
                entry, at = images.entry_at(data, at)
                entries.append(entry)
            if not (old := [entry for entry in entries if _is_within(_path(entry))]):
                return
            edited = [*(entry.raw for entry in entries if entry not in old), *self._new(old)]
        with open(os.path.join(self._folder, name), "wb") as file:
            file.write(data[:_HEADER_SIZE])
            file.writelines(len(raw).to_bytes(4, "little") + raw for raw in edited)

    def reopen_files(self, limits: str | None) -> None:
        """Point open files at the new mounts. A Go program keeps its CPU quota open."""

        def reopened(file: images.OpenFile) -> images.OpenFile:
            changes: dict[int, Change] = dict.fromkeys(
                (_FILE_MNT_ID, RegFileEntry.SIZE, RegFileEntry.MODE)
            )
            if not self._has(path := file.path or b"", limits):
                log.warning(
                    "the workload holds %s open, which this worker's cgroups lack, so it reads "
                    "nothing there. To let it find its limits, take the snapshot on such a worker.",
                    os.fsdecode(path),
                )
                is_folder = stat.S_ISDIR(file.details.number(RegFileEntry.MODE))
                changes[RegFileEntry.NAME] = _ROOT if is_folder else b"/dev/null"
                changes[RegFileEntry.POS] = 0
            return file.edited(changes)

        staged = images.files(self._folder)  # Other edits have changed the image since the start.
        images.write_files(self._folder, (reopened(f) if _is_cgroup_file(f) else f for f in staged))

    def _has(self, path: bytes, limits: str | None) -> bool:
        """Tell whether a path will exist. The container's own cgroups don't exist yet."""
        inner = os.path.relpath(path, _ROOT)
        if limits:
            return os.path.exists(os.path.join(os.fsencode(limits), inner))
        if _ROOT in self._paths:
            return b"/" not in inner and (b"." in inner or path == _ROOT)
        return bool({path, os.path.dirname(path)} & self._paths) or path == _ROOT

    def _new(self, old: list[Message]) -> Iterator[bytes]:
        ids = {entry.number(MntEntry.MNT_ID) for entry in old}
        lowest = next((e for e in old if e.number(MntEntry.PARENT_MNT_ID) not in ids), old[0])
        parent = lowest.number(MntEntry.PARENT_MNT_ID)
        if _ROOT not in self._paths:
            # In version 1, the hierarchies are mounted in the folders of a tmpfs.
            if {_path(entry) for entry in old} != {_ROOT, *self._paths}:
                lowest = self._entry(_TMPFS, parent, cgroups.ROOT, "mode=755")
                self._write_tmpfs(lowest.number(MntEntry.ROOT_DEV))
            yield lowest.raw
            parent = lowest.number(MntEntry.MNT_ID)
        for hierarchy in self._found:
            kind = _CGROUP if hierarchy.type == "cgroup" else _CGROUP2
            entry = self._entry(kind, parent, hierarchy.path, key=_key(hierarchy))
            yield entry.raw
            if self._has_limits:
                yield self._entry(
                    kind, entry.number(MntEntry.MNT_ID), cgroups.ROOT, key="limits"
                ).raw

    def _entry(
        self, kind: int, parent: int, path: str, options: str = "", key: str = ""
    ) -> Message:
        number = next(self._ids)
        fields: dict[int, int | bytes] = {
            MntEntry.FSTYPE: kind,
            MntEntry.MNT_ID: number,
            MntEntry.ROOT_DEV: number & _MINOR,
            MntEntry.PARENT_MNT_ID: parent,
            MntEntry.FLAGS: self._flags,
            MntEntry.ROOT: b"/",
            MntEntry.MOUNTPOINT: os.fsencode(path),
            MntEntry.SOURCE: b"cgroup" if key else b"tmpfs",
            MntEntry.OPTIONS: options.encode(),
            MntEntry.SB_FLAGS: 0,
        }
        return Message(encode(fields | ({MntEntry.EXT_KEY: os.fsencode(key)} if key else {})))

    def _write_tmpfs(self, device: int) -> None:
        """Write a tmpfs's content: a folder for each hierarchy, and links to shared ones."""
        import tarfile  # Only a snapshot from a worker with other hierarchies needs this.

        with tarfile.open(
            os.path.join(self._folder, f"tmpfs-dev-{device}.tar.gz.img"), "w:gz"
        ) as tar:
            for hierarchy in self._found:
                folder = os.path.basename(hierarchy.path)
                for name in dict.fromkeys([folder, *folder.split(",")]):
                    member = tarfile.TarInfo(name)
                    member.type, member.mode = tarfile.DIRTYPE, 0o755
                    if name != folder:
                        member.type, member.linkname = tarfile.SYMTYPE, folder
                    tar.addfile(member)


def _key(hierarchy: MountEntry) -> str:
    """Return a name for an external mount. Those of runc's own start with a slash."""
    return f"cgroup-{os.path.basename(hierarchy.path)}"


def _path(entry: Message) -> bytes:
    return entry.text(MntEntry.MOUNTPOINT)


def _is_within(path: bytes) -> bool:
    return (path + b"/").startswith(_ROOT + b"/")


def _is_cgroup_file(file: images.OpenFile) -> bool:
    return file.type == FdTypes.REG and _is_within(file.path or b"")
