"""The outcome of one check."""

from typing import Literal, TypedDict

from snapfs.errors import SnapfsError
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


def failure(check: str, error: SnapfsError) -> Finding:
    """Report an error, whose last sentence is its way out."""
    cause, _, way_out = str(error).rpartition(". ")
    return finding(check, "problem", cause or way_out, cause and way_out)
