"""The options that make a start a service, and their checks. There is no I/O here."""

import ipaddress
import math
import re
from typing import NamedTuple

from msgspec import Struct

from snapfs.errors import UsageError

# One Python process passes on every request, so it can't keep more replicas than this busy.
MAX_REPLICAS = 256
RESTART_POLICIES = "no", "on-failure"

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,62}")
_PUBLISH = re.compile(r"(?:(.*):)?([0-9]{1,5}):([0-9]{1,5})(?:/tcp)?", re.IGNORECASE)


class Port(NamedTuple):
    """An address on which a service listens, and the replica's port to which it leads."""

    host: str
    port: int
    inner: int = 0  # 0 for `serve`, whose replicas listen wherever they are told to.

    @property
    def address(self) -> str:
        if not self.port:  # It is the path of a Unix socket.
            return self.host
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    def __str__(self) -> str:
        return f"{self.address}->{self.inner}" if self.inner else self.address


class ServiceOptions(Struct, frozen=True, kw_only=True):
    name: str | None = None
    idle: float | None = None  # Seconds without a request after which the replicas end.
    replicas: int = 1
    restarts: bool = False  # Whether a replica that fails is started again.


def check(
    name: str | None, idle: float | None, replicas: int, restart: str | None
) -> ServiceOptions:
    if name is not None and not (isinstance(name, str) and _NAME.fullmatch(name)):
        raise UsageError(
            f"{name!r:.100} can't be a name. Use up to 63 letters, digits, '_', '.' and '-', "
            "with a letter or a digit first."
        )
    if idle is not None and not (isinstance(idle, int | float) and 0 < idle < math.inf):
        raise UsageError("--idle is a time above zero, such as 5min. To never sleep, leave it out.")
    if not (isinstance(replicas, int) and 1 <= replicas <= MAX_REPLICAS):
        raise UsageError(f"--replicas is a whole number from 1 to {MAX_REPLICAS}.")
    if restart not in (None, *RESTART_POLICIES):
        raise UsageError(f"there is no restart policy {restart!r:.100}. Choose on-failure or no.")
    return ServiceOptions(name=name, idle=idle, replicas=replicas, restarts=restart == "on-failure")


def parse_publish(text: str) -> Port:
    """Read `[HOST:]PORT:PORT`. As with Docker, the default host is every IPv4 address."""
    if match := _PUBLISH.fullmatch(str(text).strip()):
        host, port, inner = (match[1] or "0.0.0.0").strip("[]"), int(match[2]), int(match[3])
        if _is_host(host) and 0 < port < 65_536 and 0 < inner < 65_536:
            return Port(host, port, inner)
    raise UsageError(
        f"{text!r:.100} is not [HOST:]PORT:PORT, such as 8080:80 or 127.0.0.1:8080:80. "
        "HOST is an IP address, and ports are single TCP ports from 1 to 65535."
    )


def _is_host(text: str) -> bool:
    try:
        return bool(text.lower() == "localhost" or ipaddress.ip_address(text))
    except ValueError:
        return False
