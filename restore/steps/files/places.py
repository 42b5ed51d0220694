"""What a path says about a file: whether it is the kernel's, installed or temporary."""

import os
import re
import stat
from collections.abc import Iterable

# The kernel's own files, and /dev/shm, which a snapshot holds by other means.
VIRTUAL = ("/dev", "/proc", "/sys")
_SYSTEM = re.compile(
    r"(/usr|/usr/local)?/(s?bin|lib(32|64|x32|exec)?)/|/etc/|/nix/store/|/snap/"
    r"|/usr/local/(cuda|nvidia)[^/]*/|/usr/share/(fonts|locale|zoneinfo)/|/var/cache/fontconfig/"
)
_PYTHON = re.compile(r"/lib(64)?/python3[.\d]*t?/|/(site|dist)-packages/")
_PREFIX = re.compile(r"(.+?)/(bin|lib)/")
LIBRARY = re.compile(r"\.so(\.\d+)*$")
_TEMPORARY = ("/tmp", "/var/tmp")


def is_below(path: str, folders: Iterable[str]) -> bool:
    """Tell whether a path is one of these folders, or lies in one."""
    return f"{path}/".startswith(tuple(os.path.join(folder, "") for folder in folders))


def is_virtual(path: str) -> bool:
    return is_below(path, VIRTUAL)


def is_whiteout(path: str) -> bool:
    """Tell whether a path is the mark that an overlay leaves in place of a deleted file."""
    try:
        status = os.lstat(path)
    except OSError:
        return False
    return stat.S_ISCHR(status.st_mode) and status.st_rdev == 0


def is_installed(path: str) -> bool:
    """Tell whether a file belongs to the system or to a Python, which every worker has itself."""
    if _SYSTEM.match(path) or _PYTHON.search(path):
        return True
    # A Python from conda, pyenv or uv keeps its program and libraries in a prefix of its own.
    if prefix := _PREFIX.match(path):
        try:
            return any(name.startswith("python3") for name in os.listdir(f"{prefix[1]}/lib"))
        except OSError:
            return False
    return False


def is_in_temporary_folder(path: str, own_folders: Iterable[str]) -> bool:
    return is_below(path, (*_TEMPORARY, *own_folders))


def ancestors(path: str) -> list[str]:
    """Return the folders that lead to a path, outermost first and without the root."""
    return [path[: match.start()] for match in re.finditer("/", path)][1:]
