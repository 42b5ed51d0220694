"""The container that an engine asks runc to create: its command line, and its configuration."""

import json
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Literal

from msgspec import Struct

from snapfs.errors import SnapfsError
from snapfs.restore.description import Json
from snapfs.restore.linux import processes
from snapfs.restore.linux.namespaces import entered

# The label `reason` of the metric. docs/kubernetes.md explains each.
Reason = Literal[
    "no-snapshot",
    "untrusted",
    "off",
    "annotation",
    "unsupported",
    "volume",
    "memory-limit",
    "store",
    "damaged",
    "restore",
    "snapfs",
]

_CRI = "io.kubernetes.cri."
_WITH_VALUE = re.compile(
    r"--(root|log|log-format|criu|rootless|bundle|pid-file|console-socket|pidfd-socket"
    r"|preserve-fds)|-b"
)
# `runc restore` lacks every other flag of `runc create`.
_RESTORABLE = {"bundle", "b", "pid-file", "no-pivot", "no-new-keyring"}


class ColdStartError(SnapfsError):
    """Why a container starts cold."""

    def __init__(self, reason: Reason, text: str) -> None:
        super().__init__(text)
        self.reason: Reason = reason


class Container(Struct, kw_only=True):
    id: str
    runc: list[str]  # The real runc, with the engine's global flags.
    state: str  # runc's own folder for this container.
    bundle: str
    flags: dict[str, str]  # The flags of `create`, without their dashes.
    config: Json

    @property
    def namespace(self) -> str | None:
        """The pod's namespace. containerd sets this annotation, and a pod can't override it."""
        return self.annotation(f"{_CRI}sandbox-namespace")

    @property
    def name(self) -> str | None:
        """The container's name within its pod."""
        return self.annotation(f"{_CRI}container-name")

    @property
    def pod_name(self) -> str | None:
        return self.annotation(f"{_CRI}sandbox-name")

    @property
    def pod_uid(self) -> str | None:
        return self.annotation(f"{_CRI}sandbox-uid")

    @property
    def root(self) -> str:
        return os.path.realpath(os.path.join(self.bundle, self.config["root"]["path"]))

    @property
    def start_fifo(self) -> str:
        """runc reports a container as created while this exists, and `runc start` reads it."""
        return os.path.join(self.state, "exec.fifo")

    def annotation(self, name: str) -> str | None:
        value: str | None = (self.config.get("annotations") or {}).get(name)
        return value

    def joins(self, kind: str) -> str | None:
        """Return the path of the namespace of this kind that the container doesn't create itself.

        That is our own, if the configuration has none of this kind.
        """
        for item in self.config["linux"].get("namespaces") or ():
            if item["type"] == kind:
                return item.get("path") or None
        return _own_namespace(kind)

    def host_name(self) -> str:
        if path := self.joins("uts"):
            with entered("uts", path):
                return os.uname().nodename
        return str(self.config.get("hostname") or os.uname().nodename)

    def shares_with_node(self, kind: str) -> bool:
        """containerd names the node's namespaces by way of the pod's sandbox."""
        path = self.joins(kind)
        return path is not None and os.path.samefile(path, _own_namespace(kind))

    @contextmanager
    def configured(self, config: Json) -> Iterator[None]:
        """Let runc find `config` in the bundle while the block runs, and then the engine's own."""
        self.write(config)
        try:
            yield
        finally:
            self.write(self.config)

    def write(self, config: Json) -> None:
        path = os.path.join(self.bundle, "config.json")
        with open(f"{path}.new", "w", encoding="ascii") as file:
            os.fchmod(file.fileno(), os.stat(path).st_mode)
            file.write(json.dumps(config))
        os.replace(f"{path}.new", path)

    def check(self) -> None:
        """Raise if no snapshot of this container could be restored."""
        if cause := self._obstacle():
            raise ColdStartError("unsupported", f"snapfs can't restore a container that {cause}")

    def _obstacle(self) -> str | None:
        process = self.config["process"]
        if process.get("terminal"):
            return "has a terminal. Leave out `tty: true`, or -t."
        if not self.shares_with_node("user") or os.geteuid():
            return "has a user namespace. Leave out `hostUsers: false`, or --userns, and use root."
        if self.joins("pid") or self.joins("mount"):
            return "shares its PID namespace, as with `shareProcessNamespace` or `hostPID`."
        if self.shares_with_node("ipc"):
            return "shares the node's IPC namespace. Leave out `hostIPC`."
        if (path := self.joins("ipc")) and _has_system_v_objects(path):
            return "finds System V objects in its pod, since a restore would replace them."
        if process.get("selinuxLabel"):
            return "has an SELinux label, since each container's label has categories of its own."
        if unknown := sorted(self.flags.keys() - _RESTORABLE):
            return f"is created with --{unknown[0]}, which `runc restore` lacks."
        if names := {"LISTEN_FDS", "NOTIFY_SOCKET"} & os.environ.keys():
            return f"gets a socket from systemd, through {min(names)}."
        return None


def _own_namespace(kind: str) -> str:
    return f"/proc/self/ns/{ {'network': 'net', 'mount': 'mnt'}.get(kind, kind) }"


def _has_system_v_objects(namespace: str) -> bool:
    with entered("ipc", namespace):
        tables = [processes.read(f"/proc/sysvipc/{kind}") for kind in ("msg", "sem", "shm")]
    return any(table.splitlines()[1:] for table in tables)


def parse(runc: str, words: Sequence[str]) -> Container:
    """Read runc's arguments for `create`, and the bundle that they name."""
    general, flags = dict[str, str](), dict[str, str]()
    operands: list[str] = []
    prefix, remaining = [runc], iter(words)
    for word in remaining:
        if not word.startswith("-"):
            operands.append(word)
            continue
        given = [word, next(remaining, "")] if _WITH_VALUE.fullmatch(word) else [word]
        name, _, value = "=".join(given).lstrip("-").partition("=")
        (flags if operands else general)[name] = value
        prefix += [] if operands else given
    _, id = operands
    if flags.get("preserve-fds") == "0":
        del flags["preserve-fds"]
    bundle = os.path.abspath(flags.get("bundle") or flags.get("b") or ".")
    with open(os.path.join(bundle, "config.json"), "rb") as file:
        config = json.load(file)
    state = os.path.abspath(os.path.join(general.get("root") or "/run/runc", id))
    return Container(id=id, runc=prefix, state=state, bundle=bundle, flags=flags, config=config)
