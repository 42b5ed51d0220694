"""A container's /etc/hosts and /etc/resolv.conf, with which it resolves names as the worker does.

In another network namespace, the worker's name server is out of reach if it listens on loopback, as
the one of systemd-resolved does. Unless an uplink relays it, the container then gets the servers
that this one forwards to.
"""

import logging
import os
import re
from collections.abc import Iterable
from contextlib import suppress

from snapfs.restore.linux import dns
from snapfs.restore.runtimes.container import spec

log = logging.getLogger(__name__)

# Where systemd-resolved and NetworkManager list the name servers behind their local ones.
UPSTREAMS = ("/run/systemd/resolve/resolv.conf", "/run/NetworkManager/no-stub-resolv.conf")

_SERVER = re.compile(rb"^nameserver[ \t]+\S.*\n?", re.MULTILINE)
# An address on loopback, or one that is tied to an interface of the worker, such as fe80::1%eth0.
_LOCAL_SERVER = re.compile(
    rb"^nameserver[ \t]+(?:(?:::ffff:)?127\.|(?:0\.0\.0\.0|[0:]*:0*1)(?![\w:.])|\S*%).*\n?",
    re.MULTILINE | re.IGNORECASE,
)


def hosts(network: str) -> bytes:
    """Return /etc/hosts for the network namespace at the path `network`."""
    text = _of_network(network, "hosts") or _read("/etc/hosts")
    return text + f"\n127.0.0.1 localhost {spec.HOSTNAME}\n".encode()


def resolver(network: str) -> bytes:
    """Return /etc/resolv.conf for the network namespace at the path `network`."""
    if own := _of_network(network, "resolv.conf"):
        return own
    workers = _read("/etc/resolv.conf")
    if os.path.samefile(network, "/proc/self/ns/net") or not _LOCAL_SERVER.search(workers):
        return workers
    if dns.is_relayed(network):
        return workers
    if found := reachable([workers, *map(_read, UPSTREAMS)]):
        return found
    log.warning(
        "the worker's only name servers are on its own loopback interface, which the container "
        "can't reach. Name another in /etc/netns/NAME/resolv.conf, or with "
        "`--volume FILE:/etc/resolv.conf`."
    )
    return workers


def reachable(files: Iterable[bytes]) -> bytes | None:
    """Return the first resolv.conf that still has a name server once the local ones are removed."""
    return next(filter(_SERVER.search, (_LOCAL_SERVER.sub(b"", text) for text in files)), None)


def _of_network(network: str, file: str) -> bytes:
    """Return what `ip netns exec` would put in place of a file in /etc, or nothing."""
    with suppress(OSError):
        for name in os.listdir("/etc/netns"):
            with suppress(OSError):
                if os.path.samefile(f"/run/netns/{name}", network):
                    return _read(f"/etc/netns/{name}/{file}")
    return b""


def _read(path: str) -> bytes:
    """Return a file without a byte order mark or CRLF, which resolvers can't read, or nothing."""
    if not os.path.isfile(path):
        return b""
    with open(path, "rb") as file:
        return file.read().removeprefix(b"\xef\xbb\xbf").replace(b"\r\n", b"\n")
