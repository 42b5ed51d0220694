"""A pod's annotations. `snapfs.io/NAME.CONTAINER` overrides `snapfs.io/NAME` for one container.

None of them can name a snapshot or a path of the node.
"""

import posixpath
import re
from collections.abc import Callable
from typing import Any

from msgspec import Struct

from snapfs.errors import UsageError
from snapfs.node.wrapper.container import ColdStartError, Container
from snapfs.quantities import parse_duration
from snapfs.restore.defaults import READY_TIMEOUT
from snapfs.restore.errors import RestoreError

PREFIX = "snapfs.io/"


class Options(Struct, kw_only=True):
    ready: str | None = None
    ready_timeout: float = READY_TIMEOUT
    ignore: list[str] = []  # The variables and the volumes whose content the key leaves out.
    seccomp: bool = True  # Whether a cold start may be refused what CRIU can't dump.
    snapshot: bool = True


def read(container: Container) -> Options:
    values: dict[str, Any] = {}
    # The sorting puts a container's own annotation after the pod's.
    for key, text in sorted((container.config.get("annotations") or {}).items()):
        name, _, whose = key.removeprefix(PREFIX).partition(".")
        if not key.startswith(PREFIX) or whose not in ("", container.name):
            continue
        try:
            if (parse := _PARSERS.get(name.lower())) is None:
                raise UsageError(f"there is no such annotation. Use {', '.join(_PARSERS)}.")
            values[name.lower().replace("-", "_")] = parse(text.strip())
        except (UsageError, RestoreError) as error:
            raise ColdStartError("annotation", f"{key[:100]}: {error}") from None
    options = Options(**values)
    if not options.snapshot:
        raise ColdStartError("off", f"{PREFIX}snapshot is off.")
    return options


def _ready(text: str) -> str | None:
    if text.lower() in ("", "app"):
        return None
    from snapfs.restore import ready

    address = ready.parse(text).address
    if address and address[0] not in ("localhost", "127.0.0.1", "::1"):
        raise UsageError(f"the check must ask the container itself. Write localhost:{address[1]}.")
    return text


def _timeout(text: str) -> float:
    if (seconds := parse_duration(text)) <= 0:
        raise UsageError("it must be more than zero.")
    return seconds


def _ignore(text: str) -> list[str]:
    items = filter(None, (item.strip() for item in re.split(r"[,\n]", text)))
    return [posixpath.normpath(item) if item.startswith("/") else item for item in items]


def _choice(yes: tuple[str, ...], no: tuple[str, ...]) -> Callable[[str], bool]:
    def parse(text: str) -> bool:
        if text.lower() not in yes + no:
            raise UsageError(f"{text[:40]!r} is neither {yes[0]} nor {no[0]}.")
        return text.lower() in yes

    return parse


_PARSERS: dict[str, Callable[[str], object]] = {
    "ready": _ready,
    "ready-timeout": _timeout,
    "ignore": _ignore,
    "seccomp": _choice(("default",), ("unconfined",)),
    "snapshot": _choice(("on", "true"), ("off", "false")),
}
