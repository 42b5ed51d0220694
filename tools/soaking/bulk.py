"""Reads that are large enough for worker processes, while those are being killed."""

import random
import shutil
import threading
from contextlib import contextmanager, suppress

import psutil

from snapfs import Client
from tools.soaking.rig import ask, require

MEBIBYTES = 192
# This is set so that a machine with two cores starts them too.
WORKERS = {"SNAPFS_WORKERS": "4"}
KILL_PAUSE = 0.3, 1.2


class BulkReads:
    def __init__(self, rig, seed):
        self._rig, self._random = rig, random.Random(seed)
        self._folder = rig.folder / "bulk"
        self._flags = "--store", f"{rig.bucket}/bulk", "--cache", self._folder / "cache"
        self._data = b"".join(self._random.randbytes(1 << 20) for _ in range(MEBIBYTES))
        (source := rig.folder / "bulk-data").write_bytes(self._data)
        self._name = source.name
        with self._killing():
            self._snapfs("publish", "file", source)
        with rig.heap_server(MEBIBYTES) as (process, self._port), self._killing():
            self._expected = ask(self._port, "/check")
            self._snapfs("checkpoint", "heap", "--pid", process.pid)

    def read(self):
        """Read everything in one of three ways, from an empty cache."""
        shutil.rmtree(self._folder, ignore_errors=True)
        (target := self._folder / "target").mkdir(parents=True)
        way = self._random.choice([self._restore, self._extract, self._mount])
        with self._killing():
            require(way(target), "a wrong byte")
        self._rig.count(f"bulk reads, {way.__name__.strip('_')}")

    def _restore(self, _):
        started = self._snapfs("restore", "heap", "--detach")
        try:
            return ask(self._port, "/check") == self._expected
        finally:
            Client().stop(started["replica"])

    def _extract(self, target):
        self._snapfs("extract", "file", target)
        return (target / self._name).read_bytes() == self._data

    def _mount(self, target):
        self._snapfs("mount", "file", target, "--detach")
        try:
            return (target / self._name).read_bytes() == self._data
        finally:
            self._rig.snapfs("unmount", target)

    def _snapfs(self, *arguments):
        return self._rig.snapfs(*arguments, *self._flags, env=WORKERS)

    @contextmanager
    def _killing(self):
        """Now and then, kill one of the soak's worker processes or their fork server."""
        done, draw = threading.Event(), random.Random(self._random.random())

        def kill():
            while not done.wait(draw.uniform(*KILL_PAUSE)):
                with suppress(psutil.Error, IndexError):
                    ours = self._rig.processes()
                    draw.choice([p for p in ours if "snapfs.workers.process" in p.cmdline()]).kill()
                    self._rig.count("kills of a worker process")

        killer = threading.Thread(target=kill, daemon=True)
        killer.start()
        try:
            yield
        finally:
            done.set()
            killer.join()
