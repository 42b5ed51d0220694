"""The TCP ports on which processes listen."""

from collections.abc import Iterable

from snapfs.restore.linux import processes

_LISTEN = b"0A"  # The state of a listening socket in /proc/PID/net/tcp.


def listening(pid: int, holders: Iterable[int]) -> set[int]:
    """Return the ports in the network namespace of `pid` on which any of `holders` listens."""
    tables = (processes.read(f"/proc/{pid}/net/{name}") for name in ("tcp", "tcp6"))
    rows = (line.split() for table in tables for line in table.splitlines())
    ports = {f"socket:[{int(row[9])}]": int(row[1][-4:], 16) for row in rows if row[3] == _LISTEN}
    links = (link for holder in holders for link in processes.descriptors(holder).values())
    return {ports[link] for link in links if link in ports} if ports else set()
