"""The worker's GPUs as its Container Device Interface (CDI) specifications describe them."""

import json
import os
import re
from collections.abc import Iterator, Sequence
from typing import Any

from snapfs.restore.description import Json
from snapfs.restore.errors import RestoreError
from snapfs.restore.linux import processes

# A specification in a later folder overrides one in an earlier folder.
FOLDERS = "/etc/cdi:/var/run/cdi"
KIND = "nvidia.com/gpu"


def devices() -> dict[str, list[Json]]:
    """Return the container edits for each device's name. Without a specification there are none."""
    known: dict[str, list[Json]] = {}
    for path, document in _documents():
        try:
            for device in document["devices"]:
                edits = (document.get("containerEdits"), device.get("containerEdits"))
                known[str(device["name"])] = [item for item in edits if item]
        except (AttributeError, KeyError, TypeError) as error:
            raise RestoreError(f"{path} is not a valid CDI specification: {error!r}.") from error
    return known


def minors(edits: Sequence[Json]) -> set[int]:
    """Return the minor numbers of the GPUs whose device nodes these edits add."""
    matches = (re.fullmatch(r"/dev/nvidia(\d+)", path) for path in _nodes(edits))
    return {int(match[1]) for match in matches if match}


def is_whole_gpu(edits: Sequence[Json], minor: int) -> bool:
    """Return whether these edits add just this GPU, and not one of its MIG instances."""
    is_mig = any(path.startswith("/dev/nvidia-caps/") for path in _nodes(edits))
    return minors(edits) == {minor} and not is_mig


def _nodes(edits: Sequence[Json]) -> list[str]:
    return [node["path"] for item in edits for node in item.get("deviceNodes") or ()]


def _documents() -> Iterator[tuple[str, Any]]:
    for folder in os.environ.get("SNAPFS_CDI_PATH", FOLDERS).split(":"):
        for name in sorted(processes.listing(folder)):
            if not name.endswith((".json", ".yaml")):
                continue
            path = os.path.join(folder, name)
            with open(path, encoding="utf-8-sig", errors="replace") as file:
                text = file.read()
            if "nvidia.com" in text:
                document = _parse(path, text)
                if isinstance(document, dict) and document.get("kind") == KIND:
                    yield path, document


def _parse(path: str, text: str) -> Any:
    import yaml  # This import is slow, and only a worker with a CDI specification needs it.

    try:
        if path.endswith(".json"):
            return json.loads(text)
        return yaml.load(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    except (ValueError, yaml.YAMLError) as error:
        raise RestoreError(f"{path} is not a valid CDI specification: {error}") from error
