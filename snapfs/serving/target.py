"""Loads the object that `FILE.py:NAME` names, and finds the methods to serve."""

import inspect
import os
import sys
from collections.abc import Callable
from functools import partial
from importlib import import_module, machinery
from types import CodeType, ModuleType
from typing import Any

from snapfs.app import _hooks


class TargetError(Exception):
    """The file loads, but holds nothing that can be served under that name."""


class _FromSource(machinery.SourceFileLoader):
    """A loader that always compiles the source, and ignores cached bytecode.

    Python trusts cached bytecode after an edit that keeps the file's size and its mtime in seconds.
    The snapshot would then hold the old code under the fingerprint of the new code.
    """

    def get_code(self, fullname: str) -> CodeType:
        return compile(self.get_data(self.path), self.path, "exec", dont_inherit=True)


def load(path: str, name: str) -> Any:
    """Import the file, and return the object called `name` in it. A class is instantiated."""
    path = os.path.abspath(path)  # In a container, it may be relative to the working directory.
    try:
        open(path, "rb").close()
    except OSError as error:
        raise TargetError(
            f"can't read {path}: {error.strerror}. "
            "Check the path, and that the server's user may read it."
        ) from None
    module = _import(path)
    if not hasattr(module, name):
        names = [key for key, value in vars(module).items() if _is_servable(value, module)]
        way_out = f"It has {', '.join(names)}." if names else "Name a class or an ASGI app."
        raise TargetError(f"{path} has no {name}. {way_out}")
    target = getattr(module, name)
    kind = target if isinstance(target, type) else type(target)
    if not (_served_names(kind) or _is_asgi(target)):
        raise TargetError(
            f"{name} in {path} is not an ASGI app, and has nothing to serve. "
            "Mark a method with @app.method."
        )
    if target is not kind:
        return target
    try:
        inspect.signature(kind).bind()
    except TypeError as error:
        raise TargetError(f"can't call {name}(): {error}. Give it a default.") from None
    return kind()


def methods(target: object) -> dict[str, Callable[..., Any]]:
    found = {name: getattr(target, name) for name in _served_names(type(target))}
    for name, value in found.items():
        if not callable(value):
            raise TargetError(f"self.{name} hides the method {name}. Rename one of them.")
    return found


def _served_names(kind: type) -> list[str]:
    """Return the names of the marked methods. An unmarked override of one is served too."""
    return sorted(
        {
            name
            for base in kind.__mro__
            for name, value in vars(base).items()
            if getattr(getattr(value, "__func__", value), _hooks.SERVED, None) is True
        }
    )


def _is_asgi(target: Any) -> bool:
    arguments = ["scope", "receive", "send"]
    if isinstance(target, type):
        target, arguments = inspect.getattr_static(target, "__call__"), ["self", *arguments]
        if not inspect.isfunction(target):
            return False
    try:
        inspect.signature(target).bind(*arguments)
    except (TypeError, ValueError):
        return False
    return True


def _is_servable(value: object, module: ModuleType) -> bool:
    if isinstance(value, type):
        return bool(_served_names(value))
    is_foreign = inspect.isroutine(value) and value.__module__ != module.__name__
    return not is_foreign and _is_asgi(value)


def _import(path: str) -> ModuleType:
    """Import a file as `python FILE` would run it, or else as part of the package that it is in."""
    folder, file = os.path.split(path)
    name = file[: -len(".py")]
    package: list[str] = []
    sys.path.insert(0, root := folder)
    # uvicorn searches the working directory too, which finds packages without an __init__.py.
    sys.path.append(os.getcwd())
    while (
        os.path.isfile(os.path.join(root, "__init__.py")) and os.path.basename(root).isidentifier()
    ):
        root, part = os.path.split(root)
        package.insert(0, part)
    sys.path_hooks.insert(0, partial(_find_own_code, (root, os.getcwd())))
    if package:
        sys.path.insert(0, root)
        import_module(".".join(package))
    name = ".".join([*package, name])
    if name in sys.modules and package:
        return sys.modules[name]
    module = ModuleType(f"_served_{name}" if name in sys.modules else name)
    module.__file__, module.__package__ = path, ".".join(package)
    sys.modules[module.__name__] = module
    sys.argv[:] = [path]
    exec(_FromSource(name, path).get_code(name), vars(module))
    return module


def _find_own_code(projects: tuple[str, ...], folder: str) -> machinery.FileFinder:
    """A path hook that loads the user's project from source. Installed packages use bytecode."""
    is_own = f"{folder}/".startswith(tuple(os.path.join(project, "") for project in projects))
    is_installed = "-packages" in folder or folder.startswith(os.path.dirname(os.__file__))
    if is_installed or not (is_own and os.path.isdir(folder)):
        raise ImportError(folder)
    return machinery.FileFinder(
        folder,
        (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES),
        (_FromSource, machinery.SOURCE_SUFFIXES),
        (machinery.SourcelessFileLoader, machinery.BYTECODE_SUFFIXES),
    )
