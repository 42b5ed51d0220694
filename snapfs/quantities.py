"""Sizes and durations, as people write them: `20G`, `1.5 GiB`, `90s`, `1h 30min`, `2 weeks`."""

import re

from snapfs.errors import UsageError

# A number may not contain a comma, because "1,500" means one and a half in much of the world.
_NUMBER = r"([0-9]{1,20}(?:_[0-9]{3}){0,6}(?:\.[0-9]{0,20})?|\.[0-9]{1,20})"

_SECONDS = {
    "ms msec millisecond milliseconds": 0.001,
    "s sec secs second seconds": 1,
    "m min mins minute minutes": 60,
    "h hr hrs hour hours": 3600,
    "d day days": 86_400,
    "w week weeks": 604_800,
}


def parse_size(text: str) -> int:
    """Return bytes. `GB` counts in thousands; `G`, `Gi` and `GiB` count in 1024s."""
    match = re.fullmatch(rf"{_NUMBER}\s*(?:([kmgtp])(ib|i|b)?|b|bytes?)?", text.strip().lower())
    if not match:
        raise UsageError(f"{text[:40]!r} is not a size. Write it like 500MB, 1.5GiB or 20G.")
    number, prefix, suffix = match.groups()
    power = "kmgtp".index(prefix) + 1 if prefix else 0
    return round(float(number) * (1000.0 if suffix == "b" else 1024.0) ** power)


def parse_duration(text: str) -> float:
    """Return seconds, which is also what a bare number means."""
    # A capital M means months to systemd, and minutes to other programs.
    if re.search(r"[0-9.]\s*M(?![A-Za-z])", text):
        raise UsageError(f"{text[:40]!r} could be minutes or months. Write it like 5min or 30d.")
    plain = text.strip().lower()
    if re.fullmatch(_NUMBER, plain):
        return float(plain)
    units = {name: seconds for names, seconds in _SECONDS.items() for name in names.split()}
    part = rf"{_NUMBER}\s*([a-z]+)\s*"
    parts = re.findall(part, plain) if re.fullmatch(f"(?:{part})+", plain) else []
    if not parts or any(unit not in units for _, unit in parts):
        raise UsageError(f"{text[:40]!r} is not a duration. Write it like 90s, 1h30m or 7d.")
    return sum(float(number) * units[unit] for number, unit in parts)
