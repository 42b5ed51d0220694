"""Volumes: a worker's own files inside a container. A snapshot holds only their paths."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from snapfs.restore.description import Json, Volume
from snapfs.restore.errors import RestoreError
from snapfs.restore.runtimes.container import spec


def parse(text: str) -> Volume:
    """Read `SOURCE:TARGET[:ro|:rw]`. Raises ValueError."""
    rest, _, mode = text.rpartition(":")
    if mode.lower() not in ("ro", "rw"):
        rest, mode = text, "rw"
    source, _, target = rest.rpartition(":")
    target = os.path.normpath("/" + target.lstrip("/")) if target.startswith("/") else "/"
    if not source or target == "/":
        raise ValueError(
            f"{text!r} is not a volume. Give SOURCE:TARGET or SOURCE:TARGET:ro, "
            "where TARGET is an absolute path in the container, below its root."
        )
    return Volume(source=os.path.abspath(source), target=target, read_only=mode.lower() == "ro")


def of_bundle(config: Mapping[str, Any], bundle: str) -> list[Volume]:
    return [
        Volume(
            source=os.path.normpath(os.path.join(bundle, mount["source"])),
            target=os.path.normpath(mount["destination"]),
            read_only="ro" in mount.get("options", ()),
        )
        for mount in config.get("mounts", ())
        if spec.is_bind(mount)
    ]


def moved(stored: Sequence[Volume], given: Sequence[Volume]) -> list[Volume]:
    """Return the stored volumes, with the source replaced where `given` has the same target."""
    by_target = {volume.target: volume for volume in stored}
    for volume in given:
        target = volume.target
        if target not in by_target:
            raise RestoreError(
                f"the snapshot has no volume at {target}, and a restore can't add one. "
                f"It has: {', '.join(by_target) or 'none'}."
            )
        if volume.read_only and not by_target[target].read_only:
            raise RestoreError(f"the snapshot's volume at {target} is writable. Leave out `:ro`.")
        by_target[target] = replace(by_target[target], source=volume.source)
    return list(by_target.values())


def mounts(volumes: Iterable[Volume]) -> list[Json]:
    """Return the volumes as OCI mounts, parents first. Raise if a source doesn't exist."""
    found = []
    for volume in sorted(volumes, key=lambda volume: volume.target):
        source, target = volume.source, volume.target
        if not os.path.exists(source):
            raise RestoreError(
                f"the volume at {target} needs {source}, which this worker lacks. "
                f"Create it, or name another with --volume SOURCE:{target}."
            )
        found.append(spec.bind(source, target, volume.read_only))
    return found
