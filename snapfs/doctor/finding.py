"""The outcome of one check."""

from typing import Literal, TypedDict

from snapfs.telemetry import logs

# "absent" is an optional part that isn't there, or a figure that could not be measured.
Status = Literal["ok", "absent", "warning", "problem"]


class Finding(TypedDict):
    check: str
    status: Status
    detail: str
    fix: str | None


def finding(check: str, status: Status, detail: str, fix: str | None = None) -> Finding:
    return Finding(check=check, status=status, detail=logs.redact(detail), fix=fix or None)
