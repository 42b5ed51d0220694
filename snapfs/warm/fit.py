"""Whether a snapshot with the right key fits this worker, and if not, whose it is.

Workers with one key can still differ in their system: its libraries, its page size, and the
releases of its kernel and its runtime. A snapshot from another system is kept when this worker
stores its own. A snapshot of older code is replaced.
"""

import json
import os
from collections.abc import Iterator
from contextlib import suppress

from snapfs.format import description
from snapfs.reader import Snapshot
from snapfs.restore.addresses import PAGE
from snapfs.restore.description import Description, Files
from snapfs.restore.steps.files import content, places
from snapfs.settings import Settings
from snapfs.warm import names
from snapfs.warm.fingerprint.code import ON_PATH, Code, Listing


def digest_cache(settings: Settings, key: str) -> str:
    return os.path.join(settings.state, "fingerprints", f"{key}.code")


def system_of(described: Description) -> str:
    """Return a value that is equal for snapshots from the same kernel, runtime and page size."""
    host, process = described.host, described.process
    facts = host and (host.page_size, host.kernel), process and process.criu, described.runsc
    return json.dumps(facts)


def misfit(settings: Settings, snapshot: Snapshot) -> str | None:
    """Say why a snapshot can't be restored here, or return None if nothing shows that."""
    host = description.of(snapshot.head).host
    if host and host.page_size not in (None, PAGE):
        return f"the snapshot has pages of {host.page_size} bytes, and this worker of {PAGE}."
    return changed_code(settings, snapshot)


def changed_code(settings: Settings, snapshot: Snapshot) -> str | None:
    for path in _changes(settings, snapshot):
        is_gone = os.path.isabs(path) and not os.path.exists(path)
        return f"{path} {'is missing' if is_gone else 'has changed since the snapshot'}."
    return None


def is_for_others(settings: Settings, snapshot: Snapshot, new: Description) -> bool:
    """Tell whether other workers may need a snapshot that this worker's `new` one displaces."""
    old = description.of(snapshot.head)
    generated = {file.path for file in (old.files or Files()).lazy if file.is_own}
    has_changes = False
    for path in _changes(settings, snapshot):
        is_system = places.is_installed(f"{path}/") or path.endswith(ON_PATH)
        if is_system or path in generated or _is_binary(path):
            return True
        has_changes = True
    return not has_changes and system_of(old) != system_of(new)


def _is_binary(path: str) -> bool:
    """Tell whether a path is a library or a compiled program, such as a language's runtime."""
    with suppress(OSError), content.opened(path) as fd:
        return content.is_elf(fd)
    return bool(places.LIBRARY.search(path))


def _changes(settings: Settings, snapshot: Snapshot) -> Iterator[str]:
    def load() -> Listing:
        file = snapshot.open(names.LISTING + b"/" + names.LISTING_FILE)
        listing: Listing = json.loads(bytes(file.read(0, file.size)))
        return listing

    made = names.fingerprint(snapshot.head)
    assert made
    return Code(digest_cache(settings, made.key)).changes(made.code, load, set(made.carried))
