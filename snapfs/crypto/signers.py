"""The file `allowed_signers`, in the format of ssh-keygen(1): `principals [options] type key`."""

import re
import time
from fnmatch import fnmatchcase
from math import inf
from typing import NamedTuple

from snapfs.crypto import files
from snapfs.crypto.ssh import KEY_TYPE, NAMESPACE, encoded
from snapfs.errors import UsageError
from snapfs.text import printable

_WORD = r'(?:[^\s"]|"[^"]*")+'  # Spaces between double quotes don't end a word.
_TYPE = r"(?:ssh|ecdsa|sk)-\S+"
_LINE = re.compile(rf"({_WORD})\s+(?:(?!{_TYPE})({_WORD})\s+)?({_TYPE})\s+(\S+).*")
_OPTION = re.compile(
    r'(?:cert-authority|(namespaces|valid-after|valid-before)="([^"]*)")(?:,|$)', re.I
)
_ED25519 = re.compile(r"AAAAC3NzaC1lZDI1NTE5AAAAI[A-Za-z0-9+/]{43}")


class Signer(NamedTuple):
    key: str  # In base64, as in the file.
    valid_after: float = -inf
    valid_before: float = inf

    def is_valid(self) -> bool:
        """Judge by this worker's clock, since a signer can put any time into a ref."""
        return self.valid_after <= time.time() <= self.valid_before


class AllowedSigners:
    def __init__(self, path: str) -> None:
        """Read the file. Certificate authorities and keys of other types allow nothing."""
        text = files.read(path, "allowed_signers", is_secret=False)
        self.signers: list[Signer] = []
        for number, line in enumerate(map(str.strip, text.split("\n")), 1):
            try:
                if line and not line.startswith("#") and (signer := _parse(line)):
                    self.signers.append(signer)
            except ValueError as error:
                raise UsageError(
                    f"line {number} of allowed_signers {printable(path)} {error}. "
                    f"A line is like: ci@example.com {KEY_TYPE} AAAAC3Nz..."
                ) from None

    def valid_keys(self) -> list[str]:
        """Return the keys that are allowed now."""
        return sorted({signer.key for signer in self.signers if signer.is_valid()})

    def objection(self, public: bytes) -> str | None:
        """Say why a key is not allowed, or return None if it is."""
        if (key := encoded(public)) in self.valid_keys():
            return None
        if any(signer.key == key for signer in self.signers):
            return "is outside the time for which allowed_signers makes it valid"
        return f"allowed_signers doesn't list for the namespace {NAMESPACE}"


def _parse(line: str) -> Signer | None:
    if not (match := _LINE.fullmatch(line)):
        is_bare = re.match(_TYPE, line)
        raise ValueError("lacks a name before the key" if is_bare else "has no public key")
    _, options, kind, key = match.groups("")
    if kind == KEY_TYPE and not _ED25519.fullmatch(key):
        raise ValueError("has a key that is damaged or cut short")
    signer, applies = Signer(key), kind == KEY_TYPE
    while options:
        if not (option := _OPTION.match(options)):
            raise ValueError("has an option that is unknown, or lacks its double quotes")
        options, value = options[option.end() :], option[2]
        match (option[1] or "").lower():
            case "namespaces":
                applies &= _covers_namespace(value.split(","))
            case "valid-after":
                signer = signer._replace(valid_after=_time(value))
            case "valid-before":
                signer = signer._replace(valid_before=_time(value))
            case _:
                applies = False
    return signer if applies else None


def _covers_namespace(patterns: list[str]) -> bool:
    """Match as ssh does: with `*` and `?` as the only wildcards, and `!` to exclude."""
    found = [p for p in patterns if fnmatchcase(NAMESPACE, p.removeprefix("!").replace("[", "[[]"))]
    return bool(found) and not any(pattern.startswith("!") for pattern in found)


def _time(text: str) -> float:
    import calendar  # It is slow to load, and few files have times.

    if match := re.fullmatch(r"(?i)(\d{8}|\d{12}|\d{14})(z|utc)?", text):
        try:
            parsed = time.strptime(match[1].ljust(14, "0"), "%Y%m%d%H%M%S")
        except ValueError:
            pass
        else:
            return calendar.timegm(parsed) if match[2] else time.mktime(parsed)
    raise ValueError("has a time that is not YYYYMMDD[HHMM[SS]][Z]")
