"""The entry with which a pin says what a ref named until that pin was written.

It is one more string in the pin's list of keys. No object has such a key, so a collection that
doesn't know these entries keeps nothing for them. A ref's history therefore lasts exactly as long
as the pins that keep its earlier snapshots.
"""

from collections.abc import Iterable

from msgspec.structs import replace

from snapfs.format import record
from snapfs.format.ref import Ref, Target


def entry(ref: Ref, target: Target) -> str:
    """Return the entry for a ref's record. It keeps the signature, which a reader can check."""
    return f"{ref.key}@{replace(target, spare=b'').serialize().hex()}"


def find(ref: Ref, pinned: Iterable[str], what: str) -> Target | None:
    """Return what a pin says that the ref named, if it says so. `what` names the pin in errors."""
    for text in pinned:
        key, has_record, encoded = text.partition("@")
        if key == ref.key and has_record:
            try:
                return Target.parse(bytes.fromhex(encoded), what)
            except ValueError as error:
                raise record.damaged(what, f"its entry for {ref} is not hexadecimal") from error
    return None
