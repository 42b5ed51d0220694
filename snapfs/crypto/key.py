"""The key that opens an encrypted store: making one, and getting it from a file or a command.

It is one line, `snapfs-key-ID-SECRET`. The id is a hash of the secret, so it also tells a damaged
key from a wrong one.
"""

import os
import re
from contextlib import suppress

from snapfs.chunker.ids import chunk_id
from snapfs.crypto import files
from snapfs.errors import LockedError, SnapfsError, UsageError
from snapfs.settings import Keyring, Settings
from snapfs.text import KEY_PREFIX, printable

SIZE = 32
ID_DIGITS = 16


class Key:
    def __init__(self, secret: bytes) -> None:
        self.secret = secret
        self.id = chunk_id(KEY_PREFIX.encode() + secret).hex()[:ID_DIGITS]

    @property
    def line(self) -> str:
        return f"{KEY_PREFIX}{self.id}-{self.secret.hex()}"


def create(path: str) -> Key:
    """Make a key, and save it in a new file that only its owner can read."""
    key = Key(os.urandom(SIZE))
    try:
        with open(path, "x", opener=lambda name, how: os.open(name, how, 0o600)) as file:
            try:
                print(key.line, file=file, flush=True)
                os.fsync(file.fileno())
            except BaseException:
                with suppress(OSError):
                    os.unlink(path)
                raise
    except FileExistsError:
        raise UsageError(
            f"{printable(path)} exists, and may be the only key to a store. Name a new file."
        ) from None
    except OSError as error:
        raise SnapfsError(
            f"can't write {printable(path)}: {error.strerror}. Name another file."
        ) from None
    return key


def from_file(path: str, setting: str = "key_file") -> Key:
    text = files.read(path, setting, is_secret=True)
    return _parse(text, f"{setting} {printable(path)}", UsageError)


def of(settings: Settings) -> Key:
    """Return the key of settings that have one. It is obtained once for each command."""
    keyring = settings.keyring or Keyring.empty()
    if remembered := keyring.key:
        return Key(bytes.fromhex(remembered))
    if settings.key_file:
        key = from_file(settings.key_file)
    else:
        from snapfs.crypto import command  # It is slow to load.

        text = command.output(settings.key_command, settings.retry_deadline)
        key = _parse(text, "the output of key_command", LockedError)
    keyring.set_key(key.secret.hex())
    return key


def _parse(text: str, what: str, failure: type[SnapfsError]) -> Key:
    """Find the one key in a text. No error quotes the text."""
    found = set(re.findall(rf"{KEY_PREFIX}[\w-]*", text.lower()))
    if len(found) != 1:
        held = "several keys" if found else "no key"
        raise failure(f"{what} holds {held}. It must be the line that `snapfs key new` writes.")
    (line,) = found
    with suppress(ValueError):
        if (key := Key(bytes.fromhex(line[-2 * SIZE :]))).line == line:
            return key
    raise failure(f"{what} holds a key that is damaged or cut short. Restore it from a backup.")
