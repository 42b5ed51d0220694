"""Lets clients reach a server in a gVisor sandbox, at the address that it listens on.

gVisor can checkpoint only its own network stack, not the host's. So the sandbox has only a loopback
interface, and the relay opens each of the sandbox's listening TCP ports on the worker's network
too. An agent, started inside with `runsc exec`, forwards the connections over a Unix socket. The
agent is stopped during a checkpoint, so no snapshot contains it.
"""

import contextlib
import encodings
import errno
import importlib
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial

from snapfs.restore.errors import RestoreError
from snapfs.restore.linux import deadlines, processes, sockets, syscalls
from snapfs.restore.replica import Replica
from snapfs.restore.runtimes.container import agent, spec

HOME = "/.snapfs"  # The agent's folder is mounted at this path in the sandbox.
MODULES = ("_socket", "select")
TOKEN_BYTES = 16
# How long the agent may take to start or stop. It takes a fraction of a second on an idle machine.
AGENT_SECONDS = 60.0
# How long a sandbox may outlive its workload.
SANDBOX_END_SECONDS = 10.0
NOBODY = 65534

Address = tuple[str, int]


class Relay:
    def __init__(self, replica: Replica, folder: str, runsc: Sequence[str]) -> None:
        """Copy the agent into a new `folder`. The caller must add `self.mount` to the sandbox."""
        self._replica = replica
        self._folder = folder
        self._command = [*runsc, "exec", "--process", f"{folder}.json", replica.id]
        self._listeners: dict[Address, socket.socket] = {}
        self._targets: dict[Address, Address] = {}
        self._waiting: dict[bytes, socket.socket] = {}
        self._agent: subprocess.Popen[bytes] | None = None
        self._running = threading.Event()
        self._asking = threading.Lock()
        self.mount = spec.bind(folder, HOME)
        process = {
            "args": [*_copy_python(folder), "-S", f"{HOME}/agent.py", f"{HOME}/socket"],
            "env": [f"PYTHONHOME={HOME}", f"PYTHONPATH={HOME}", "PYTHONUTF8=1"],
            "cwd": "/",
            "user": {"uid": NOBODY, "gid": NOBODY},
        }
        with open(f"{folder}.json", "w", encoding="ascii") as file:
            json.dump(process, file)
        accept_at(folder, "socket", self._pair)
        os.chmod(f"{folder}/socket", 0o666)

    def start(self, sandbox: int) -> None:
        """Start the agent, and wait until the workload's current ports are open on the worker."""
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        self._agent = child = self._replica.inside.spawn(self._command, bufsize=0, **pipes)
        assert child.stdout
        lines = iter(partial(child.stdout.readline, agent.BUFFER_BYTES), b"")
        if not syscalls.readable([child.stdout.fileno()], AGENT_SECONDS):
            raise RestoreError(
                f"gVisor's network relay didn't start in {AGENT_SECONDS:g} s. "
                f"Check that the sandbox, process {sandbox}, is not stopped or frozen."
            )
        try:
            self._follow(next(lines, b"it ended at once"))
        except AgentError:
            # If the sandbox ends, the agent failed only because the workload has exited. The
            # workload's exit status is reported instead.
            if _ends_soon(sandbox):
                return
            raise
        self._running.set()

        def follow() -> None:
            with contextlib.suppress(AgentError):  # runsc prints an error when the sandbox ends.
                try:
                    for line in lines:
                        self._follow(line)
                except PortError as error:
                    self._replica.fail(str(error))

        _in_thread(follow)

    def stop(self) -> None:
        """End the agent and its connections. New clients wait until the next `start`."""
        with self._asking:
            self._running.clear()
            assert self._agent and self._agent.stdin
            self._agent.stdin.close()
        try:
            self._agent.wait(AGENT_SECONDS)
        except subprocess.TimeoutExpired:
            raise TimeoutError from None
        for token in list(self._waiting):
            if client := self._waiting.pop(token, None):
                client.close()

    def _follow(self, line: bytes) -> None:
        if not re.fullmatch(rb"([0-9a-f.:]+,\d+ ?)*\n", line):
            raise AgentError(f"gVisor's network relay can't start: {os.fsdecode(line).strip()}")
        pairs = (item.partition(",") for item in line.decode().split())
        self._targets = _targets({(host, int(port)) for host, _, port in pairs})
        for address in self._listeners.keys() - self._targets.keys():
            self._listeners.pop(address).shutdown(socket.SHUT_RDWR)
        for address in self._targets.keys() - self._listeners.keys():
            listener = self._replica.inside.call(partial(_listen, address))
            self._listeners[address] = listener
            _in_thread(partial(_accept, listener, partial(self._ask, address)))

    def _ask(self, address: Address, client: socket.socket) -> None:
        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        token = os.urandom(TOKEN_BYTES // 2).hex()
        while self._running.wait():
            with self._asking:
                if self._running.is_set():
                    assert self._agent and self._agent.stdin
                    host, port = self._targets.get(address, address)
                    self._agent.stdin.write(f"{token} {host} {port}\n".encode())
                    self._waiting[token.encode()] = client
                    return

    def _pair(self, inner: socket.socket) -> None:
        is_talking = syscalls.readable([inner.fileno()], AGENT_SECONDS)
        token = inner.recv(TOKEN_BYTES, socket.MSG_DONTWAIT) if is_talking else b""
        with self._asking:
            client = self._waiting.pop(token, None)
        if client:
            agent.join(client, inner)
        inner.close()


class AgentError(RestoreError):
    """The agent printed something other than its list of addresses."""


class PortError(RestoreError):
    """The worker can't listen where the workload does."""


def accept_at(folder: str, name: str, serve: Callable[[socket.socket], None]) -> None:
    """Serve each connection to a new Unix socket on a thread of its own."""
    listener = sockets.listen(folder, name)
    listener.listen(socket.SOMAXCONN)
    _in_thread(partial(_accept, listener, serve))


def _ends_soon(pid: int) -> bool:
    deadline = time.monotonic() + SANDBOX_END_SECONDS
    while processes.started(pid) is not None:
        if time.monotonic() > deadline:
            return False
        time.sleep(0.01)
    return True


def _targets(listening: set[Address]) -> dict[Address, Address]:
    """Map each address to open on the worker to the workload's address that it leads to.

    A listener on `::` also gets IPv4 clients, unless the workload has an IPv4 listener on that
    port. It may add one later, so the worker has a socket for each family, and no dual-stack one.
    """
    # Java binds an IPv4 address in its IPv6 form.
    targets = {(host.removeprefix("::ffff:"), port): (host, port) for host, port in listening}
    ipv4_ports = {port for host, port in targets if ":" not in host}
    for port in (port for host, port in listening if host == "::"):
        if port not in ipv4_ports:
            targets["0.0.0.0", port] = "::", port
        if not socket.has_dualstack_ipv6():
            del targets["::", port]
    return targets


def _listen(address: Address) -> socket.socket:
    family = socket.AF_INET6 if ":" in address[0] else socket.AF_INET
    try:
        return socket.create_server(address, family=family)
    except OSError as error:
        raise PortError(
            f"can't listen on port {address[1]} for the workload: {os.strerror(error.errno or 0)}. "
            "Stop what holds it, or give the replica its own network with --netns."
        ) from error


def _accept(listener: socket.socket, serve: Callable[[socket.socket], None]) -> None:
    def serve_one(connection: socket.socket) -> None:
        try:
            serve(connection)
        except OSError:
            connection.close()

    with listener:
        while True:
            try:
                _in_thread(partial(serve_one, listener.accept()[0]))
            except OSError as error:
                if error.errno == errno.EINVAL:  # The listener was shut down.
                    return
                # Descriptors have probably run out, so wait for a connection to close.
                time.sleep(0.1)


def _in_thread(function: Callable[[], None]) -> None:
    threading.Thread(target=function, name="relay", daemon=True).start()


def _copy_python(folder: str) -> list[str]:
    """Copy just enough of this Python to run the agent in any image, and return how to start it."""
    python = os.path.realpath(sys.executable)
    tracing = {**os.environ, "LD_TRACE_LOADED_OBJECTS": "1"}
    listed = deadlines.run([python, "-V"], env=tracing).stdout
    libraries = re.findall(r"(?:=> |\t)(/.*) \(0x", listed)
    modules = (getattr(importlib.import_module(name), "__file__", None) for name in MODULES)
    files = {os.path.basename(path): path for path in filter(None, modules)}
    # A relocatable build may name its libpython as $ORIGIN/../lib/NAME, so keep that layout.
    files |= {f"lib/{os.path.basename(path)}": path for path in libraries}
    files |= {"bin/python": python, "agent.py": agent.__file__}
    for name in ("__init__.py", "aliases.py", "utf_8.py"):
        files[f"encodings/{name}"] = os.path.join(os.path.dirname(encodings.__file__), name)
    for name in (folders := ("bin", "lib", "encodings")):
        os.makedirs(f"{folder}/{name}")
    for name, path in files.items():
        shutil.copyfile(path, f"{folder}/{name}")
    for name in (*files, *folders, "."):
        os.chmod(f"{folder}/{name}", 0o755)
    loader = [f"{HOME}/{name}" for name in files if name.startswith(("lib/ld-", "lib/ld64"))]
    return [*loader, *(["--library-path", f"{HOME}/lib"] if loader else []), f"{HOME}/bin/python"]
