"""Finds the project's Python modules that its loaded code may import later, as in a function.

They belong in the fingerprint. A replica reads such a module from the worker's disk, so after an
edit it would run the new module together with the old code in its memory.
"""

import ast
import os
import warnings
from collections.abc import Collection, Iterator

from snapfs.warm.fingerprint import places


def reachable(code: set[str], folders: Collection[str]) -> set[str]:
    """Return the sources that `import` statements lead to, from the code below these folders."""
    roots = {*folders, *map(os.path.realpath, folders)}
    prefixes = tuple(os.path.join(root, "") for root in roots)
    queue = [path for path in code if path.startswith(prefixes) and _is_own_source(path)]
    roots |= {places.import_root(os.path.dirname(path)) for path in queue}
    found = set(queue)
    for path in queue:
        for module in set(_imported(path, roots)) - found:
            if _is_own_source(module) and os.path.isfile(module):
                found.add(module)
                queue.append(module)
    return found


def _is_own_source(path: str) -> bool:
    return path.endswith(".py") and not places.INSTALLED.search(path)


def _imported(path: str, roots: set[str]) -> Iterator[str]:
    """Yield each file that a source's `import` statements may mean."""
    try:
        with open(path, "rb") as file, warnings.catch_warnings(action="ignore"):
            tree = ast.parse(file.read())
    except (OSError, SyntaxError, ValueError, RecursionError):  # It may be for a newer Python.
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield from _files(roots, alias.name)
        elif isinstance(node, ast.ImportFrom):
            starts = {os.path.normpath(path + "/.." * node.level)} if node.level else roots
            for alias in node.names:
                yield from _files(starts, f"{node.module or ''}.{alias.name}")


def _files(folders: set[str], dotted: str) -> Iterator[str]:
    for stem in folders:
        for name in filter(None, dotted.split(".")):
            stem = os.path.join(stem, name)
            yield from (f"{stem}.py", f"{stem}/__init__.py")
