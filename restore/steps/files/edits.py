"""Changing how CRIU's images say that files are to be opened."""

import os
from collections.abc import Collection, Mapping

from snapfs.restore.criu import images
from snapfs.restore.criu.fields import FdTypes, RegFileEntry
from snapfs.restore.criu.images import OpenFile


def apply(folder: str, *, moved: Mapping[str, str], appended: Collection[str] = ()) -> None:
    """Give files the new paths in `moved`, and make each write to `appended` go to the end."""

    def edited(file: OpenFile) -> OpenFile:
        path = os.fsdecode(file.path or b"") if file.type == FdTypes.REG else ""
        if path in moved:
            return file.edited({RegFileEntry.NAME: os.fsencode(moved[path])})
        if path not in appended:
            return file
        flags = file.details.number(RegFileEntry.FLAGS)
        flags |= 0 if flags & os.O_ACCMODE == os.O_RDONLY else os.O_APPEND
        # CRIU checks the size and the mode only if the image states them.
        changes = {RegFileEntry.FLAGS: flags, RegFileEntry.SIZE: None, RegFileEntry.MODE: None}
        return file.edited(changes)

    if moved or appended:
        images.write_files(folder, map(edited, images.files(folder)))
