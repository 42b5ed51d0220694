"""Which processes get a worker's keys: snapfs's own do, and workloads don't."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress

from snapfs.crypto import files
from snapfs.errors import UsageError
from snapfs.settings import Settings
from snapfs.text import KEY_PATTERN, printable

_VARIABLES = "SNAPFS_KEY_FILE", "SNAPFS_KEY_COMMAND", "SNAPFS_SIGNING_KEY"
# In the base64 of an OpenSSH Ed25519 key, these characters hold only bytes of the secret. They are
# on one line at each usual width, which is 64, 70 or 76.
_SECRET_PART = slice(230, 256)


def obtain_key(settings: Settings) -> None:
    """Put the key in the keyring before a detached process starts, which has no terminal."""
    if settings.has_key:
        from snapfs.crypto import key

        key.of(settings)


def environment_without_keys(signing_key: str) -> dict[str, str]:
    """Return this process's variables, less those that hold a key or lead to one."""
    pattern = "|".join([f"(?i:{KEY_PATTERN})", *map(re.escape, _signing_secret(signing_key))])
    return {
        name: value
        for name, value in os.environ.items()
        if name not in _VARIABLES and not re.search(pattern, value)
    }


def refuse_shared(settings: Settings, shared: Iterable[str]) -> None:
    """Raise if one of the files or folders that a container is to get holds a key."""
    for source in shared:
        for path in settings.key_files:
            if f"{os.path.realpath(path)}/".startswith(os.path.join(os.path.realpath(source), "")):
                raise UsageError(
                    f"the container would get {printable(source)}, and with it the key "
                    f"{printable(path)}. Move the key out of it."
                )


def key_secrets(settings: Settings) -> dict[str, str]:
    """Map a piece of each key's text to the key's name."""
    found = dict.fromkeys(_signing_secret(settings.signing_key), "signing_key")
    if settings.keyring and (key := settings.keyring.key):
        found[key] = "the store's key"
    return found


def _signing_secret(path: str) -> list[str]:
    with suppress(UsageError):  # Whatever needs the key reports that.
        text = files.read(path, "signing_key", is_secret=False) if path else ""
        body = re.sub(r"-----[A-Z ]+-----|\s", "", text)
        if len(body) >= _SECRET_PART.stop:
            return [body[_SECRET_PART]]
    return []
