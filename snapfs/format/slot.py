"""What makes a store an encrypted one: its marker, and a key slot for each key that opens it."""

import msgspec

from snapfs.format import record
from snapfs.format.ref import Ref

# A ref that no command moves or removes. A release that can't decrypt stops at its feature, so that
# release's `gc` deletes nothing. It is encrypted, so it also shows which master key is the store's.
MARKER = Ref("_snapfs", "encrypted")
MARKER_RECORD = record.serialize("ref", None)


class KeySlot(msgspec.Struct, frozen=True):
    master: bytes  # The master key, encrypted with the key that the slot is named after.
    created: record.Count  # Seconds since 1970, by the writer's clock.
    # An empty message under the master key. With it, the holder of any key can tell that the slot
    # is whole and belongs to this store.
    proof: bytes

    def serialize(self) -> bytes:
        return record.serialize("key", self)

    @classmethod
    def parse(cls, data: bytes, what: str) -> "KeySlot":
        return record.parse("key", data, cls, what)
