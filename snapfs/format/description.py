"""A snapshot's description as it is stored, and as the typed object that the code works with."""

from typing import Any

import msgspec

from snapfs.format import record
from snapfs.format.head import Head
from snapfs.restore.description import Description


def of(head: Head) -> Description:
    try:
        return msgspec.convert(head.description, Description)
    except msgspec.ValidationError as error:
        raise record.damaged(f"the description of snapshot {head.id}", str(error)) from error


def to_json(description: Description) -> dict[str, Any]:
    fields: dict[str, Any] = msgspec.to_builtins(description)
    return fields
