"""A worker of its own on this machine, made of namespaces.

Two workers share the machine's installed software and one store. Each has its own host name,
network, processes, IPC objects, home, temporary folders, logs and copy of the app. So a file that a
server leaves on one worker doesn't exist on the other.

The first process of the worker's PID namespace only copies its input, which is a pipe from the
test. When that pipe closes, even because pytest was killed, the kernel ends every process of the
worker, and the mounts and namespaces go with them.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
APP, STORE = "/srv/app", "/srv/store"
PRIVATE_FOLDERS = ("/srv", "/tmp", "/var/log", "/var/tmp")
# These variables would lead a program to a folder of the user who runs the tests.
FOLDER_VARIABLES = (
    "XDG_",
    "HF_HOME",
    "HF_HUB_CACHE",
    "HF_XET_CACHE",
    "TORCH",
    "TRITON_",
    "SNAPFS_",
)

_NAMESPACES = ("--mount", "--uts", "--ipc")
_GET = """
import http.client, sys
host, port, path, body = sys.argv[1:]
connection = http.client.HTTPConnection(host, int(port))
connection.request("POST" if body else "GET", path, body or None)
response = connection.getresponse()
sys.stdout.buffer.write(response.read())
sys.exit(None if response.status == 200 else f"The status is {response.status}.")
"""


class Worker:
    def __init__(self, name, address, disk, app, store):
        """Make a worker that keeps its own files in the new folder `disk`.

        It has a copy of `app` at APP, and the folder `store` at STORE. With an `address`, it has a
        network of its own that leads nowhere. With None, it uses the machine's network.
        """
        self.name, self.address, self.home = name, address, f"/srv/home/{name}"
        self._disk, self._app, self._store = disk, app, store
        self._namespaces = (*_NAMESPACES, *(["--net"] if address else []))
        self._env = {k: v for k, v in os.environ.items() if not k.startswith(FOLDER_VARIABLES)} | {
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}:/usr/sbin:/sbin",
            "HOME": self.home,  # snapfs keeps its cache and its state here by default.
            "TMPDIR": f"/var/tmp/{name}",
            "SNAPFS_STORE": STORE,
            "SNAPFS_CONFIG": os.devnull,
        }

    def __enter__(self):
        self._fill_disk()
        # The first process ignores SIGCHLD, so the kernel reaps the orphans that it adopts.
        first = "env", "--ignore-signal=CHLD", "cat"
        self._unshare = subprocess.Popen(
            ["unshare", *self._namespaces, "--pid", "--kill-child", "--mount-proc", *first],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
        )
        try:
            self._unshare.stdin.write(b"\n")
            assert self._unshare.stdout.read(1), "The worker's namespaces could not be made."
            self._set_up()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self._unshare.communicate()
        shutil.rmtree(self._disk)  # A cache and a model take hundreds of megabytes.

    def file(self, path):
        """Return the place where the test can reach a path in one of the PRIVATE_FOLDERS."""
        return self._disk / str(path).lstrip("/")

    def run(self, *command, folder=APP):
        """Run a command that must succeed on this worker, and return the finished process."""
        pid = self._unshare.pid
        enter = "nsenter", f"--target={pid}", *self._namespaces
        enter += (f"--pid=/proc/{pid}/ns/pid_for_children", "env", f"--chdir={folder}")
        done = subprocess.run(
            [*enter, *map(str, command)],
            env=self._env | {"PWD": str(folder)},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
        )
        output = f"{done.stdout}{done.stderr}"
        assert done.returncode == 0, f"On the worker {self.name}, {command} failed:\n{output}"
        return done

    def snapfs(self, *arguments):
        return self.run(sys.executable, "-m", "snapfs", *arguments)

    def request(self, port, path, body="", host="127.0.0.1"):
        """Send an HTTP request from this worker, and return the JSON that comes back."""
        return json.loads(self.run(sys.executable, "-Ic", _GET, host, port, path, body).stdout)

    def _fill_disk(self):
        for path in (*PRIVATE_FOLDERS, self.home, self._env["TMPDIR"], STORE):
            self.file(path).mkdir(parents=True, exist_ok=True)
        for path in ("/tmp", "/var/tmp", self._env["TMPDIR"]):
            self.file(path).chmod(0o1777)
        shutil.copytree(self._app, self.file(APP))
        # A server may read its files as another user, whatever the umask of the tests is.
        subprocess.run(["chmod", "-R", "a+rX", self._disk], check=True)
        hosts = f"127.0.0.1 localhost\n{self.address} {self.name}\n"
        if not self.address:
            hosts = f"{Path('/etc/hosts').read_text()}\n127.0.0.1 {self.name}\n"
        self.file("hosts").write_text(hosts)
        self.file("hosts").chmod(0o644)

    def _set_up(self):
        # The new namespace has copies of the mounts of parallel tests, and would keep them alive.
        script = ["umount --all --lazy --no-canonicalize --types fuse.snapfs || true"]
        script += ['mount --bind "$1" "./$2"', "shift 2"]
        # The clone or its Python may lie in a folder that is about to be covered.
        installed = {ROOT, Path(sys.prefix).resolve(), Path(sys.base_prefix).resolve()}
        kept = sorted(p for p in installed if any(map(p.is_relative_to, PRIVATE_FOLDERS)))
        script += ['for path; do mkdir -p "./$path"; mount --bind "$path" "./$path"; done']
        script += ["mount --bind hosts /etc/hosts", "mount -t tmpfs -o mode=1777 shm /dev/shm"]
        # The paths stay relative, because one of these mounts covers the disk's own path.
        script += [f"mount --no-canonicalize --rbind .{path} {path}" for path in PRIVATE_FOLDERS]
        script += [f"hostname {self.name}"]
        if self.address:
            script += [
                "ip link add eth0 type veth peer name switch",
                f"ip address add {self.address}/24 dev eth0",
                *(f"ip link set {device} up" for device in ("lo", "eth0", "switch")),
            ]
        self.run("sh", "-ec", "\n".join(script), "sh", self._store, STORE, *kept, folder=self._disk)
