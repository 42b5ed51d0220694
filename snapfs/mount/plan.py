"""The options of a mount, as they are passed to the keeper and its servers."""

from msgspec import Struct

from snapfs.settings import Settings


class MountPlan(Struct, frozen=True, kw_only=True):
    settings: Settings
    ref: str | None  # None for the whole store.
    path: str
    detach: bool
    record: bool
    trace: str | None
    allow_other: bool
    # Set for a node's mount of images. It tells a later service whether it can adopt this mount.
    node: str = ""
