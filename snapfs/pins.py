# TEMPORARY: this whole module. Use `repository.pins`.
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any, cast

from snapfs.format.head import Head
from snapfs.repository import Repository
from snapfs.store.base import ReadableStore


def renewing(
    store: ReadableStore, heads: Callable[[], Iterable[Head]]
) -> AbstractContextManager[None]:
    return Repository(cast(Any, None), store).pins.renewing(heads)
