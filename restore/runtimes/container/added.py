"""Copying files of the worker into a container's writable layer, and so into its snapshot."""

import os
import shutil
from collections.abc import Mapping


def copy(files: Mapping[str, str], upper: str) -> None:
    """Copy each file or folder to its path below `upper`, where any user of the image can read it.

    Python's cached bytecode is left out, since the image may have another Python.
    """
    for inside, source in files.items():
        _copy(source, upper + inside)


def _copy(source: str, target: str) -> None:
    if not os.path.isdir(source):
        _make_folder(os.path.dirname(target))
        os.chmod(shutil.copyfile(source, target), 0o644)
        return
    for name in set(os.listdir(source)) - {"__pycache__"}:
        _copy(os.path.join(source, name), os.path.join(target, name))


def _make_folder(path: str) -> None:
    if not os.path.isdir(path):
        _make_folder(os.path.dirname(path))
        os.mkdir(path)
        os.chmod(path, 0o755)
