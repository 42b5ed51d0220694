"""Reseeds replicas of a snapshot whose generators were not marked when it was taken.

Such a snapshot comes from an earlier release, or from a plain `criu dump`. Every page reaches a
replica through `Source.open`. So the fork ids are overwritten as the pages are read, and the
restore stays lazy.
"""

import os
from functools import partial
from typing import Any

from snapfs.restore.source import Source, SourceFile, Urgency
from snapfs.restore.steps.reseed.memory import DumpedMemory
from snapfs.restore.steps.reseed.openssl import NO_PID, WORD

_FOLDER = b"memory/"


class MarkingSource:
    """A `Source` that differs from the one that it wraps only in the bytes of its pages files."""

    _source: Source
    _memory: DumpedMemory

    def __init__(self, source: Source) -> None:
        names = [os.fsdecode(name) for name in source.names(b"memory")]
        vars(self).update(_source=source, _memory=DumpedMemory(names, partial(_read, source)))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._source, name)

    def __setattr__(self, name: str, value: Any) -> None:
        # An assignment, such as to `head`, has to reach the wrapped snapshot.
        setattr(self._source, name, value)

    def open(self, path: bytes) -> Any:
        file = self._source.open(path)
        if not path.startswith(_FOLDER + b"pages-"):
            return file
        return _MarkingFile(file, os.fsdecode(path.removeprefix(_FOLDER)), self._memory)


class _MarkingFile:
    """Only named methods are passed on, so that no new kind of read can go unmarked."""

    def __init__(self, file: SourceFile, name: str, memory: DumpedMemory) -> None:
        self._file, self._name, self._memory = file, name, memory
        self.size, self.extents, self.prefetch = file.size, file.extents, file.prefetch
        self.read_into = file.read_into  # It is for GPU state, which holds no generators.

    def read_parts(self, offset: int, size: int, urgency: Urgency) -> list[memoryview]:
        return [self.read(offset, size, urgency)]

    def read(self, offset: int, size: int, urgency: Urgency = "demand") -> memoryview:
        start, end = offset // WORD * WORD, -(-(offset + size) // WORD) * WORD
        data: bytes | bytearray
        data = bytes(self._file.read(start, end - start, urgency))
        if generators := self._memory.generators(self._name, start, data):
            data = bytearray(data)
            for generator in generators:
                at = generator.offset - start
                data[at : at + len(NO_PID)] = NO_PID
        return memoryview(data)[offset - start :][:size]


def _read(source: Source, name: str, offset: int, size: int) -> bytes:
    return bytes(source.open(_FOLDER + os.fsencode(name)).read(offset, size))
