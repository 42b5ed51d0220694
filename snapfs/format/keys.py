"""Where each kind of object lies in a store."""

import os

REFS = "refs/"
SNAPSHOTS = "snapshots/"
PACKS = "packs/"
INDEX = "index/"
WORKSETS = "worksets/"
PINS = "pins/"
# This lies below `pins/`, which every worker may write. `is_own` is false for its keys, so nothing
# takes them for pins.
USED = "pins/used/"
DOOMED = "doomed/"
DAMAGED = "damaged/"
SLOTS = "keys/"


def fresh_name() -> str:
    """Return a name that nobody has used or will use."""
    return os.urandom(16).hex()


def is_own(key: str) -> bool:
    """Say whether a key ends in a fresh name or an id. If not, snapfs didn't create the object."""
    name = key.partition("/")[2]
    return len(name) in (32, 64) and not name.strip("0123456789abcdef")
