"""Paths that a workload never opened, but through which its next start could load other code."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress

PACKAGES = re.compile(r".*/(site|dist)-packages(?=/)")
INSTALLED = re.compile(r"/lib(64)?/python3[.\d]*/|-packages/")


def links_in(folders: set[str]) -> set[str]:
    """Return these folders, which may be reached through symlinks, and the symlinks in them."""
    links = set(folders)
    for folder in folders:
        with suppress(OSError), os.scandir(folder) as entries:
            links |= {entry.path for entry in entries if entry.is_symlink()}
    return links


def aliases(code: set[str], links: Iterable[str]) -> set[str]:
    """Return the other paths by which these symlinks lead to the files in `code`.

    The kernel reports only resolved paths. After `ln -sfn v2 current`, the files at those paths are
    all unchanged, so only the paths through the link reveal the new code.
    """
    targets: dict[str, list[str]] = {}
    for link in links:
        if (target := os.path.realpath(link)) != link:
            targets.setdefault(target, []).append(link)
    found = set()
    for path in code if targets else ():
        start = path
        while start:
            found |= {link + path[len(start) :] for link in targets.get(start, ())}
            start = start.rpartition("/")[0]
    return found


def shadows(code: set[str], folders: set[str]) -> set[str]:
    """Return the unused paths in these folders at which a new file would shadow a loaded module."""
    modules = {path for path in code if path.endswith(".py") or ".cpython-" in path}
    tops = {folder: _top_package(folder) for folder in set(map(os.path.dirname, modules))}
    names = {tops[folder] or name.partition(".")[0] for folder, name in map(os.path.split, modules)}
    stems = (f"{folder}/{name}" for folder in folders for name in names if name.isidentifier())
    files = (stem + end for stem in stems for end in (".py", "/__init__.py"))
    return {os.path.normpath(path) for path in files if not os.path.lexists(path)}


def import_root(folder: str) -> str:
    """Return the folder that holds this one's outermost package, or itself if it is no package."""
    while folder != "/" and os.path.exists(f"{folder}/__init__.py"):
        folder = os.path.dirname(folder)
    return folder


def _top_package(folder: str) -> str:
    """Return the top-level package of a folder's modules, or "" if they are in no package."""
    if installed := PACKAGES.match(f"{folder}/"):
        return folder[installed.end() + 1 :].partition("/")[0]
    return folder.removeprefix(import_root(folder)).lstrip("/").partition("/")[0]
