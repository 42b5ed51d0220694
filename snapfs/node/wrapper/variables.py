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
from snapfs.node.wrapper.identity import ADDRESS, PodIdentity
from snapfs.restore.runtimes.container import spec

# The engine and the GPU's device plugin set these for each container.
ENGINES = {"HOSTNAME", "NVIDIA_VISIBLE_DEVICES"}

_SERVICE_MARK = re.compile(r"(\w+)_PORT_\d+_(?:TCP|UDP|SCTP)_ADDR")
_SERVICE_SUFFIX = re.compile(
    r"_SERVICE_HOST$|_SERVICE_PORT(_\w+)?$|_PORT_\d+_(TCP|UDP|SCTP)(_PROTO|_PORT|_ADDR)?$"
)
# A node can hold a Service's address too, so DB_HOST must not be taken for one of these.
_PLACE = re.compile(r"(MY_|K8S_|KUBE_|KUBERNETES_)?(POD|NODE|HOST)_?(NAME|IP|ADDR|ADDRESS)")


class Variables(NamedTuple):
    shared: dict[str, str]  # These are part of the key.
    own: dict[str, str]  # These differ between the pods of one Deployment.
    services: dict[str, str]  # Kubernetes adds these for each Service in the namespace.


def split(container: Container, pod: PodIdentity, ignored: Collection[str]) -> Variables:
    everything = spec.variables(container.config["process"].get("env") or ())
    found, services = Variables({}, {}, {}), _services(everything)
    for name, value in everything.items():
        # Some servers take the address to listen on from HOSTNAME, which is then a setting.
        is_engines = name in ENGINES and (name != "HOSTNAME" or value == container.host_name())
        if is_engines or name in ignored or value in pod.addresses:
            found.own[name] = value
        elif name in services:
            found.services[name] = value
        elif _names_pod_or_node(container, name.upper(), value):
            found.own[name] = value
        else:
            # In a value such as "pod=NAME,team=a", all but the pod's name is part of the key.
            found.shared[name] = value
            for number, text in enumerate(pod.unique):
                found.shared[name] = found.shared[name].replace(text, f"\0{number}")
            if found.shared[name] != value:
                found.own[name] = value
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


def _names_pod_or_node(container: Container, name: str, value: str) -> bool:
    """Recognise a value that could also be an ordinary setting, if the name agrees with it."""
    if "POD" in name and value == container.pod_name:
        return True
    if not _PLACE.fullmatch(name):
        return False
    if value.partition(".")[0] == os.uname().nodename.partition(".")[0].lower():
        return True
    if not ADDRESS.fullmatch(value):
        return False
    family = socket.AF_INET6 if ":" in value else socket.AF_INET
    with suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as trial:
        trial.bind((value, 0))  # This succeeds only for one of the node's own addresses.
        return True
    return False
