"""The cache's folder. Each use opens its files anew, so the folder can be deleted at any time."""

import os
import re
from contextlib import suppress

_DATA_FILE = re.compile(r"([0-9a-f]{16})\.data")
# With these flags, `open` follows no link, and doesn't block on a named pipe in a file's place.
_FLAGS = os.O_NOFOLLOW | os.O_NONBLOCK


class Folder:
    def __init__(self, cache: str) -> None:
        self.cache = cache
        self._path = os.path.join(cache, "data")

    def path(self, name: str) -> str:
        return f"{self._path}/{name}"

    def open(self, name: str, flags: int = os.O_RDONLY) -> int:
        return os.open(self.path(name), flags | _FLAGS, 0o600)

    def create(self, name: str) -> int:
        """Open a file for reading and writing, and make it and its folders if they are missing."""
        try:
            return self.open(name, os.O_RDWR | os.O_CREAT)
        except FileNotFoundError:
            for folder in (self.cache, self._path):
                os.makedirs(folder, 0o700, exist_ok=True)
            return self.open(name, os.O_RDWR | os.O_CREAT)

    def data_files(self) -> list[bytes]:
        """List the cache's own files. The folder may also hold files that snapfs didn't create."""
        found = map(_DATA_FILE.fullmatch, os.listdir(self._path))
        return [bytes.fromhex(match[1]) for match in found if match]

    def clear_old_layout(self) -> None:
        """Remove the cache of the first release, which has a file for each chunk in `chunks/`."""
        old = os.path.join(self.cache, "chunks")
        for digit in "0123456789abcdef":
            with suppress(OSError), os.scandir(f"{old}/{digit}") as entries:
                for entry in entries:
                    if re.fullmatch(digit + "[0-9a-f]{63}", entry.name):
                        with suppress(OSError):
                            os.unlink(entry.path)
                os.rmdir(f"{old}/{digit}")
        with suppress(OSError):
            os.unlink(f"{old}/usage")
            os.rmdir(old)

    def has_old_layout(self) -> bool:
        return os.path.lexists(os.path.join(self.cache, "chunks", "usage"))


def data_file(name: bytes) -> str:
    return f"{name.hex()}.data"
