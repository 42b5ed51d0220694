"""Remembering failed restores, so that a lasting cause doesn't cost something at every start.

A snapshot that replaces a failed one notes the cause. If it fails for the same cause, a third
snapshot would most likely fail too, and so none is stored. A worker also notes a snapshot that
failed where another one worked, and tries that other one first from then on.
"""

import os
import re
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress

from snapfs.settings import Settings
from snapfs.warm.fingerprint.code import identify

# A cause is forgotten after this many seconds, so that a fleet recovers by itself once it is gone.
REMEMBERED_SECONDS = 86_400

UNSTORABLE = (
    "the snapshot before this one failed to restore in the same way. Remove the cause, or "
    "`snapfs rm` the ref to store a new snapshot now. Otherwise one is stored a day after the last."
)


def cause_of(reason: str) -> str:
    """Return a name for a failure that doesn't depend on the paths and numbers in its message."""
    return identify(re.sub(r"\S*[/\d]\S*", "", reason.partition("\n")[0]))[:8]


def recent(causes: Mapping[str, int]) -> dict[str, int]:
    return {cause: at for cause, at in causes.items() if abs(time.time() - at) < REMEMBERED_SECONDS}


def note_passed_over(settings: Settings, key: str, ids: Sequence[str]) -> None:
    if ids:
        with suppress(OSError), open(_note(settings, key), "w", encoding="ascii") as file:
            file.write(" ".join(ids))


def passed_over(settings: Settings, key: str) -> tuple[str, ...]:
    with suppress(OSError), open(_note(settings, key), encoding="ascii", errors="replace") as file:
        return tuple(file.read().split())
    return ()


def _note(settings: Settings, key: str) -> str:
    return os.path.join(settings.state, "fingerprints", f"{key}.failed")
