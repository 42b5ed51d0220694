"""Restores and mounts, whose every byte comes through the faults."""

import os
import random
import shutil
import signal
import time
from contextlib import suppress
from http.client import HTTPException
from urllib.error import HTTPError

import psutil

from snapfs import Client
from tools import memory_calls
from tools.soaking.rig import HANG, Failure, ask, require

# More than a mount keeps in memory, so that reads keep reaching the store.
MOUNTED_BYTES = 128 << 20
READ_BYTES = 1 << 20
# The shorter time covers a part of the background fill, and the longer one all of it.
CALLING_SECONDS = 0.5, 3


class Restores:
    def __init__(self, rig, seed):
        self._rig, self._random = rig, random.Random(seed)
        self._store = "--store", f"{rig.bucket}/replicas"
        with rig.heap_server(32) as (process, self._port):
            self._expected = ask(self._port, "/check")
            rig.snapfs("checkpoint", "heap", "--pid", process.pid, *self._store)

    def restore(self, kill=False):
        """Restore from an empty cache. With `kill`, the pager dies while it is filling."""
        cache = self._rig.folder / "replica-cache"
        shutil.rmtree(cache, ignore_errors=True)
        started = self._rig.snapfs("restore", "heap", "--detach", "--cache", cache, *self._store)
        try:
            if kill:
                os.kill(started["supervisor_pid"], signal.SIGKILL)
            self._rig.count("kills of a pager" if kill else "restores")
            require(ask(self._port, "/check") == self._expected, "a replica gave a wrong answer")
        except HTTPError as error:
            raise Failure(f"a replica saw a wrong page: {error.read()}") from None
        except (ConnectionError, HTTPException, OSError) as error:
            require(kill and not isinstance(error, TimeoutError), f"no answer: {error}")
        finally:
            Client().stop(started["replica"])
        return kill


class CallingRestores:
    """Replicas whose threads make random memory calls for as long as their memory is arriving."""

    def __init__(self, rig, seed):
        self._rig, self._random = rig, random.Random(seed)
        self._store = "--store", f"{rig.bucket}/replicas"
        (folder := rig.folder / "calls").mkdir()
        self._calls = memory_calls.MemoryCalls(folder)
        with self._calls.ready() as pid:
            rig.snapfs("checkpoint", "calls", "--pid", pid, *self._store)

    def restore(self):
        cache = self._rig.folder / "replica-cache"
        shutil.rmtree(cache, ignore_errors=True)
        seed, style = self._random.getrandbits(32), self._random.choice(memory_calls.STYLES)
        self._calls.begin(seed, style)
        started = self._rig.snapfs("restore", "calls", "--detach", "--cache", cache, *self._store)
        try:
            time.sleep(self._random.uniform(*CALLING_SECONDS))
            outcome = self._calls.outcome(Client(), started["replica"])
        finally:
            Client().stop(started["replica"], grace=0)
        require(memory_calls.is_right(style, outcome), f"{style} with seed {seed}: {outcome}")
        if outcome.startswith("ok "):
            self._rig.count(f"restores with memory calls, {style}")
            self._rig.count("memory calls", int(outcome.split()[1]))
        else:
            self._rig.count(f"restores with memory calls, {style}, ended with the reason")


class Mount:
    def __init__(self, rig, seed, name, stack, size=MOUNTED_BYTES):
        self._rig, self._random = rig, random.Random(seed)
        self._source = rig.folder / f"{name}-data"
        with self._source.open("wb") as file:
            for _ in range(size // READ_BYTES):
                file.write(self._random.randbytes(READ_BYTES))
        (point := rig.folder / name).mkdir()
        flags = "--store", f"{rig.bucket}/mounts", "--cache", f"{point}-cache", "--cache-size", "1M"
        rig.snapfs("publish", name, self._source, *flags)
        mounted = rig.snapfs("mount", name, point, "--detach", *flags)
        stack.callback(rig.snapfs, "unmount", point)
        self._keeper, self.server = mounted["pid"], mounted["server_pid"]
        self._file = stack.enter_context(open(point / self._source.name, "rb", buffering=0))  # noqa: SIM115
        self._size = size
        for offset in range(0, size, READ_BYTES):
            self.read(offset)

    def read(self, offset=None):
        offset = self._random.randrange(self._size) if offset is None else offset
        os.posix_fadvise(self._file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        with self._source.open("rb") as source:
            expected = os.pread(source.fileno(), READ_BYTES, offset)
        require(os.pread(self._file.fileno(), READ_BYTES, offset) == expected, "a wrong byte")

    def attempt(self):
        """Kill the server, and read on through the file that was open all along."""
        os.kill(self.server, signal.SIGKILL)
        self._rig.count("kills of a mount's server")
        self.read()
        deadline = time.monotonic() + HANG
        while not (found := self._successors()):
            require(time.monotonic() < deadline, "no server took over")
            time.sleep(0.05)
        self.server = found[0]
        return True

    def _successors(self):
        with suppress(psutil.Error):
            return [p.pid for p in psutil.Process(self._keeper).children() if p.pid != self.server]
        return []
