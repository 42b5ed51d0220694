# TEMPORARY: this whole module. Use `repository.refs`.
from typing import Any, cast

from snapfs.format.head import Head
from snapfs.format.ref import Ref, Target
from snapfs.repository import Repository
from snapfs.store.base import ReadableStore


def names(store: ReadableStore) -> list[Ref]:
    return Repository(cast(Any, None), store).refs.names()


def resolve(store: ReadableStore, ref: Ref) -> Target:
    return Repository(cast(Any, None), store).refs.resolve(ref)


def head(store: ReadableStore, target: Target) -> Head:
    return Repository(cast(Any, None), store).refs.head(target)


def point(store: ReadableStore, ref: Ref, new: Head) -> int:
    return Repository(cast(Any, None), store).refs.point(ref, new)
