"""The layers of this node: a record for each in a database, and a folder for each local one.

A record is written after its folder is made, and deleted before its folder is. So a crash leaves at
most a folder without a record, which `sweep` removes.
"""

import fcntl
import logging
import os
import sqlite3
import stat
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from enum import IntEnum
from typing import Any

import msgspec

from snapfs.errors import NotFoundError, SnapfsError
from snapfs.restore.errors import RestoreError
from snapfs.restore.linux import deadlines

log = logging.getLogger(__name__)

# `recovery` tells by these words that containerd has a record which the snapshotter lacks.
NO_LAYER = "snapfs has no layer"


class ExistsError(SnapfsError):
    """A layer has this name already."""


class StateError(SnapfsError):
    """The layer is not in a state that allows this call."""


class LayerKind(IntEnum):
    """These are containerd's numbers."""

    VIEW = 1
    ACTIVE = 2
    COMMITTED = 3


class NodeLayer(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    parent: str
    kind: LayerKind
    labels: dict[str, str]
    number: int = 0  # The name of its folder.
    created: int = 0  # In nanoseconds since 1970, like `updated`.
    updated: int = 0
    chain: str = ""  # Set only if containerd has verified the content, or the store holds it.
    lazy: str = ""  # The id of the snapshot that stands for this layer and all below it.
    boot: str = ""  # The id of the boot during which a local layer was committed.
    unpublished: bool = False
    usage: tuple[int, int] | None = None  # Bytes and inodes, once they can't change.

    def changed(self, **fields: Any) -> "NodeLayer":
        return msgspec.structs.replace(self, **fields)


class Layers:
    """Safe to use from many threads. Only one process may have a folder open."""

    def __init__(self, folder: str) -> None:
        self.root = os.path.join(folder, "layers")
        self._path = os.path.join(folder, "layers.db")
        self._lock = threading.RLock()
        self._sweeping = threading.Lock()
        os.makedirs(self.root, 0o700, exist_ok=True)
        with self._explained():
            self._db = sqlite3.connect(self._path, check_same_thread=False, isolation_level=None)
            self._db.executescript(
                "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL;"
                "CREATE TABLE IF NOT EXISTS layers (number INTEGER PRIMARY KEY, record BLOB)"
            )
            rows = self._db.execute("SELECT record FROM layers ORDER BY number")
            found = [msgspec.json.decode(record, type=NodeLayer) for (record,) in rows]
        self._layers = {layer.name: layer for layer in found}
        self._last = max([0, *self._folders(), *(layer.number for layer in found)])

    def close(self) -> None:
        with self._lock:
            self._db.close()

    def __iter__(self) -> Iterator[NodeLayer]:
        """Yield each layer after its parent."""
        with self._lock:
            return iter(sorted(self._layers.values(), key=lambda layer: layer.number))

    def __getitem__(self, name: str) -> NodeLayer:
        if (layer := self._layers.get(name)) is None:
            raise NotFoundError(
                f"{NO_LAYER} {name!r}. If the state folder was lost, delete this pod."
            )
        return layer

    def folder(self, layer: NodeLayer) -> str:
        return os.path.join(self.root, str(layer.number))

    def files(self, layer: NodeLayer) -> str:
        return os.path.join(self.folder(layer), "fs")

    def below(self, name: str) -> list[NodeLayer]:
        """Return a layer and its ancestors from the top down, as far as the first lazy one."""
        found: list[NodeLayer] = []
        for layer in self._lineage(name):
            found.append(layer)
            if layer.lazy:
                break
        return found

    def lowest_idle(self, name: str) -> NodeLayer | None:
        """Return the lowest lazy layer, of this one and its ancestors, that no container uses."""
        with self._lock:
            mounted = (
                layer for layer in self._layers.values() if layer.kind != LayerKind.COMMITTED
            )
            used = {lower.name for layer in mounted for lower in self._lineage(layer.parent)}
            idle = [one for one in self._lineage(name) if one.lazy and one.name not in used]
        return idle[-1] if idle else None

    def add(self, layer: NodeLayer, fill: Callable[[NodeLayer], None] | None = None) -> NodeLayer:
        """Record a new layer. If it is to have a folder, `fill` makes that folder's content."""
        with self._lock:
            self._require_free(layer.name)
            if layer.parent and self[layer.parent].kind != LayerKind.COMMITTED:
                raise StateError(f"the parent {layer.parent!r} is not committed.")
            self._last += 1
            now = time.time_ns()
            layer = layer.changed(number=self._last, created=now, updated=now)
            if fill:
                os.mkdir(self.folder(layer), 0o700)
                fill(layer)
            return self._write(layer)

    def change(self, key: str, **fields: Any) -> NodeLayer:
        with self._lock:
            layer = self[key].changed(**fields)
            if layer.name != key:
                self._require_free(layer.name)
            self._write(layer)
            if layer.name != key:
                del self._layers[key]
            return layer

    def remove(self, name: str) -> None:
        """Delete a record. Its folder stays until the next `sweep`."""
        with self._lock, self._explained():
            layer = self[name]
            if any(other.parent == name for other in self._layers.values()):
                raise StateError(f"the layer {name!r} can't be removed while others lie on it.")
            self._db.execute("DELETE FROM layers WHERE number = ?", (layer.number,))
            del self._layers[name]

    def sweep(self) -> None:
        """Remove the folders that have no record, except any that a publisher is `holding`."""
        with self._sweeping:
            with self._lock:
                unused = self._folders() - {layer.number for layer in self._layers.values()}
            for number in unused:
                # The new name keeps a publisher from reading a folder that is half gone.
                trash = os.path.join(self.root, f"{number}.removed")
                with suppress(BlockingIOError), _locked(f"{self.root}/{number}", fcntl.LOCK_NB):
                    os.rename(f"{self.root}/{number}", trash)
            for name in os.listdir(self.root):
                if name.endswith(".removed"):
                    _remove_tree(os.path.join(self.root, name))

    def _lineage(self, name: str) -> Iterator[NodeLayer]:
        while name:
            yield (layer := self[name])
            name = layer.parent

    def _folders(self) -> set[int]:
        return {int(name) for name in os.listdir(self.root) if name.isdecimal()}

    def _require_free(self, name: str) -> None:
        if name in self._layers:
            raise ExistsError(f"snapfs has a layer {name!r} already.")

    def _write(self, layer: NodeLayer) -> NodeLayer:
        with self._explained():
            row = layer.number, msgspec.json.encode(layer)
            self._db.execute("INSERT OR REPLACE INTO layers VALUES (?, ?)", row)
        self._layers[layer.name] = layer
        return layer

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, msgspec.DecodeError) as error:
            raise SnapfsError(
                f"can't use {self._path}: {error}. Check that its disk has room. If it is damaged, "
                "remove the node's pods and images, and then this file."
            ) from error


