"""A machine within this one: its own cgroups, namespaces and system folders.

The rest of the filesystem, with /tmp and this repository, is the machine's own. Mounts are not
shared in either direction. The only network is the node's loopback and what is added to it.
"""

import json
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from snapfs.restore.linux import syscalls
from tools.nodes.relay import Relay

TOOLS = Path(__file__).resolve().parents[2] / ".tools"
SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
# Join the cgroups that come before `--`, then run what comes after.
_JOIN = 'while [ "$1" != -- ]; do echo 0 >"$1/cgroup.procs" || exit; shift; done; shift; exec "$@"'


def tool(path: str, goal: str = "") -> Path:
    """Return a path in .tools, which `tools/setup GOAL` fills."""
    if not (TOOLS / path).exists():
        raise FileNotFoundError(f"{TOOLS / path} is missing. Run tools/setup {goal}".strip() + ".")
    return TOOLS / path


def until(condition, what="a condition", seconds=60, interval=0.02):
    """Return the first true result of `condition()`. `what` is a text, or a function for one."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {seconds} s for {what() if callable(what) else what}")
        time.sleep(interval)
    return result


class Node:
    def __init__(self, folder: Path, hostname: str = "node1") -> None:
        """`folder` is created, holds the node's disk, and is removed with the node."""
        self.folder, self.hostname = Path(folder).absolute(), hostname
        self.env = {
            "PATH": f"{SYSTEM_PATH}:{Path(sys.executable).parent}",
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        self._stack = ExitStack()
        self._reached, self._daemons = set(), []

    def __enter__(self) -> "Node":
        keeper = Path(__file__).with_name("keeper.py")
        process = subprocess.Popen(
            [sys.executable, "-I", "-S", keeper, self.folder, self.hostname],
            env={"PATH": SYSTEM_PATH},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,  # A Ctrl-C must not interrupt its clean-up.
        )
        with ExitStack() as stack:
            stack.enter_context(process)  # This closes its stdin, and waits.
            if not (line := process.stdout.readline()):
                raise RuntimeError("the node did not start. It needs root; the cause is above.")
            reply = json.loads(line)
            self.pid, self.cgroups = reply["pid"], reply["cgroups"]
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()
        for daemon in self._daemons:  # They have ended with the node, and only need to be reaped.
            daemon.stop(signal.SIGKILL)

    def path(self, inside: str | Path) -> Path:
        """Return the path by which this process reaches one of the node's, sockets included."""
        return Path(f"/proc/{self.pid}/root", str(inside).lstrip("/"))

    def write(self, inside: str | Path, text: str, mode: int = 0o644) -> None:
        path = self.path(inside)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)  # It may be a link to one of the machine's files.
        path.write_text(text)
        path.chmod(mode)

    def link(self, program: Path, name: str = "") -> None:
        """Put one of the machine's programs on the node's PATH."""
        path = self.path("/usr/local/sbin") / (name or program.name)
        path.unlink(missing_ok=True)
        path.symlink_to(program)

    def mounts(self) -> list[str]:
        lines = Path(f"/proc/{self.pid}/mounts").read_text().splitlines()
        return [line.split()[1] for line in lines]

    def processes(self) -> dict[int, str]:
        """Return the command line of every live process, by its id inside the node."""
        found = {}
        for entry in self.path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                if words := (entry / "cmdline").read_text(errors="replace"):
                    found[int(entry.name)] = words.replace("\0", " ").strip()
        return found

    def command(self, *command: object) -> list[str]:
        """Return a command line that runs `command` in the node."""
        enter = ["nsenter", f"--target={self.pid}", "-m", "-u", "-i", "-n", "-p", "-C"]
        return ["sh", "-c", _JOIN, "sh", *self.cgroups, "--", *enter, *map(str, command)]

    def run(self, *command: object, env=None, check=True, timeout=120, **options):
        """Run a command in the node with `self.env` and `env`, and capture its output as text."""
        if "input" not in options:
            options.setdefault("stdin", subprocess.DEVNULL)
        done = subprocess.run(
            self.command(*command),
            env=self.env | (env or {}),
            capture_output=True,
            text=True,
            timeout=timeout,
            **options,
        )
        if check and done.returncode:
            words = " ".join(map(str, command))
            output = done.stdout[-2000:] + done.stderr[-4000:]
            raise RuntimeError(f"{words}: exit status {done.returncode}: {output}")
        return done

    def start(self, name: str, *command: object, env=None) -> "Daemon":
        """Start a daemon, which appends its output to the node's /var/log/NAME.log."""
        daemon = Daemon(self, name, command, self.env | (env or {}))
        self._daemons.append(daemon)
        return daemon

    @contextmanager
    def network(self, pid: int = 1):
        """Put this thread in the network of the node, or of one of its processes.

        The sockets and children that the thread makes meanwhile stay there.
        """
        namespace = self.path(f"/proc/{pid}/ns/net")
        with open("/proc/thread-self/ns/net") as own, open(namespace) as nodes:
            syscalls.setns(nodes.fileno(), syscalls.CLONE_NEWNET)
            try:
                yield
            finally:
                syscalls.setns(own.fileno(), syscalls.CLONE_NEWNET)

    def connect(self, address: str, port: int, timeout: float = 30) -> socket.socket:
        with self.network():
            return socket.create_connection((address, port), timeout)

    def get(self, url: str, data: bytes | None = None, timeout: float = 30) -> str:
        """Make an HTTP request from the node, and return the reply's body."""
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with self.network(), opener.open(url, data, timeout) as reply:
            return reply.read().decode()

    def reach(self, *ports: int) -> None:
        """Make servers on the machine's 127.0.0.1 answer at the same ports in the node.

        They answer on every address of the node, so pods reach them at their gateway.
        """
        for port in set(ports) - self._reached:
            with self.network():
                listener = socket.create_server(("0.0.0.0", port), backlog=1024)
            relay = Relay(listener, lambda port=port: socket.create_connection(("127.0.0.1", port)))
            self._stack.callback(relay.close)
            self._reached.add(port)

    def expose(self, address: str, port: int) -> int:
        """Return a port on the machine's 127.0.0.1 that leads to a server in the node."""
        listener = socket.create_server(("127.0.0.1", 0))
        self._stack.callback(Relay(listener, lambda: self.connect(address, port)).close)
        return listener.getsockname()[1]


