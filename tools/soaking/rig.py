"""What the parts of the soak share: a folder, a tally, and a way to run snapfs."""

import gc
import json
import os
import subprocess
import sys
import threading
import urllib.request
from collections import Counter
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from snapfs.restore.linux import syscalls
from tools import keys, servers

SNAPFS = [sys.executable, "-m", "snapfs"]
HEAP_SERVER = Path(__file__).resolve().parent.parent / "workloads" / "heap_server.py"
# Several times the retry deadline. Whatever takes longer hangs.
HANG = 300
# The stores in the soak's bucket.
STORES = "main", "mirror", "checkpoints", "replicas", "mounts", "bulk"


class Failure(Exception):
    pass


def require(condition, message):
    if not condition:
        raise Failure(message)


class Rig:
    def __init__(self, folder, server):
        self.folder, self.bucket = folder, server.bucket()
        self._server = server
        self.counts = Counter()
        self.failures = []
        self._lock = threading.Lock()

    def encrypt_and_sign(self):
        """Make every store encrypted, and have every later command sign and check refs."""
        os.environ.update(keys.make(self.folder / "keys").variables())
        for store in STORES:
            done = self.snapfs("init", "--store", f"{self.bucket}/{store}")
            self.count("encrypted stores", done["encrypted"])

    def count(self, what, more=1):
        with self._lock:
            self.counts[what] += more

    @contextmanager
    def round(self, what):
        """Note a failure and carry on, so that one run shows all of them."""
        try:
            yield
        except Exception as error:
            self.failures.append(f"{what}: {type(error).__name__}: {error}")
            print(self.failures[-1], file=sys.stderr)

    def snapfs(self, *arguments, faults=True, env=None):
        """Run a command. Without `faults`, it reaches the store directly and not by the link."""
        done = subprocess.run(
            [*SNAPFS, "--json", *map(str, arguments)],
            env=os.environ | ({} if faults else self._server.environment()) | (env or {}),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=HANG,
        )
        require(done.returncode == 0, f"{arguments[0]}: {done.stderr.strip()}")
        return json.loads(done.stdout)

    @contextmanager
    def heap_server(self, mebibytes):
        """Yield a workload that checks its own memory, and its port."""
        (port,) = servers.free_ports(1)
        process = subprocess.Popen(
            [sys.executable, HEAP_SERVER, str(port), str(mebibytes)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        with process:
            try:
                process.stdout.readline()
                yield process, port
            finally:
                process.kill()

    def processes(self):
        """Return what this soak has started and is still running, known by its state folder."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                ours = process.environ().get("SNAPFS_STATE") == os.environ["SNAPFS_STATE"]
                if ours and "multiprocessing" not in " ".join(process.cmdline()):
                    found.append(process)
        return found

    def mounts(self):
        lines = Path("/proc/self/mountinfo").read_text().splitlines()
        return [line for line in lines if str(self.folder) in line]


def ask(port, path):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://127.0.0.1:{port}{path}", timeout=HANG) as reply:
        return reply.read()


def footprint(pid):
    if pid == os.getpid():  # What has been freed is no leak.
        gc.collect()
        syscalls.trim_heap()
    process = psutil.Process(pid)
    return {"descriptors": process.num_fds(), "MiB": round(process.memory_info().rss / 2**20)}