@contextmanager
def holding(folder: str) -> Iterator[None]:
    """Keep a layer's folder from being swept, from any process. Raise OSError if it has been."""
    with _locked(folder):
        os.stat(folder)
        yield


def disk_usage(folder: str) -> tuple[int, int]:
    """Count the bytes and inodes below a folder, which a container may be changing."""
    size, seen, waiting = 0, set[int](), [folder]
    with suppress(OSError):
        size += os.lstat(folder).st_blocks * 512
    while waiting:
        with suppress(OSError), os.scandir(waiting.pop()) as entries:
            for entry in entries:
                with suppress(OSError):
                    found = entry.stat(follow_symlinks=False)
                    size += 0 if found.st_ino in seen else found.st_blocks * 512
                    seen.add(found.st_ino)
                    if stat.S_ISDIR(found.st_mode):
                        waiting.append(entry.path)
    return size, len(seen) + 1


@contextmanager
def _locked(folder: str, flags: int = 0) -> Iterator[None]:
    fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | flags)
        yield
    finally:
        os.close(fd)


def _remove_tree(path: str) -> None:
    """A container can nest folders more deeply than `shutil.rmtree` can follow, and `rm` can."""
    try:
        problem = deadlines.run(["rm", "-rf", "--", path]).stderr.strip()
    except (OSError, RestoreError) as error:
        problem = str(error)
    if problem:
        log.warning("can't remove %s, and will try again: %s", path, problem[:300])
