"""Snapshot a warm workload to object storage, and restore it before its data has arrived.

The public API is what `__all__` names, and `snapfs.app`. Everything else is internal.
Names load on first use, so that a workload that imports `snapfs.app` loads nothing more.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from snapfs.api.client import Client
    from snapfs.errors import (
        CorruptError,
        LockedError,
        NotFoundError,
        SnapfsError,
        StoreError,
        UnavailableError,
        UnsupportedError,
        UntrustedError,
        UsageError,
    )
    from snapfs.version import __version__ as __version__

__all__ = [
    "Client",
    "CorruptError",
    "LockedError",
    "NotFoundError",
    "SnapfsError",
    "StoreError",
    "UnavailableError",
    "UnsupportedError",
    "UntrustedError",
    "UsageError",
]

_MODULES = dict.fromkeys(__all__, "errors") | {"Client": "api.client", "__version__": "version"}


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module 'snapfs' has no attribute {name!r}")
    return getattr(import_module(f"snapfs.{_MODULES[name]}"), name)
