"""The way out of a replica's private network: IPv4 TCP and UDP, through slirp4netns.

slirp4netns gives the namespace a tap interface with a default route, and repeats each connection
from an ordinary socket on the worker. So it needs no bridge, firewall rule or sysctl. It lives
outside the replica's PID namespace, and a snapshot holds nothing of it.
"""

import logging
import os
import subprocess

from snapfs.restore.linux import deadlines, syscalls
from snapfs.restore.replica import Replica
from snapfs.restore.step import Step

log = logging.getLogger(__name__)

PROGRAM = "slirp4netns"
HOW_TO_INSTALL = f"Install the {PROGRAM} package."
# The workload can't reach a real host in this network. The default, 10.0.2.0/24, is a common subnet
# in clouds, while this one is reserved for benchmarks.
NETWORK = "198.19.77.0/24"
# It is up within milliseconds, so after this many seconds it has hung.
START_TIMEOUT = 5.0

_FLAGS = (
    *("--configure", f"--cidr={NETWORK}", "--netns-type=path"),
    "--mtu=65520",  # Each packet costs two system calls, so the largest packets are the fastest.
    *("--disable-host-loopback", "--disable-dns"),  # Either would lead to the worker's loopback.
    *("--enable-sandbox", "--enable-seccomp"),  # It parses the workload's packets.
)
# Its sandbox mounts over /tmp and unmounts the rest. Neither may propagate to the replica.
_OWN_MOUNTS = "unshare", "--mount", "--propagation=slave"


class UplinkStep(Step):
    def __init__(self) -> None:
        self._ready: int | None = None  # A pipe that gets a byte once the interface is up.

    def begin(self, replica: Replica) -> None:
        # gVisor has a network stack of its own, with only loopback.
        if not replica.plan.needs_uplink or replica.entry.runtime == "runsc":
            return
        import shutil  # Only a start in a private network pays for these imports.

        from snapfs.restore.linux import dns

        if not (program := shutil.which(PROGRAM)):
            _warn(f"{PROGRAM} is not installed. {HOW_TO_INSTALL}")
            return
        network = f"/proc/{replica.guard}/ns/net"
        try:
            replica.cleanup.enter_context(dns.relayed(network))
            self._start(replica, program, network)
        except OSError as error:
            _warn(f"its uplink can't start: {error}. `snapfs doctor` checks what that needs.")
        if not replica.plan.is_restore:
            self._await(replica)

    def staged(self, replica: Replica) -> None:
        # CRIU needs the route already, to connect the workload's UDP sockets again.
        self._await(replica)

    def _start(self, replica: Replica, program: str, network: str) -> None:
        ready, its_ready = os.pipe()
        # It exits once this pipe has no writer, which is also so after the supervisor was killed.
        its_exit, alive = os.pipe()
        for fd in (ready, alive):
            replica.cleanup.callback(os.close, fd)
        pipes = f"--ready-fd={its_ready}", f"--exit-fd={its_exit}"
        with open(its_ready, "wb"), open(its_exit, "rb"), open(_log(replica), "wb") as errors:
            child = subprocess.Popen(
                [*_OWN_MOUNTS, program, *_FLAGS, *pipes, network, "eth0"],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=errors,
                pass_fds=(its_ready, its_exit),
                cwd="/",
                start_new_session=True,
            )
        replica.cleanup.callback(deadlines.wait, child, PROGRAM)
        replica.cleanup.callback(child.kill)
        self._ready = ready

    def _await(self, replica: Replica) -> None:
        if self._ready is None:
            return
        with replica.phase("uplink"):
            if syscalls.readable([self._ready], START_TIMEOUT) and os.read(self._ready, 1):
                return
        with open(_log(replica), errors="replace") as file:
            cause = "; ".join(file.read().splitlines()[-3:]) or "it gave no reason"
        _warn(f"{PROGRAM} didn't start ({cause}). It needs version 1.1 or newer, and /dev/net/tun.")


def _log(replica: Replica) -> str:
    return os.path.join(replica.folder, "uplink.log")


def _warn(cause: str) -> None:
    log.warning("the workload can't connect to other hosts, because %s", cause)
