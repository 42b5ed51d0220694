"""Telling a container's per-pod variables from those that decide what its snapshot holds.

The configuration doesn't say where a variable comes from, so its value has to show that. A variable
that isn't recognised stays in the key, which can cost a cold start but never gives wrong memory.
"""

import os
import re
import socket
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import NamedTuple

from snapfs.node.wrapper.container import Container
from snapfs.restore.runtimes.container import spec

# The engine and the GPU's device plugin set these for each container.
ENGINES = {"HOSTNAME", "NVIDIA_VISIBLE_DEVICES"}

# Kubernetes ends a generated name with five characters of this alphabet.
_GENERATED = re.compile(r".*-[bcdfghjklmnpqrstvwxz2456789]{5}")
_SERVICE_MARK = re.compile(r"(\w+)_PORT_\d+_(?:TCP|UDP|SCTP)_ADDR")
_SERVICE_SUFFIX = re.compile(
    r"_SERVICE_HOST$|_SERVICE_PORT(_\w+)?$|_PORT_\d+_(TCP|UDP|SCTP)(_PROTO|_PORT|_ADDR)?$"
)
# A node can hold a Service's address too, so DB_HOST must not be taken for one of these.
_PLACE = re.compile(r"(MY_|K8S_|KUBE_|KUBERNETES_)?(POD|NODE|HOST)_?(NAME|IP|ADDR|ADDRESS)")
_ADDRESS = re.compile(r"(?!127\.|0\.)\d+(\.\d+){3}|[0-9a-f]{1,4}(:[0-9a-f]{0,4}){2,7}")


class Variables(NamedTuple):
    shared: dict[str, str]  # These are part of the key.
    own: dict[str, str]  # These differ between the pods of one Deployment.
    services: dict[str, str]  # Kubernetes adds these for each Service in the namespace.


def split(container: Container, ignored: Collection[str]) -> Variables:
    everything = spec.variables(container.config["process"].get("env") or ())
    found, services = Variables({}, {}, {}), _services(everything)
    identities = _identities(container)
    for name, value in everything.items():
        if name in ENGINES or name in ignored or value in identities:
            found.own[name] = value
        elif name in services:
            found.services[name] = value
        elif _names_pod_or_node(container, name.upper(), value):
            found.own[name] = value
        else:
            found.shared[name] = value
    return found


def _services(variables: Mapping[str, str]) -> set[str]:
    known = {mark[1] for mark in map(_SERVICE_MARK.fullmatch, variables) if mark}
    names = set()
    for name, value in variables.items():
        suffix = _SERVICE_SUFFIX.search(name)
        if (suffix and name[: suffix.start()] in known) or (
            name.removesuffix("_PORT") in known and re.match(r"(tcp|udp|sctp)://", value)
        ):
            names.add(name)
    return names


def _identities(container: Container) -> set[str]:
    """Return the values that only this pod has: its uid, its generated name and its addresses."""
    name = container.pod_name or ""
    values = {container.pod_uid or "", name if _GENERATED.fullmatch(name) else ""}
    for mount in container.config.get("mounts") or ():
        if mount["destination"] == "/etc/hosts":
            with suppress(OSError), open(mount["source"], errors="replace") as file:
                rows = (line.split() for line in file.read(1 << 16).splitlines())
                values |= {row[0] for row in rows if name in row[1:] and _ADDRESS.fullmatch(row[0])}
    return values - {""}


def _names_pod_or_node(container: Container, name: str, value: str) -> bool:
    """Recognise a value that could also be an ordinary setting, if the name agrees with it."""
    if "POD" in name and value == container.pod_name:
        return True
    if not _PLACE.fullmatch(name):
        return False
    if value.partition(".")[0] == os.uname().nodename.partition(".")[0].lower():
        return True
    if not _ADDRESS.fullmatch(value):
        return False
    family = socket.AF_INET6 if ":" in value else socket.AF_INET
    with suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as trial:
        trial.bind((value, 0))  # This succeeds only for one of the node's own addresses.
        return True
    return False
