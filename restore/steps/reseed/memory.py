"""Reads process memory from CRIU's images, for the search for OpenSSL's generators."""

import os
import re
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property, partial
from itertools import islice

from snapfs.restore.addresses import PAGE
from snapfs.restore.criu import images
from snapfs.restore.criu.fields import MmEntry, PagemapEntry, VmaEntry
from snapfs.restore.criu.protobuf import Message
from snapfs.restore.errors import ImageError
from snapfs.restore.steps.reseed import openssl

# Enough bytes for a pagemap's first entry, which holds only the number of its pages file.
_HEAD_SIZE = 64


class DumpedMemory:
    def __init__(self, names: Iterable[str], read: Callable[[str, int, int], bytes]) -> None:
        """`names` lists the image files, and `read(name, offset, size)` returns part of one."""
        self._names, self.read = names, read
        self._mappings: dict[int, list[range]] = {}

    @cached_property
    def owners(self) -> dict[str, int]:
        """The pid that each pages file belongs to. Pages files of shared memory are left out."""
        found = (re.fullmatch(r"pagemap-(\d{1,7})\.img", name) for name in self._names)
        return {
            images.pages_file_name(head): pid
            for pid in (int(match[1]) for match in found if match)
            for head in islice(self._entries("pagemap", pid, _HEAD_SIZE), 1)
        }

    def generators(self, name: str, offset: int, data: bytes) -> list[openssl.Generator]:
        """Return the generators whose fork id lies in this part of a pages file."""
        if (pid := self.owners.get(name)) is None:
            return []
        read, is_mapped = partial(self.read, name), partial(self._is_mapped, pid)
        return list(openssl.find(data, offset, pid, read, is_mapped))

    def addresses(self, pid: int, offsets: Iterable[int]) -> Iterator[int]:
        """Translate offsets in a process's pages file to addresses in the process."""
        left, start = sorted(offsets, reverse=True), 0
        for run in islice(self._entries("pagemap", pid), 1, None):
            end = start + images.page_count(run) * PAGE
            while left and left[-1] < end:
                yield run.number(PagemapEntry.VADDR) + left.pop() - start
            if not left:
                return
            start = end

    def _is_mapped(self, pid: int, address: int) -> bool:
        if pid not in self._mappings:
            self._mappings[pid] = [
                range(mapping.number(VmaEntry.START), mapping.number(VmaEntry.END))
                for entry in self._entries("mm", pid)
                for mapping in entry.messages(MmEntry.VMAS)
            ]
        return any(address in mapping for mapping in self._mappings[pid])

    def _entries(self, kind: str, pid: int, size: int = images.MAX_IMAGE_SIZE) -> Iterator[Message]:
        name = f"{kind}-{pid}.img"
        try:
            yield from images.entries(kind, self.read(name, 0, size))
        except ImageError as error:
            raise images.unusable(name, str(error)) from None


def in_folder(folder: str) -> DumpedMemory:
    def read(name: str, offset: int, size: int) -> bytes:
        with open(os.path.join(folder, name), "rb", buffering=0) as file:
            return os.pread(file.fileno(), size, offset)

    return DumpedMemory(os.listdir(folder), read)
