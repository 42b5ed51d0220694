"""What a pod's name and its /etc/hosts say about which pod it is. An engine passes no more."""

import re
from contextlib import suppress
from typing import NamedTuple

from snapfs.node.wrapper.container import Container

# Kubernetes ends a generated name with five characters of this alphabet. A Deployment puts a hash
# before those, and a CronJob a time.
_GENERATED = re.compile(r"(-[bcdfghjklmnpqrstvwxz0-9]+)?-[bcdfghjklmnpqrstvwxz2456789]{5}$")
_ORDINAL = re.compile(r"-\d+$")
ADDRESS = re.compile(r"(?!127\.|0\.)\d+(\.\d+){3}|[0-9a-f]{1,4}(:[0-9a-f]{0,4}){2,7}")


class PodIdentity(NamedTuple):
    workload: str  # The part of the name that the pods of one Deployment, Job or the like share.
    unique: list[str]  # The pod's uid, and its name if that is generated.
    addresses: set[str]
    is_named: bool  # Whether someone has chosen its name, which may then mean something.
    is_member: bool  # Whether it also has a DNS name of its own, as a StatefulSet's pod does.


def of(container: Container) -> PodIdentity:
    name = container.pod_name or ""
    workload, is_generated = _GENERATED.subn("", name)
    rows = [row for row in _hosts(container) if name in row[1:] and ADDRESS.fullmatch(row[0])]
    is_named = bool(name and not is_generated)
    return PodIdentity(
        workload=_ORDINAL.sub("", name) if is_named else workload,
        unique=list(filter(None, [container.pod_uid, name if is_generated else None])),
        addresses={row[0] for row in rows},
        is_named=is_named,
        is_member=is_named and any(row[1].startswith(f"{name}.") for row in rows),
    )


def _hosts(container: Container) -> list[list[str]]:
    for mount in container.config.get("mounts") or ():
        if mount["destination"] == "/etc/hosts":
            with suppress(OSError), open(mount["source"], errors="replace") as file:
                return [line.split() for line in file.read(1 << 16).splitlines()]
    return []
