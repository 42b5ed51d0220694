"""Making the folders that a replica's files need, and giving its lazy files their names.

A workload may open a mapped file again by its name. So where the file's folder is missing, an empty
one is made on the host, and the replica gets an overlay there. The host's folder is its upper
layer, so whatever the workload writes reaches the host. The snapshot's folder is its lower layer.
"""

import os
import re
import stat
from collections.abc import Collection, Iterable
from contextlib import suppress
from functools import partial

from snapfs.restore import registry
from snapfs.restore.description import Files
from snapfs.restore.errors import RestoreError
from snapfs.restore.linux import syscalls
from snapfs.restore.registry import RegistryEntry
from snapfs.restore.replica import Replica
from snapfs.restore.steps.files import places

_SPECIAL, _ESCAPE = re.compile(r"[\\,:]"), r"\\\g<0>"  # For a path in an overlay's options.


def make(files: Files, path: str) -> list[str]:
    """Make a folder and those above it as the workload had them. Return the new ones."""
    made, known = [], {folder.path: folder for folder in files.folders}
    for folder in filter(None, map(known.get, places.ancestors(f"{path}/"))):
        try:
            os.mkdir(folder.path, folder.mode)
        except FileExistsError:
            # Anyone can make a folder in /tmp, and could then replace the workload's files.
            is_open = os.stat(os.path.dirname(folder.path)).st_mode & stat.S_ISVTX
            is_private = not folder.mode & 0o077
            if is_open and is_private and os.lstat(folder.path).st_uid != folder.owner[0]:
                raise RestoreError(
                    f"{folder.path} was a private folder of the workload, and belongs to another "
                    "user here. Move it away, or take the snapshot again."
                ) from None
            continue
        os.chown(folder.path, *folder.owner)
        os.chmod(folder.path, folder.mode)
        made.append(folder.path)
    return made


def lend(replica: Replica, files: Files, served: Collection[str], mount: str) -> list[str]:
    """Lay the snapshot's folders under those that the worker lacks, and return them.

    It must be this replica's turn. A library that has been loaded needs no name.
    """
    lent_by_others = _lent_by_others(replica.entry, ended_too=True)
    data = (path for path in served if not places.LIBRARY.search(path))
    writable = [*files.own_folders, *(file.path for file in files.on_host)]
    lent: list[str] = []
    for folder in sorted(set(map(os.path.dirname, data))):
        if places.is_below(folder, lent) or any(places.is_below(p, [folder]) for p in writable):
            continue
        if any(os.path.lexists(path) for path in served if places.is_below(path, [folder])):
            continue  # In the overlay, what the host has would hide the snapshot's file.
        # If this fails, as on a read-only disk or on another overlay, only the names are missing.
        with suppress(OSError):
            if os.path.lexists(folder) and folder not in lent_by_others:
                continue
            shared = lent_by_others.intersection(places.ancestors(f"{folder}/"))
            replica.entry.notes.mountpoints += [*shared, *make(files, folder)]
            # An overlay needs a work folder on the filesystem of its upper layer, but outside it.
            work = os.path.join(os.path.dirname(folder), f".snapfs-{replica.id}-{len(lent)}")
            replica.entry.notes.mountpoints += [work, f"{work}/work"]
            replica.save()
            os.mkdir(work, 0o700)
            layers = {"lowerdir": mount + folder, "upperdir": folder, "workdir": work}
            named = (f"{key}={_SPECIAL.sub(_ESCAPE, path)}" for key, path in layers.items())
            options = ",".join([*named, "index=off", "metacopy=off", "redirect_dir=off"])
            replica.inside.call(partial(syscalls.mount, "snapfs", folder, "overlay", 0, options))
            lent.append(folder)
    return lent


def remove_mountpoints(entry: RegistryEntry) -> None:
    """Remove the empty folders that `lend` made, unless another replica has a mount on them."""
    if entry.notes.mountpoints:
        with registry.turn(entry):
            mountpoints, entry.notes.mountpoints = entry.notes.mountpoints, []
            remove_empty(set(mountpoints) - _lent_by_others(entry, ended_too=False))
            registry.save(entry)


def remove_empty(folders: Iterable[str]) -> None:
    for folder in sorted(folders, reverse=True):
        with suppress(OSError):
            for path in filter(places.is_whiteout, (f"{folder}/{n}" for n in os.listdir(folder))):
                os.unlink(path)
            os.rmdir(folder)


def _lent_by_others(entry: RegistryEntry, *, ended_too: bool) -> set[str]:
    others = registry.others(entry, ended_too=ended_too)
    return {path for other in others for path in other.notes.mountpoints}
