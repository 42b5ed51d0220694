"""Changing how CRIU's images say that files are to be opened."""

import os
from collections.abc import Collection, Mapping

from snapfs.restore.criu import images
from snapfs.restore.criu.fields import FdTypes, FileEntry, RegFileEntry
from snapfs.restore.criu.images import OpenFile
from snapfs.restore.criu.protobuf import encode


def apply(folder: str, *, moved: Mapping[str, str], appended: Collection[str] = ()) -> None:
    """Give files the new paths in `moved`, and make each write to `appended` go to the end."""

    def edited(file: OpenFile) -> bytes:
        path = os.fsdecode(file.path or b"") if file.type == FdTypes.REG else ""
        if path in moved:  # In protobuf, the last value of a field counts.
            details = file.details.raw + encode({RegFileEntry.NAME: os.fsencode(moved[path])})
        elif path in appended:
            fields, flags = dict(file.details.fields), file.details.number(RegFileEntry.FLAGS)
            if flags & os.O_ACCMODE != os.O_RDONLY:
                fields[RegFileEntry.FLAGS] = flags | os.O_APPEND
            fields.pop(RegFileEntry.SIZE, None)  # CRIU checks only what the image states.
            fields.pop(RegFileEntry.MODE, None)
            details = encode(fields)
        else:
            return file.raw
        return encode({FileEntry.TYPE: file.type, FileEntry.ID: file.id, FileEntry.REG: details})

    if moved or appended:
        images.write(folder, "files.img", "files", map(edited, images.files(folder)))
