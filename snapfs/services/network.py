"""Where a service reaches one replica: on a port that is kept for it, or in a network of its own.

The server of `serve` listens where it is told to, so it stays on the worker's network. Any other
program chooses its own ports, which two replicas can share only in separate namespaces.
"""

import asyncio
import errno
import fcntl
import os
import socket
import struct
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress

from msgspec.structs import replace

from snapfs.restore.linux.namespaces import entered, raise_loopback
from snapfs.restore.plan import Plan

LOOPBACK = "127.0.0.1"
# Servers give more trust to 127.0.0.1: uvicorn believes its X-Forwarded-For, and Redis lets it in
# without a password. So a client from another machine is given one of these addresses.
REMOTE_ON_THE_WORKER, REMOTE_IN_A_NAMESPACE = "127.0.0.2", "169.254.77.1"

# A handshake on the loopback ends within the call, unless the listener's queue is full. The kernel
# would then try again only after seconds, so snapfs gives up after this many and does that itself.
CONNECT_TIMEOUT = 0.005

_SIOCSIFADDR, _SIOCSIFNETMASK = 0x8916, 0x891C
_IP_BIND_ADDRESS_NO_PORT = 24
_FIRST_FREE_PORT = "/proc/sys/net/ipv4/ip_unprivileged_port_start"


class Network:
    def __init__(self, plan: Plan, is_published: bool) -> None:
        """`self.plan` is `plan` with what puts a replica into this network."""
        self._held = ExitStack()
        self._port = 0
        self._turn = asyncio.Lock()  # It lets the clients that woke the service in one by one.
        self._remote = REMOTE_ON_THE_WORKER
        self.plan = plan
        if plan.is_served:
            self._keep_port()
        elif is_published:
            self._make_namespace()

    def close(self) -> None:
        self._held.close()

    async def connect(self, port: int, is_remote: bool) -> socket.socket:
        """Connect to one of the replica's ports. For `serve`, `port` is 0.

        If the port's queue is full, this raises TimeoutError, and the caller should try again.
        """
        try:
            return await self._connect(LOOPBACK, port or self._port, is_remote)
        except ConnectionRefusedError:
            with suppress(OSError):
                if port:  # A program that binds "localhost" may have taken this address alone.
                    return await self._connect("::1", port, is_remote=False)
            raise

    async def _connect(self, host: str, port: int, is_remote: bool) -> socket.socket:
        with ExitStack() as on_failure:
            with self._inside():
                family = socket.AF_INET6 if ":" in host else socket.AF_INET
                sock = on_failure.enter_context(socket.socket(family, proto=socket.IPPROTO_TCP))
            sock.setblocking(False)
            if is_remote:
                sock.setsockopt(socket.IPPROTO_IP, _IP_BIND_ADDRESS_NO_PORT, 1)
                sock.bind((self._remote, 0))
            async with self._turn:
                await _connect_or_give_up(sock, (host, port))
            on_failure.pop_all()
        return sock

    def _inside(self) -> AbstractContextManager[None]:
        return entered("net", self.plan.netns) if self.plan.netns else nullcontext()

    def _keep_port(self) -> None:
        """Bind a free port without listening. The server can then bind it too, by its number."""
        with self._inside():
            holder = self._held.enter_context(socket.socket())
        holder.bind((LOOPBACK, 0))
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._port = holder.getsockname()[1]
        address = {"SNAPFS_HOST": LOOPBACK, "SNAPFS_PORT": str(self._port)}
        self.plan = replace(self.plan, env=self.plan.env | address)

    def _make_namespace(self) -> None:
        self._remote = REMOTE_IN_A_NAMESPACE
        with entered("net", None), socket.socket(type=socket.SOCK_DGRAM) as any_socket:
            self._held.callback(os.close, fd := os.open("/proc/thread-self/ns/net", os.O_RDONLY))
            raise_loopback()
            # As in Docker, any user may bind any port here. The setting is this namespace's alone.
            with suppress(OSError), open(_FIRST_FREE_PORT, "w") as setting:
                setting.write("0")
            for request, value in (
                (_SIOCSIFADDR, self._remote),
                (_SIOCSIFNETMASK, "255.255.255.255"),
            ):
                alias = struct.pack("16sH2x4s16x", b"lo:1", socket.AF_INET, socket.inet_aton(value))
                fcntl.ioctl(any_socket, request, alias)
        self.plan = replace(self.plan, netns=f"/proc/{os.getpid()}/fd/{fd}", needs_uplink=True)


async def _connect_or_give_up(sock: socket.socket, address: tuple[str, int]) -> None:
    if (code := sock.connect_ex(address)) == errno.EINPROGRESS:
        code = sock.connect_ex(address)  # A later call gives the outcome of the first.
    if code == errno.EALREADY:
        await asyncio.sleep(CONNECT_TIMEOUT)
        code = sock.connect_ex(address)
    if code not in (0, errno.EISCONN):
        code = errno.ETIMEDOUT if code == errno.EALREADY else code
        raise OSError(code, os.strerror(code))
