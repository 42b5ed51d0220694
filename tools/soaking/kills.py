"""Random kills. After each, every name must read back whole, with its old or its new data."""

import multiprocessing
import os
import random
import signal
import subprocess
import time
from contextlib import closing

from snapfs import Client, NotFoundError, settings
from snapfs.crypto import key
from snapfs.format import keys
from snapfs.format.ref import Ref
from snapfs.format.slot import MARKER
from snapfs.reader import Reader
from snapfs.store import open_store
from tools.soaking import victim
from tools.soaking.rig import HANG, SNAPFS, ask, require

NAMES = ("a", "b", "c")
# About as many requests as each verb makes here, so that kills land all over it.
REQUESTS = {"publish": 16, "copy": 20, "gc": 45, "tag": 10, "rm": 3}
WEIGHTS = {"publish": 6, "copy": 4, "gc": 5, "tag": 2, "rm": 1}


class StoreKills:
    def __init__(self, rig, seed):
        self._rig, self._random = rig, random.Random(seed)
        self._stores = f"{rig.bucket}/main", f"{rig.bucket}/mirror"
        self._named = {(store, name): None for store in self._stores for name in NAMES}
        self._blocks = [self._random.randbytes(400_000) for _ in range(12)]
        self._forks = multiprocessing.get_context("forkserver")
        self._forks.set_forkserver_preload([victim.__name__])

    def attempt(self):
        """Run one verb, and return whether it was killed."""
        draw, (main, mirror) = self._random, self._stores
        (verb,) = draw.choices(list(WEIGHTS), list(WEIGHTS.values()))
        name, other = draw.sample(NAMES, 2)
        store, options, old = main, {}, self._named[main, name]
        if verb == "gc":
            store, arguments, options = draw.choice(self._stores), (), {"grace": 0}
            changes = {(store, each): self._named[store, each] for each in NAMES}
        elif verb == "publish" or old is None:
            data = b"".join(draw.sample(self._blocks, 3)) + draw.randbytes(draw.randrange(99_999))
            (path := self._rig.folder / "data").write_bytes(data)
            verb, arguments, changes = "publish", (name, path), {(main, name): data}
        elif verb == "copy":
            arguments, changes = (name, mirror), {(mirror, name): old}
        elif verb == "tag":
            arguments, changes = (name, other), {(main, other): old}
        else:
            arguments, changes = (name,), {(main, name): None}

        when = draw.randrange(REQUESTS[verb]), draw.uniform(0, 0.004)
        process = self._forks.Process(
            target=victim.run, args=({"store": store}, verb, arguments, options, *when)
        )
        with closing(process):
            process.start()
            process.join(HANG)
            status = process.exitcode
            process.kill()
            process.join()
        killed = status == -signal.SIGKILL
        if killed:
            time.sleep(0.05)  # A request that the link had taken may still reach the store.
            self._rig.count(f"kills of {verb}")
        for where, new in changes.items():
            allowed = [new] if status == 0 else [new, self._named[where]]
            self._named[where] = _read(*where)
            require(self._named[where] in allowed, f"wrong bytes in {where} after {verb}")
        require(status is not None, f"{verb} hung")
        require(killed or status == 0, f"{verb} failed")
        return killed

    def verify(self):
        for store in self._stores:
            done = Client(store).verify()
            require(done["ok"], f"{store} is damaged: {done['problems']}")

    def empty(self):
        """Nothing that the kills left behind may outlast a collection."""
        for store in self._stores:
            for row in Client(store).ls():
                Client(store).rm(row["ref"])
            time.sleep(1)  # The resolution of S3's clock.
            # If the link garbled an object's entry in a listing, `gc` would rightly keep it.
            self._rig.snapfs("gc", "--store", store, "--grace", "0", faults=False)
            with closing(open_store(store)) as opened:
                left = {listed.key for listed in opened.list("")}
            if (chosen := settings.load(store)).has_key:
                left -= {MARKER.key, keys.SLOTS + key.of(chosen).id}
            require(not left, f"{store} still holds {left}")


def _read(store, name):
    with Reader(settings.load(store, cache=os.devnull, cache_size=0)) as reader:
        try:
            reader.repository.refs.resolve(Ref(name))
        except NotFoundError:
            return None
        file = reader.open(Ref(name), hot=False).open(b"data")
        return bytes(file.read(0, file.size))


class CheckpointKills:
    """The workload must run on, unfrozen and with all its memory."""

    def __init__(self, rig, seed, stack):
        self._rig, self._random = rig, random.Random(seed)
        process, self._port = stack.enter_context(rig.heap_server(8))
        self._expected = ask(self._port, "/check")
        self._command = ["checkpoint", "killed", "--pid", str(process.pid), "--leave-running"]
        self._command += ["--store", f"{rig.bucket}/checkpoints"]
        began = time.monotonic()
        rig.snapfs(*self._command)
        self._seconds = time.monotonic() - began

    def attempt(self):
        quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
        with subprocess.Popen([*SNAPFS, *self._command], **quiet) as process:
            try:
                process.wait(self._random.random() * self._seconds)
                self._seconds *= 0.8
            except subprocess.TimeoutExpired:
                self._seconds *= 1.05
                process.kill()
        killed = process.returncode == -signal.SIGKILL
        if killed:
            self._rig.count("kills of checkpoint")
        require(ask(self._port, "/check") == self._expected, "the workload's memory changed")
        require(killed or process.returncode == 0, "checkpoint failed")
        return killed

    def verify(self):
        require(Client(f"{self._rig.bucket}/checkpoints").verify()["ok"], "a checkpoint is damaged")
