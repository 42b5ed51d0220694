"""Keeping a new snapshot from inheriting the damage of the one that it replaces."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from snapfs.errors import NotFoundError
from snapfs.format.ref import Ref
from snapfs.maintenance.verify import Verification
from snapfs.repository import Repository
from snapfs.repository.records import CONNECTIONS
from snapfs.settings import Settings


def mark(settings: Settings, damaged: Ref) -> None:
    """Verify the snapshot that failed, which marks its damaged packs.

    Otherwise the new snapshot would share the damaged chunks, and no start would ever restore.
    """
    with (
        suppress(NotFoundError),
        Repository.open(settings, writable=True) as repository,
        ThreadPoolExecutor(CONNECTIONS) as pool,
    ):
        Verification(repository, pool, damaged).run(quick=False)
