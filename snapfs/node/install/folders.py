"""The folders that snapfs has on a node, and the record by which they are removed again."""

import logging
import os
import shutil
from contextlib import suppress
from pathlib import Path

import msgspec

from snapfs.errors import SnapfsError
from snapfs.node.install import files
from snapfs.restore.linux import mounttable

log = logging.getLogger(__name__)

_RECORD = "installed.json"


class InstallRecord(msgspec.Struct):
    state: str = ""
    socket: str = ""
    edited: str = ""  # The file of containerd's that has the handler.
    owned: list[str] = []  # Folders that the installer made for snapfs alone. They are deleted.
    foreign: list[str] = []  # Folders that snapfs uses, and that existed before. They stay.
    created: list[str] = []  # Any folders that it made. They are removed if they are empty.


class Installation:
    def __init__(self, root: str) -> None:
        """Open the installation in `root`, or begin one there."""
        self.root = Path(root)
        self.releases = self.root / "releases"
        try:
            self.record = msgspec.json.decode(
                (self.root / _RECORD).read_bytes(), type=InstallRecord
            )
        except FileNotFoundError:
            if _content(self.root):
                raise SnapfsError(
                    f"{root} has files that the chart didn't install. Remove them, or set the "
                    "value paths.root to another folder."
                ) from None
            self.record = InstallRecord()
            self.create(self.root, 0o700)
        except msgspec.DecodeError as error:
            raise SnapfsError(f"{self.root / _RECORD} is damaged: {error}.") from None

    def claim(self, *folders: Path) -> None:
        """Make these the folders for snapfs's data. One that someone else made is never deleted."""
        names = list(map(str, folders))
        for name in set(self.record.owned) - set(names):
            log.warning("snapfs no longer uses %s. Delete it when its old pods have ended.", name)
        owned = self.record.owned
        self.record.owned = [name for name in names if name in owned or not os.path.lexists(name)]
        self.record.foreign = [name for name in names if name not in self.record.owned]
        for folder in folders:
            self.create(folder, 0o700)

    def create(self, folder: Path, mode: int = 0o755) -> None:
        missing = [str(path) for path in (folder, *folder.parents) if not path.exists()]
        self.record.created = sorted({*self.record.created, *missing})
        folder.mkdir(mode, parents=True, exist_ok=True)
        self.save()

    def save(self) -> None:
        files.write(self.root / _RECORD, msgspec.json.encode(self.record))

    def mounts(self) -> list[str]:
        """Return the mounts at and inside the folders that a removal deletes."""
        folders = [folder.resolve() for folder in self._own_folders()]
        paths = (mount.path for mount in mounttable.mounts())
        return [path for path in paths if any(map(Path(path).is_relative_to, folders))]

    def remove(self) -> None:
        for name in self.record.foreign:
            log.warning("%s existed before snapfs, so it stays. Empty it by hand.", name)
        for folder in filter(Path.exists, self._own_folders()):
            shutil.rmtree(folder)
        # The record goes last, so that a removal that is cut short can be repeated.
        (self.root / _RECORD).unlink()
        for name in reversed(self.record.created):
            with suppress(OSError):
                os.rmdir(name)

    def _own_folders(self) -> list[Path]:
        return [*map(Path, self.record.owned), self.root / "bin", self.root / "etc", self.releases]


def _content(folder: Path) -> list[Path]:
    found = folder.iterdir() if folder.exists() else ()
    return [path for path in found if path.name != "lost+found"]
