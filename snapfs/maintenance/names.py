"""Giving a snapshot another name, signing a name, and taking one away."""

import logging
from concurrent.futures import Executor
from contextlib import suppress

from snapfs.errors import CorruptError, NotFoundError, SnapfsError
from snapfs.format import keys
from snapfs.format.ref import Ref, Target
from snapfs.maintenance import companions
from snapfs.repository import Repository
from snapfs.repository.pins import keys_of

log = logging.getLogger(__name__)


def tag(repository: Repository, source: Ref, new: Ref) -> str:
    """Point `new` at what `source` names, and return its id."""
    repository.refs.require_movable()
    # A snapshot that a ref was just seen to name is safe for the grace period, because whoever
    # moves that ref pins it. A snapshot that no ref names needs a pin first.
    named = next(iter(_tags(repository, source).values()), None) if source.id else None
    head = repository.refs.head(named or repository.refs.resolve(source))
    if source.id and not named:
        doomed = repository.pins.protect(keys_of(head))
        if any(key.startswith(keys.PACKS) for key in doomed):
            raise SnapfsError(
                f"{source} has no tag, and `snapfs gc` is removing it. Publish it again."
            )
    # If someone has stored another head for this id meanwhile, it may be a repair and must stay.
    repository.refs.point(new, head, replace=False)
    return head.id


def sign(repository: Repository, ref: Ref) -> str:
    """Sign what a tag names, whoever put it there, and return its id.

    If `ref` has an id, the tag must name that id.
    """
    repository.refs.require_movable()
    target = repository.refs.read(name := ref._replace(id=None))
    if ref.id not in (None, target.id):
        raise NotFoundError(
            f"{name} names {target.id}, and not {ref.id}, so it was not signed. "
            f"`snapfs tag {ref} {name}` moves it and signs it."
        )
    if target.signature and not (ref.id or repository.refs.trust.signer(name, target)):
        raise SnapfsError(
            f"{name} has a signature that was made for another name, snapshot or time, so someone "
            f"has copied or changed it. If you trust what it names, sign {name}@{target.id}."
        )
    repository.refs.head(target)  # A ref to a missing or damaged snapshot is not signed.
    repository.refs.sign(name, target)
    return target.id


def remove(
    repository: Repository, pool: Executor, ref: Ref, *, every_tag: bool, with_companions: bool
) -> list[Ref]:
    """Remove a tag, and return the refs that were removed.

    If `ref` has an id, its tag is removed only if it names that id. With `every_tag`, so is each
    other tag of the name that does. `with_companions` adds the companion tags of each, even if
    the tag itself is already gone.
    """
    repository.encryption.check()
    found = (
        [t for t in _tags(repository, ref) if every_tag or t.tag == ref.tag] if ref.id else [ref]
    )
    if not found:
        cause = f"no tag of {ref.name} names" if every_tag else f"{ref.name}:{ref.tag} doesn't name"
        raise NotFoundError(f"{cause} {ref.id} in {repository.url}. `snapfs ls` shows the refs.")
    beside = [tag for each in found for tag in companions.find(repository, each)]
    if not with_companions:
        for each in found:
            repository.refs.remove(each)
        _warn_of_companions(found, [tag for tag in beside if tag not in found])
        return found
    unnamed = [tag for tag in beside if tag not in found]
    needed = companions.needed_images(repository, pool, unnamed, {*beside, *found})
    for image, container in needed.items():
        log.warning(
            f"{image} stays, because the cold starts of {container} need that image. A new image "
            f"under the same name would take its tag, so run `snapfs tag {image} NEW` and then "
            f"`snapfs rm {image}`."
        )
    beside = [tag for tag in beside if tag not in needed]
    removed = []
    # The companions go first, so that the same command finds the rest after an interruption.
    for each in dict.fromkeys([*beside, *found]):
        try:
            repository.refs.remove(each)
            removed.append(each)
        except NotFoundError:
            if not (beside or needed):
                raise
    return sorted(removed)


def _warn_of_companions(removed: list[Ref], left: list[Ref]) -> None:
    if left:
        log.warning(
            "companion tags still keep data: %s. `snapfs rm --companions %s` removes them.",
            ", ".join(map(str, sorted(left))),
            removed[0],
        )


def _tags(repository: Repository, ref: Ref) -> dict[Ref, Target]:
    found = {}
    for each in repository.refs.names(ref.name):
        with suppress(NotFoundError, CorruptError):
            if (target := repository.refs.read(each)).id == ref.id:
                found[each] = target
    return found
