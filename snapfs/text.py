"""Names, sizes, times and keys, as they appear in text."""

import os
import time

KEY_PREFIX = "snapfs-key-"
# This finds the key of an encrypted store, even a damaged one, in text that must not hold it.
KEY_PATTERN = f"({KEY_PREFIX})[0-9a-f]{{16}}-\\w{{16,}}"


def printable(text: str | bytes) -> str:
    """Escape whatever a terminal would not show as plain text."""
    decoded = os.fsdecode(text)
    return decoded if decoded.isprintable() else "".join(map(_escape, decoded))


def size(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB", "TiB"):
        if count < 1024 or unit == "TiB":
            break
        count /= 1024
    return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"


def timestamp(seconds: int) -> str:
    last = 253402300799  # The end of the year 9999.
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(min(seconds, last)))


def _escape(character: str) -> str:
    if character.isprintable():
        return character
    if "\udc80" <= character <= "\udcff":  # A byte that is not UTF-8.
        return f"\\x{ord(character) - 0xDC00:02x}"
    return ascii(character)[1:-1]
