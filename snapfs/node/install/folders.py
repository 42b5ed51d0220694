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
    edited: str = ""  # The file of containerd's that has the handler.
    owned: list[str] = []  # Folders that held nothing before snapfs, so all in them is snapfs's.
    created: list[str] = []  # Folders that didn't exist. They are removed if they are empty.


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
            self.claim(self.root)
        except msgspec.DecodeError as error:
            raise SnapfsError(f"{self.root / _RECORD} is damaged: {error}.") from None

    def claim(self, folder: Path) -> None:
        """Create a folder for snapfs's own files. One that already has files is never emptied."""
        if str(folder) not in self.record.owned and not _content(folder):
            self.record.owned.append(str(folder))
        self.create(folder, 0o700)

    def create(self, folder: Path, mode: int = 0o755) -> None:
        missing = [str(path) for path in (folder, *folder.parents) if not path.exists()]
        self.record.created = sorted({*self.record.created, *missing})
        folder.mkdir(mode, parents=True, exist_ok=True)
        self.save()

    def save(self) -> None:
        files.write(self.root / _RECORD, msgspec.json.encode(self.record))

    def mounts(self) -> list[str]:
        """Return the mounts inside snapfs's folders."""
        owned = {Path(name).resolve() for name in self.record.owned}
        return [m.path for m in mounttable.mounts() if owned.intersection(Path(m.path).parents)]

    def remove(self) -> None:
        if self.record.state and self.record.state not in self.record.owned:
            log.warning("%s stays, because it had files before snapfs", self.record.state)
        # The record goes last, so that a removal that is cut short can be repeated.
        paths = [path for name in self.record.owned for path in _content(Path(name))]
        for path in sorted(paths, key=lambda path: path == self.root / _RECORD):
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            else:
                path.unlink(missing_ok=True)
        for name in reversed(self.record.created):
            with suppress(OSError):
                os.rmdir(name)


def _content(folder: Path) -> list[Path]:
    found = folder.iterdir() if folder.exists() else ()
    return [path for path in found if path.name != "lost+found"]
