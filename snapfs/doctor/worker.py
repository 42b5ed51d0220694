"""Checks of whether this worker can mount, checkpoint and restore."""

import errno
import fcntl
import importlib.util
import os
import shutil
import struct
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from ctypes import get_errno

from snapfs import text
from snapfs.doctor import trial
from snapfs.doctor.finding import Finding, finding
from snapfs.errors import SnapfsError
from snapfs.gpu import checkpoint, devices
from snapfs.mount.connection import Connection, load_libfuse
from snapfs.restore.criu import program as criu
from snapfs.restore.errors import RestoreError
from snapfs.restore.linux.syscalls import libc
from snapfs.restore.runtimes.container import oci
from snapfs.restore.steps import uplink
from snapfs.settings import Settings

_SYS_USERFAULTFD = {"x86_64": 323, "ppc64le": 364, "s390x": 355}.get(os.uname().machine, 282)
_USER_MODE_ONLY = 1
_UFFDIO_API, _UFFD_VERSION = 0xC018AA3F, 0xAA
# The pager needs all of these userfaultfd events: fork, remap, remove and unmap.
_EVENTS = 0b1001110

# A program that takes this many seconds to report its version or status has hung.
TIMEOUT = 30


def check(settings: Settings) -> Iterator[Finding]:
    yield (fuse := _fuse())
    yield (root := _root())
    yield (userfaultfd := _userfaultfd(root["status"] == "ok"))
    yield (dumper := _criu(root["status"] == "ok"))
    yield _runtime("runc", "containers", "Install the runc package.")
    yield _runtime("runsc", "gVisor sandboxes", "Install the runsc package, or run tools/setup.")
    yield _uplink()
    yield _gpu()
    yield _cache(settings)
    yield (state := _state(settings.state))
    yield _trial("mount", trial.mount, [fuse] if fuse["status"] == "problem" else [])
    unmet = [found for found in (root, userfaultfd, dumper, state) if found["status"] != "ok"]
    yield _trial("replica", lambda: trial.replica(_nearest_existing(settings.state)), unmet)


def free_space(path: str) -> int:
    """Return the free bytes on the filesystem that holds `path`, or would hold it."""
    return shutil.disk_usage(_nearest_existing(path)).free


def unwritable(path: str) -> str | None:
    """Return why files can't be created in a folder, or None. The folder need not exist yet."""
    try:
        with tempfile.TemporaryFile(dir=_nearest_existing(path), buffering=0) as file:
            file.write(b"x")
    except OSError as error:
        return f"can't write in {_nearest_existing(path)}: {error.strerror}"
    return None


def _nearest_existing(path: str) -> str:
    while not os.path.exists(path):
        path = os.path.dirname(path)
    return path


def _trial(check: str, attempt: Callable[[], Finding], unmet: list[Finding]) -> Finding:
    if unmet:
        return finding(
            check, "absent", f"not tried, since the {unmet[0]['check']} check didn't pass"
        )
    return attempt()


def _fuse() -> Finding:
    try:
        load_libfuse()
        with (
            tempfile.TemporaryDirectory(prefix="snapfs-doctor-") as folder,
            closing(Connection(os.path.realpath(folder), "doctor", allow_other=False)) as mount,
        ):
            can_resend = mount.can_resend
    except SnapfsError as error:
        return _failed("fuse", error)
    if can_resend:
        return finding("fuse", "ok", "mounts work, and survive a crash of their server")
    return finding("fuse", "warning", "a mount ends if its server dies", "Use Linux 6.9 or newer.")


def _root() -> Finding:
    if os.geteuid():
        detail = "not root: checkpoint, restore, run and serve won't work, but the rest will"
        return finding("root", "warning", detail, "Run those four with sudo.")
    if failure := _failure_of("unshare", "--mount", "--pid", "--fork", "--mount-proc", "true"):
        detail = f"root, but a replica can't get its namespaces: {failure}"
        return finding("root", "problem", detail, "In a container, start it with --privileged.")
    return finding("root", "ok", "replicas can get their own namespaces")


def _userfaultfd(privileged: bool) -> Finding:
    fix = "Use a kernel with CONFIG_USERFAULTFD and no seccomp filter, or restore with --eager."
    fd = libc.syscall(_SYS_USERFAULTFD, os.O_CLOEXEC | (0 if privileged else _USER_MODE_ONLY))
    if fd < 0:
        cause = "this kernel has none" if get_errno() == errno.ENOSYS else os.strerror(get_errno())
        detail = f"memory can't be restored lazily: {cause}"
        return finding("userfaultfd", "problem" if privileged else "warning", detail, fix)
    try:
        reply = fcntl.ioctl(fd, _UFFDIO_API, struct.pack("QQQ", _UFFD_VERSION, 0, 0))
    finally:
        os.close(fd)
    if struct.unpack("QQQ", reply)[1] & _EVENTS != _EVENTS:
        return finding("userfaultfd", "problem", "it doesn't report forks and remaps", fix)
    return finding("userfaultfd", "ok", "memory can be restored lazily")


