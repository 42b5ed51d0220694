"""Starts the server in a container, on the image's own Python. It is copied there as `__main__.py`.

Its folder is first on the path, and holds the parts of snapfs that run inside workloads. Packages
that the image may have too lie in two folders of their own, so that the image's can come first.

Even Python 2 must get as far as the check of its version, so this file keeps to its syntax.
"""

import os
import sys

OLDEST_PYTHON = (3, 10)
OLDEST_UVICORN = (0, 30)
SERVER = "server"  # The folder with the worker's uvicorn.
FALLBACK = "fallback"  # The folder with the other packages that the server imports.


def main():  # type: () -> None
    """The arguments are FILE and NAME, and then the folders to add to the path."""
    here, version = os.path.dirname(__file__), sys.version.split()[0]
    if sys.version_info < OLDEST_PYTHON:
        _refuse("the image has Python " + version + ", and `serve` needs 3.10 or later.")
    sys.path += sys.argv[3:]
    sys.path.append(os.path.join(here, FALLBACK))
    del sys.argv[3:]
    if not _has_uvicorn():
        sys.path.insert(1, os.path.join(here, SERVER))
    import importlib
    import runpy

    try:
        importlib.import_module("uvicorn")
    except (ImportError, SyntaxError) as error:
        cause = "uvicorn doesn't load on the image's Python " + version + ": " + str(error)
        _refuse(cause + ". Install uvicorn 0.30 or later in the image.")
    runpy.run_module("snapfs.serving", run_name="__main__")


def _refuse(message):  # type: (str) -> None
    sys.stderr.write(message + "\n")
    sys.exit(os.EX_CONFIG)  # This status tells snapfs that a second start would fail too.


def _has_uvicorn():  # type: () -> bool
    from importlib import metadata

    try:
        return tuple(map(int, metadata.version("uvicorn").split(".")[:2])) >= OLDEST_UVICORN
    except (metadata.PackageNotFoundError, ValueError):
        return False


if __name__ == "__main__":
    main()
