"""A file's content while it is being published."""

from typing import TYPE_CHECKING

from snapfs.chunker.ids import Bytes
from snapfs.format.pack import Chunk
from snapfs.publish.parts import InStore, OnDisk

if TYPE_CHECKING:  # Workers load this module, and need no reader.
    from snapfs.reader import BaseReader


class PendingChunk:
    """A chunk that is being published.

    It has its bytes, or a reader that can fetch them, or a `source` from which a job takes them.
    """

    __slots__ = ("data", "id", "origin", "size", "source")

    def __init__(self, data: Bytes = b"", origin: "tuple[BaseReader, Chunk] | None" = None) -> None:
        self.data = data
        self.origin = origin
        self.source: OnDisk | InStore | None = None
        self.id = origin[1].id if origin else b""
        self.size = origin[1].size if origin else len(data)


class Content:
    """A file's chunks and holes. It may be given to any number of entries, or to none."""

    __slots__ = ("is_complete", "pieces", "placed", "size")

    def __init__(self) -> None:
        self.pieces: list[PendingChunk | int] = []
        self.size = 0
        self.is_complete = True  # False while jobs are still cutting the file.
        self.placed = 0  # The pieces before this one are known to have their places.
