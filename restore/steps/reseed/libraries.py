"""Finds the generators that snapfs can't reseed, by the constants in a workload's mapped code."""

import os
import re
import stat
import struct
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from snapfs.restore.description import Cloned
from snapfs.restore.linux.processes import Process
from snapfs.restore.steps.reseed import openssl
from snapfs.restore.steps.reseed.cloned import KINDS

# A larger .rodata section is not searched. Node's has 45 MiB, and much larger ones hold GPU kernels
# or tables, which a container's mount would have to download.
MAX_CONSTANTS = 96 << 20
MAX_SECTION_NAMES = 1 << 20

_ELF_64 = b"\x7fELF\x02"
# These fields of the ELF header are e_shoff, e_shnum and e_shstrndx.
_HEADER = struct.Struct("=40xQ12xHH")
_SECTION = struct.Struct("=I20xQQ24x")  # A section header's sh_name, sh_offset and sh_size.
_LIBRESSL = re.compile(rb"LibreSSL \d+\.\d+\.\d+\0")
_VERSION = re.compile(
    rb"OpenSSL (\d{1,3})\.(\d{1,3})\.(\d{1,3})([a-z]{0,2})\S{0,20} [ \w]{0,9}\d \w{3} \d{4}\0"
)


class _Code(NamedTuple):
    addresses: range
    file: tuple[bytes, bytes]  # The mapped file's device and inode.
    path: str


def find_cloned(
    processes: Iterable[Process],
    generators: Mapping[int, Sequence[openssl.Generator]],
    python_repeats: Callable[[Process], bool],
) -> list[Cloned]:
    """Return one entry for each kind of generator that will repeat in every replica.

    `generators` holds the OpenSSL generators that were marked for reseeding, keyed by each
    process's pid in its own namespace. Python is listed only if `python_repeats` is true for one of
    the processes.
    """
    python = None
    files: dict[tuple[bytes, bytes], tuple[str, set[str]]] = {}
    for process in processes:
        pointers = {at for found in generators.get(process.own, ()) for at in found.pointers}
        interpreter = None
        for code in _mapped_code(process.host):
            if code.file not in files:
                files[code.file] = code.path, _kinds_in(process.host, code.addresses)
            if any(pointer in code.addresses for pointer in pointers):
                # A marked generator points into this library, so snapfs can reseed it even if its
                # version is newer than the known ones.
                files[code.file][1].discard("new-openssl")
            if "python" in files[code.file][1]:
                interpreter = interpreter or code.path
        if interpreter and not python and python_repeats(process):
            python = interpreter
    paths = {name: path for path, names in sorted(files.values()) for name in names - {"python"}}
    if python:
        paths["python"] = python
    return [Cloned(name=name, file=path) for name, path in sorted(paths.items())]


def _mapped_code(pid: int) -> Iterator[_Code]:
    with suppress(FileNotFoundError, ProcessLookupError), open(f"/proc/{pid}/maps", "rb") as maps:
        for line in maps:
            span, mode, _, device, inode, *path = line.rstrip(b"\n").split(maxsplit=5)
            if b"x" in mode and inode != b"0":
                start, end = (int(address, 16) for address in span.split(b"-"))
                shown = b"".join(path).decode(errors="replace")
                yield _Code(range(start, end), (device, inode), shown)


def _kinds_in(pid: int, addresses: range) -> set[str]:
    path = f"/proc/{pid}/map_files/{addresses.start:x}-{addresses.stop:x}"
    try:
        if not stat.S_ISREG(os.stat(path).st_mode):
            return set()
        with open(path, "rb", buffering=0) as file:
            constants = _constants(file.fileno())
    except OSError:
        return {"unreadable"}
    names = {name for name, kind in KINDS.items() if kind.marker and kind.marker in constants}
    if _LIBRESSL.search(constants):
        names.add("libressl")
    for *numbers, letters in _VERSION.findall(constants):
        major, minor, patch = map(int, numbers)
        if (major, minor, patch, letters.decode()) < openssl.OLDEST_VERSION:
            names.add("old-openssl")
        elif (major, minor) > openssl.NEWEST_VERSION:
            names.add("new-openssl")
    return names


def _constants(fd: int) -> bytes:
    """Return the .rodata section of a well-formed 64-bit ELF file, or else empty bytes."""
    with suppress(struct.error, IndexError, OverflowError):
        if (header := os.pread(fd, _HEADER.size, 0)).startswith(_ELF_64):
            table, count, index = _HEADER.unpack(header)
            sections = list(_SECTION.iter_unpack(os.pread(fd, count * _SECTION.size, table)))
            _, offset, size = sections[index]
            names = os.pread(fd, min(size, MAX_SECTION_NAMES), offset)
            for name, offset, size in sections:
                if names.startswith(b".rodata\0", name) and size <= MAX_CONSTANTS:
                    return os.pread(fd, size, offset)
    return b""
