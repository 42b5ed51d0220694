"""Which processes get a worker's keys: snapfs's own do, and workloads don't."""

import os
import re
from contextlib import suppress

from snapfs.crypto import files
from snapfs.errors import UsageError
from snapfs.settings import Settings
from snapfs.text import KEY_PATTERN

_VARIABLES = "SNAPFS_KEY_FILE", "SNAPFS_KEY_COMMAND", "SNAPFS_SIGNING_KEY"


def obtain_key(settings: Settings) -> None:
    """Put the key in the keyring before a detached process starts, which has no terminal."""
    if settings.has_key:
        from snapfs.crypto import key

        key.of(settings)


def environment_without_keys() -> dict[str, str]:
    """Return this process's variables, less those that hold a key or lead to one."""
    return {
        name: value
        for name, value in os.environ.items()
        if name not in _VARIABLES and not re.search(KEY_PATTERN, value.lower())
    }


def key_secrets(settings: Settings) -> dict[str, str]:
    """Map a piece of each key's text to the key's name."""
    found = {}
    if settings.keyring and settings.keyring.key:
        found[settings.keyring.key] = "the store's key"
    if settings.signing_key:
        with suppress(UsageError, IndexError):
            # In OpenSSH's format for Ed25519, the fifth line is the one with most of the secret.
            lines = files.read(settings.signing_key, "signing_key", is_secret=False).splitlines()
            found[lines[4]] = "signing_key"
    return found
