"""Keeping a service's snapshot from `gc`, also while no replica runs that would pin it."""

import asyncio
from contextlib import suppress

from msgspec import Struct

from snapfs import launcher
from snapfs.errors import SnapfsError
from snapfs.format.ref import Ref
from snapfs.reader import Reader
from snapfs.repository import pins
from snapfs.restore.registry import RegistryEntry
from snapfs.settings import Settings


class Renewal(Struct):
    settings: Settings
    ref: Ref


async def keep_pinned(settings: Settings, entry: RegistryEntry) -> None:
    """Each renewal has a process of its own, because writing to S3 takes more than all the rest."""
    await asyncio.sleep(pins.FIRST_RENEWAL)
    while True:
        with suppress(OSError, SnapfsError):
            if entry.snapshot:
                ref = Ref.parse(entry.ref)._replace(id=entry.snapshot)
                launcher.launch(renew, Renewal(settings, ref), [], "the renewal of a pin")
        await asyncio.sleep(pins.RENEWAL)


def renew(request: Renewal, _: list[int]) -> None:
    """A failure is no loss, since many renewals fit in a grace period."""
    with suppress(SnapfsError), Reader(request.settings) as reader:
        reader.repository.pins.renew(reader.open(request.ref, hot=False).head)
