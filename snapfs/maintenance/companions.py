"""Finding a ref's companion tags in a store, by what their heads say."""

from concurrent.futures import Executor
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from snapfs.errors import CorruptError, NotFoundError, UnsupportedError
from snapfs.format import companions, description
from snapfs.format.ref import Ref, Target
from snapfs.repository import Repository


class Named(NamedTuple):
    """What a ref names. Only a snapshot from `run`, `serve` or a pod has a key."""

    target: Target
    key: str | None
    rootfs: str | None  # The id of the snapshot from which its container started cold.


def read(repository: Repository, ref: Ref) -> Named | None:
    """Return None if the ref or its head can't be read."""
    with suppress(NotFoundError, CorruptError, UnsupportedError):
        target = repository.refs.read(ref)
        made = description.of(repository.refs.head(target)).fingerprint
        return Named(target, made.key if made else None, made.rootfs if made else None)
    return None


def read_all(repository: Repository, pool: Executor, refs: list[Ref]) -> dict[Ref, Named]:
    """Return what each of the refs names, without those that can't be read."""
    found = zip(refs, pool.map(partial(read, repository), refs), strict=True)
    return {ref: named for ref, named in found if named}


def find(repository: Repository, ref: Ref) -> list[Ref]:
    """Return the companions of a ref, which may itself be gone.

    The tag of the rootfs comes first, because it may be recognized only while the others exist.
    """
    stem = companions.stem(ref)
    tags = [tag for tag in repository.refs.names(ref.name) if tag.tag.startswith(f"{stem.tag}-")]
    alike = {tag: named for tag in tags if tag != ref and (named := read(repository, tag))}
    found = [
        tag
        for tag, named in alike.items()
        if named.key and companions.stem_of_companion(tag, named.key) == stem
    ]
    if image := alike.get(tag := companions.for_rootfs(ref)):
        containers = [read(repository, ref), *(alike[each] for each in found)]
        is_left_over = image.target.automatic and not image.key
        if is_left_over or any(each and each.rootfs == image.target.id for each in containers):
            found.insert(0, tag)
    return found


def needed_images(
    repository: Repository, pool: Executor, tags: list[Ref], going: set[Ref]
) -> dict[Ref, Ref]:
    """Return each rootfs tag in `tags` that must outlast the refs in `going`, and who needs it.

    A container's snapshot doesn't keep its image, so a copy of its tag relies on this one.
    """
    images = {
        named.target.id: tag for tag in tags if (named := read(repository, tag)) and not named.key
    }
    if not images:
        return {}
    refs = [ref for ref in repository.refs.names() if ref not in going]
    staying = read_all(repository, pool, refs)
    for named in staying.values():
        images.pop(named.target.id, None)  # Another ref keeps that image.
    return {images[each.rootfs]: ref for ref, each in staying.items() if each.rootfs in images}
