"""Fetching again what fails its check, because a bit may have flipped in transit."""

from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from snapfs.errors import CorruptError

# Bytes that fail their check this many times in a row are damaged in the store itself.
CHECK_ATTEMPTS = 4

T = TypeVar("T")


def retry_if_corrupt(attempt: Callable[[], T]) -> T:
    """Repeat a read that fails its check, to tell damage in transit from damage in the store."""
    for _ in range(CHECK_ATTEMPTS - 1):
        with suppress(CorruptError):
            return attempt()
    return attempt()