def _criu(privileged: bool) -> Finding:
    try:
        version, path = criu.check_version(), criu.find()
    except (RestoreError, SnapfsError) as error:
        return _failed("criu", error)
    if privileged and (failure := _failure_of(path, "check", "--no-default-config")):
        fix = f"`{path} check` lists what is missing. The kernel needs CONFIG_CHECKPOINT_RESTORE."
        return finding("criu", "problem", f"{version} can't work here: {failure}", fix)
    return finding("criu", "ok", f"{version} at {path}")


def _runtime(name: str, purpose: str, fix: str) -> Finding:
    try:
        path = oci.find(name)
    except RestoreError as error:
        return _failed(name, error)
    if not path:
        return finding(name, "absent", f"only {purpose} need it", fix)
    done = run(path, "--version")
    if done.returncode:
        return finding(name, "problem", f"{path} doesn't run: {last_line(done)}", fix)
    version = done.stdout.partition("\n")[0].rpartition(" ")[2]
    return finding(name, "ok", f"{version} at {path}")


def _uplink() -> Finding:
    if not (path := shutil.which(uplink.PROGRAM)):
        detail = "a workload with --publish can't connect to other hosts"
        return finding("uplink", "absent", detail, uplink.HOW_TO_INSTALL)
    if failure := _failure_of(path, "--version"):
        return finding("uplink", "warning", f"{path} doesn't run: {failure}", uplink.HOW_TO_INSTALL)
    if not os.path.exists("/dev/net/tun"):
        return finding("uplink", "warning", "there is no /dev/net/tun", "Run `modprobe tun`.")
    return finding("uplink", "ok", f"a workload with --publish connects out through {path}")


def _gpu() -> Finding:
    if not (found := devices.installed()):
        return finding("gpu", "absent", "no NVIDIA driver: only CUDA workloads need one")
    driver, models = found
    detail = f"{', '.join(models) or 'no GPU'} with driver {driver}"
    if devices.major(driver) < checkpoint.OLDEST_DRIVER:
        fix = f"Use driver {devices.MOVING_DRIVER} or newer."
        return finding("gpu", "problem", f"{detail}, which can't checkpoint", fix)
    if not (importlib.util.find_spec("cuda") and importlib.util.find_spec("cuda.bindings")):
        fix = "Run `pip install cuda-bindings`."
        return finding("gpu", "problem", f"{detail}, but cuda-bindings is missing", fix)
    if devices.major(driver) < devices.MOVING_DRIVER:
        fix = f"Use driver {devices.MOVING_DRIVER} or newer."
        return finding("gpu", "warning", f"{detail}, which restores only onto the same GPU", fix)
    return finding("gpu", "ok", detail)


def _cache(settings: Settings) -> Finding:
    folder, limit = settings.cache, settings.cache_size
    if cause := unwritable(folder):
        return finding("cache", "problem", cause, "Give --cache a folder that you can write.")
    used, free = _used(folder), free_space(folder)
    detail = f"{text.size(used)} of {text.size(limit)} used in {folder}, {text.size(free)} free"
    if used + free < limit:
        fix = "Lower --cache-size, or give --cache a larger disk."
        return finding("cache", "warning", f"{detail}: it would fill the disk", fix)
    return finding("cache", "ok", detail)


def _state(folder: str) -> Finding:
    if cause := unwritable(folder):
        return finding(
            "state", "problem", cause, "Set SNAPFS_STATE to a folder that you can write."
        )
    return finding("state", "ok", f"{text.size(free_space(folder))} free for dumps in {folder}")


def _used(folder: str) -> int:
    used = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(OSError):
                used += os.lstat(os.path.join(parent, name)).st_blocks * 512
    return used


def _failed(check: str, error: Exception) -> Finding:
    cause, _, advice = str(error).partition(". ")
    return finding(check, "problem", cause, advice)


def _failure_of(*command: str) -> str | None:
    done = run(*command)
    return last_line(done) if done.returncode else None


def run(
    *command: str, env: dict[str, str] | None = None, timeout: float = TIMEOUT
) -> "subprocess.CompletedProcess[str]":
    try:
        return subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            env=env,
            timeout=timeout,
            errors="replace",
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return subprocess.CompletedProcess(command, 1, "", str(error))


def last_line(done: "subprocess.CompletedProcess[str]") -> str:
    return done.stderr.strip().rpartition("\n")[2] or f"exit status {done.returncode}"
