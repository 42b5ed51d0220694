"""Reading the small files that hold keys."""

import os
import stat

from snapfs.errors import UsageError
from snapfs.text import printable

# This has room for ten thousand signers.
MAX_SIZE = 1 << 20


def read(path: str, setting: str, *, is_secret: bool) -> str:
    """Return the text of a file. Errors call it by `setting`."""
    what = f"{setting} {printable(path)}"
    try:
        # Without O_NONBLOCK, opening a named pipe would wait for a writer.
        with open(path, "rb", opener=lambda name, how: os.open(name, how | os.O_NONBLOCK)) as file:
            mode = os.fstat(file.fileno()).st_mode
            if not stat.S_ISREG(mode):
                raise UsageError(f"{what} is not a regular file. Save the key in one.")
            data = file.read(MAX_SIZE + 1)
    except OSError as error:
        raise UsageError(
            f"can't read {what}: {error.strerror}. Check the path and its owner."
        ) from None
    if is_secret and mode & 0o077:
        raise UsageError(
            f"other users have access to {what}: its mode is {stat.S_IMODE(mode):03o}. "
            "Run `chmod 600` on it."
        )
    if len(data) > MAX_SIZE:
        raise UsageError(f"{what} is over 1 MiB, too large to hold keys. Check the path.")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise UsageError(
            f"{what} is not UTF-8 text. Check the path, or save the file as UTF-8."
        ) from None
