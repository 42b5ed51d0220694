"""A warm server, and the ways to restart it. Each is a contender, timed to its first answer."""

import http.client
import os
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from snapfs.restore.criu import program as criu
from tools import servers
from tools.benchmarks import peers
from tools.benchmarks.lab import (
    TIMEOUT,
    WORKLOADS,
    Lab,
    Result,
    Trial,
    background,
    expect,
    wait_until,
)
from tools.link import PROFILES

# A restore's round trips: the ref, the head together with the working set, the metadata, the data.
ROUND_TRIPS = 4

_SILENT = "sh", "-c", 'exec "$@" >/dev/null 2>&1', "sh"
# A restored process needs its old pid, so it gets a new PID namespace. Ending the namespace also
# ends every process in it.
OWN_PIDS = "unshare", "--pid", "--fork", "--mount-proc", "--kill-child"
_LAZILY = """
"$0" lazy-pages -D "$1" -W "$2" &
until [ -S "$2/lazy-pages.socket" ]; do sleep 0.005; done
"$0" restore --lazy-pages -D "$1" -W "$2"
"""
# A replica drops SYNs until its hooks have run, and TCP would send the next only after a second.
# With this timeout, the client tries again about as soon as after a refused connection.
CONNECT_TIMEOUT = 0.01


def get(port: int, route: str) -> str:
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=CONNECT_TIMEOUT)
    try:
        connection.connect()
        connection.sock.settimeout(TIMEOUT)
        connection.request("GET", route)
        reply = connection.getresponse()
        expect(reply.status, 200)
        return reply.read().decode()
    finally:
        connection.close()


def ask(port: int, route: str, starter: subprocess.Popen | None = None) -> str:
    """Return the answer to a route. Wait for a listener, unless `starter` has failed."""

    def attempt() -> list[str]:
        if starter and starter.poll():
            raise RuntimeError(f"the start failed with status {starter.returncode}")
        return [get(port, route)]

    return wait_until(attempt, f"an answer on port {port}")[0]


