"""What a ref has named, from the pins that its moves and its removal have left."""

import logging
from concurrent.futures import Executor

from snapfs import text
from snapfs.errors import CorruptError, NotFoundError, ReadOnlyError, UnsupportedError
from snapfs.format import history as entries
from snapfs.format import keys
from snapfs.format.ref import Ref, Target
from snapfs.maintenance.results import Version
from snapfs.repository import Repository
from snapfs.store.base import Listed

log = logging.getLogger(__name__)

# What a ref named, and until when by the store's clock. That time is None if it still does.
_Named = tuple[Target, float | None]


def history(repository: Repository, pool: Executor, ref: Ref) -> list[Version]:
    """Return the snapshots that are still in the store, each once, and the newest first."""
    if not repository.is_writable:
        raise ReadOnlyError(
            f"a history needs a listing, and {repository.url} can't be listed over HTTP. Give "
            "--store the directory or s3:// URL behind it. The ids from there work over HTTP too."
        )
    repository.encryption.check()
    # The ref is read before the pins, because whoever moves it writes the pin first.
    named = _current(repository, ref) + _earlier(repository, pool, ref)
    trusted: dict[str, _Named] = {}
    refused: dict[str, str] = {}
    for target, until in named:
        # Any worker may write a pin, and an id is never checked. So only a signed id is shown.
        if objection := repository.refs.trust.objection(ref, target):
            refused[target.id] = objection
        else:
            trusted.setdefault(target.id, (target, until))
    for objection in sorted({why for id, why in refused.items() if id not in trusted}):
        log.warning("a snapshot that %s has named is left out, because %s.", ref, objection)
    described = pool.map(lambda each: _describe(repository, ref, *each), trusted.values())
    if not (versions := list(filter(None, described))) and not refused:
        raise NotFoundError(
            f"{ref} names no snapshot in {repository.url}, and none that it has named is left. "
            "`snapfs ls` shows the refs, and --store chooses another store."
        )
    return versions


def _current(repository: Repository, ref: Ref) -> list[_Named]:
    try:
        return [(repository.refs.read(ref), None)]
    except NotFoundError:
        return []
    except CorruptError as error:  # Its history is what a repair needs.
        log.warning("%s", error)
        return []


def _earlier(repository: Repository, pool: Executor, ref: Ref) -> list[_Named]:
    def read(pin: Listed) -> Target | None:
        try:
            return entries.find(ref, repository.records.read_key_list(pin.key, "pin"), pin.key)
        except NotFoundError:  # A collection has just found it expired.
            return None
        except (CorruptError, UnsupportedError) as error:
            log.warning("the history may lack a snapshot: %s", error)
            return None

    pins = repository.pins.about(ref, keys.PINS)
    found = [(t, pin.modified) for t, pin in zip(pool.map(read, pins), pins, strict=True) if t]
    return [*sorted(found, key=lambda each: (each[1], each[0].created), reverse=True)]


def _describe(
    repository: Repository, ref: Ref, target: Target, until: float | None
) -> Version | None:
    version = Version(
        id=target.id,
        current=until is None,
        kind="unreadable",
        bytes=None,
        created=text.timestamp(target.created),
        until=None if until is None else text.timestamp(int(until)),
        signer=repository.refs.trust.signer(ref, target),
    )
    try:
        head = repository.refs.head(target)
        version["kind"], version["bytes"] = head.kind, head.bytes
    except (CorruptError, NotFoundError, UnsupportedError) as error:
        # A collection deletes a head before its packs, so a snapshot that has one is still whole.
        if isinstance(error, NotFoundError) and until is not None:
            return None
        log.warning("%s: %s", ref, error)
    return version