class Daemon:
    def __init__(self, node: Node, name: str, command, env: dict[str, str]) -> None:
        self.name = name
        self._log = node.folder / f"root/var/log/{name}.log"
        with self._log.open("ab") as output:
            self._process = subprocess.Popen(
                node.command("setsid", *command),
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )

    @property
    def pid(self) -> int | None:
        """Its process id outside the node, or None once it has ended."""
        parent = self._process.pid  # That is nsenter, which forks to enter the PID namespace.
        while self.running():
            with suppress(OSError, ValueError):
                return int(Path(f"/proc/{parent}/task/{parent}/children").read_text())
            time.sleep(0.005)
        return None

    def poll(self) -> int | None:
        return self._process.poll()

    @property
    def returncode(self) -> int | None:
        return self._process.returncode

    def running(self) -> bool:
        return self._process.poll() is None

    def log(self) -> str:
        return self._log.read_text(errors="replace")

    def wait_for(self, condition, seconds: float = 60):
        """Return the first true result of `condition()`. Fail with the log if the daemon ends."""

        def state():
            return f"{self.name}, whose log ends:\n{self.log()[-3000:]}"

        def check():
            if not self.running():
                raise RuntimeError(f"exit status {self._process.returncode} from {state()}")
            return condition()

        return until(check, state, seconds, interval=seconds / 1000)

    def stop(self, number: int = signal.SIGTERM, timeout: float = 60) -> int:
        """Signal the daemon but not its children, and return its exit status."""
        if pid := self.pid:
            with suppress(ProcessLookupError):
                os.kill(pid, number)
        return self._process.wait(timeout)