class Workload:
    def __init__(self, lab: Lab, script: str, *arguments: object) -> None:
        self.lab = lab
        (self.port,) = servers.free_ports(1)
        self._command = *_SILENT, sys.executable, WORKLOADS / script, self.port, *arguments
        self.right: dict[str, str] = {}  # What each route has to answer.
        self._prefetched: set[str] = set()

    def ask(self, route: str, starter: subprocess.Popen | None = None) -> str:
        return ask(self.port, route, starter)

    @contextmanager
    def running(self, *routes: str) -> Iterator[int]:
        """Start it cold, note its answers to these routes, and yield its pid."""
        with background(self._command, self.lab.env, self.lab.folder) as process:
            wait_until(lambda: process.poll() is not None or not self._port_is_free(), "a start")
            if process.returncode is not None:
                raise RuntimeError(f"{self._command[len(_SILENT) :]} ended. Run it to see why.")
            self.right = {route: self.ask(route) for route in routes}
            try:
                yield process.pid
            finally:
                with suppress(ProcessLookupError):  # It may have forked workers.
                    os.killpg(process.pid, signal.SIGKILL)

    def dump(self, pid: int, name: str | Path) -> Path:
        """Dump it with stock CRIU, and let it run on."""
        images = self.lab.folder / name
        self.await_idle(pid)
        self.lab.run(*self.dump_command(pid, images))
        return images

    def dump_command(self, pid: int, images: Path) -> list[object]:
        images.mkdir()
        flags = "--leave-running", "--skip-in-flight", "-W", self.lab.folder
        return [criu.find(), "dump", "--tree", pid, "-D", images, *flags]

    def await_idle(self, pid: int) -> None:
        process = psutil.Process(pid)
        wait_until(lambda: len(process.net_connections()) == 1, "all but the listener to close")

    def checkpoint(self, pid: int, ref: str) -> dict:
        return self.lab.snapfs("checkpoint", ref, "--pid", pid, "--leave-running")

    def url(self, route: str) -> str:
        return f"http://127.0.0.1:{self.port}{route}"

    def record(self, ref: str, route: str = "/answer", *flags: object) -> None:
        recording = "--record", "--ready", self.url(route)
        started = self.lab.snapfs("restore", ref, "--detach", *recording, *flags)
        self.lab.snapfs("stop", started["replica"], "--grace=0")

    def floor(self, ref: str) -> Result:
        """Return the least possible time: the working set at the link's rate, plus round trips."""
        with self.lab.trial() as trial:
            needed = trial.snapfs("prefetch", ref, "--hot")["fetched_bytes"]
        link = PROFILES["worker"]
        seconds = needed / link["total_rate"] + ROUND_TRIPS * link["delay"]
        return Result("floor", [seconds], moved_bytes=[needed])

    def restore(self, ref: str, route: str = "/answer", *flags: object, warm: bool = False):
        right = self.right[route]

        def contender(trial: Trial) -> None:
            if warm:
                trial.env["SNAPFS_CACHE"] = str(self._warm_cache(ref))
            with trial.timed():
                process = trial.start_replica("restore", ref, *flags)
                expect(self.ask(route, process), right)
            trial.result_of(process)

        return contender

    def recording(self, ref: str, route: str = "/answer"):
        """Time a restore with `--record` until its command returns, with the working set stored.

        The working set is deleted afterwards, so that the snapshot is unrecorded in every run.
        """
        lab, right = self.lab, self.right[route]

        def delete_new(old: set[str]) -> None:
            for key in lab.objects() - old:
                lab.server.client.delete_object(Bucket=lab.bucket, Key=key)

        def contender(trial: Trial) -> None:
            trial.cleanup.callback(delete_new, old := lab.objects())
            with trial.timed():
                flags = "--record", "--ready", self.url(route)
                trial.result_of(trial.start_replica("restore", ref, *flags))
            expect(self.ask(route), right)
            if lab.objects() == old:
                raise AssertionError("no working set was stored")

        return contender

    def cold_start(self, trial: Trial) -> None:
        with trial.timed():
            trial.start(*self._command, watch=False)
            expect(self.ask("/answer"), self.right["/answer"])

    def stock(self, find_images, lazy: bool = False, route: str = "/answer"):
        """Restore with CRIU alone, from the folder that `find_images(trial)` provides."""

        def contender(trial: Trial) -> None:
            with trial.timed():
                program, images = criu.find(), find_images(trial)
                eager = program, "restore", "-D", images, "-W", trial.folder
                command = ("sh", "-c", _LAZILY, program, images, trial.folder) if lazy else eager
                trial.cleanup.callback(wait_until, self._port_is_free, "the port to be free")
                process = trial.start(*OWN_PIDS, *command, watch=False)
                expect(self.ask(route, process), self.right[route])

        return contender

    def from_store(self, name: str, lazy_settings: list[str]) -> dict:
        """The peers that start from an empty disk, given images that were uploaded as `name`."""
        return {
            "download, then `criu restore`": self.stock(lambda t: peers.download(t, name)),
            "CRIU's lazy daemon on `rclone mount`": self.stock(
                lambda trial: peers.rclone_mount(trial, name, lazy_settings), lazy=True
            ),
            "cold start, from local disk": self.cold_start,
        }

    def _warm_cache(self, ref: str) -> Path:
        """Return a cache that holds the whole snapshot. All warm runs share it."""
        cache = self.lab.folder / "warm-cache"
        if ref not in self._prefetched:
            self.lab.snapfs("prefetch", ref, "--cache", cache)
            os.sync()
            self._prefetched.add(ref)
        return cache

    def _port_is_free(self) -> bool:
        return f":{self.port:04X} 00000000:0000 0A" not in Path("/proc/net/tcp").read_text()
