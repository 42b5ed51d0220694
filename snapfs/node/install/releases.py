"""The copies of snapfs on a node. Each release has a folder, for as long as a process runs from it.

tools/deploy/tree.py describes what is in such a folder.
"""

import os
import shutil
import struct
from contextlib import suppress
from pathlib import Path

from snapfs.errors import SnapfsError
from snapfs.restore.linux import syscalls

_DRAFT = ".draft"
_PT_INTERP = 3


def install(source: Path, built_at: str, releases: Path) -> Path:
    """Copy a tree that was made to run at `built_at`, unless it is there, and return its folder."""
    target = releases / (source / "release").read_text().strip()
    if target.exists():
        return target
    draft = releases / _DRAFT
    shutil.rmtree(draft, ignore_errors=True)
    try:
        shutil.copytree(source, draft, symlinks=True, copy_function=shutil.copy)
        for program in (draft / "bin").iterdir():
            if not program.is_symlink():
                _relocate(program, os.fsencode(f"{built_at}/"), os.fsencode(f"{target}/"))
        _sync(draft)  # After a power cut, the folder must be whole or absent.
        draft.rename(target)
    except shutil.Error as error:
        raise SnapfsError(f"can't copy snapfs to {releases}: {error.args[0][0][2]}.") from None
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    return target


def users(releases: Path) -> dict[int, str]:
    """Return the processes that run from a release, each with the name of its folder."""
    found, real = {}, releases.resolve()
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError, ValueError):
            found[int(pid)] = Path(os.readlink(f"/proc/{pid}/exe")).relative_to(real).parts[0]
    return found


def prune(releases: Path, current: str) -> list[str]:
    """Remove the other releases that no process runs from, and return their names."""
    others = set(os.listdir(releases)) - {current, _DRAFT}
    unused = sorted(others - set(users(releases).values())) if others else []
    for name in unused:
        # A folder that is partly removed must not be taken for a release.
        shutil.rmtree(releases / _DRAFT, ignore_errors=True)
        shutil.rmtree((releases / name).rename(releases / _DRAFT))
    return unused


def _sync(folder: Path) -> None:
    """Flush one filesystem. `os.sync` would also wait for every pod's volumes."""
    fd = os.open(folder, os.O_RDONLY)
    try:
        syscalls.syncfs(fd)
    finally:
        os.close(fd)


def _relocate(program: Path, old: bytes, new: bytes) -> None:
    data = bytearray(program.read_bytes())
    if data.startswith(b"#!" + old):
        data[2 : 2 + len(old)] = new
    elif data.startswith(b"\x7fELF\x02\x01"):
        # The kernel takes the loader's path literally. The tree's is padded with slashes.
        table, entry_size, count = struct.unpack_from("<Q14xHH", data, 32)
        for index in range(count):
            kind, start, size = struct.unpack_from("<I4xQ16xQ", data, table + index * entry_size)
            loader = bytes(data[start : start + size]).rstrip(b"\0") if kind == _PT_INTERP else b""
            if loader.startswith(old):
                loader = new + os.path.normpath(loader.removeprefix(old))
                if len(loader) >= size:
                    raise SnapfsError(f"{os.fsdecode(new)} is too long. Shorten paths.root.")
                data[start : start + size] = loader.ljust(size, b"\0")
    program.write_bytes(data)
