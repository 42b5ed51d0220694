"""Small JSON files that the short-lived processes of a node share."""

import fcntl
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any


@contextmanager
def edited(path: str) -> Iterator[dict[str, Any]]:
    """Lock a file and yield its fields, which are written back if the block changes them."""
    os.makedirs(os.path.dirname(path), 0o700, exist_ok=True)
    with open(os.open(path, os.O_RDWR | os.O_CREAT, 0o600), "r+", encoding="ascii") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        before = {}
        with suppress(ValueError, TypeError):  # The file is new, or a power cut has damaged it.
            before = dict(json.load(file))
        yield (fields := dict(before))
        if fields != before:
            file.seek(0)
            file.write(json.dumps(fields))
            file.truncate()
