"""What would stop a process from being checkpointed, read from /proc without disturbing it."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress

from snapfs import text
from snapfs.doctor.finding import Finding, finding
from snapfs.doctor.worker import free_space
from snapfs.errors import NotFoundError, SnapfsError
from snapfs.gpu import footprint
from snapfs.gpu.devices import LARGE_SHARE, USE_BLOCKS
from snapfs.gpu.driver import Driver
from snapfs.gpu.errors import GpuError
from snapfs.replicas import lookup
from snapfs.restore.errors import RestoreError
from snapfs.restore.linux import processes
from snapfs.restore.runtimes import obstacles, sessions, strays
from snapfs.restore.steps.hooks import workload
from snapfs.settings import Settings

_KERNEL_THREAD = 0x200000
_ESTABLISHED = "01"


def check(settings: Settings, pid: int) -> list[Finding]:
    if pid <= 0 or not (tree := [process.host for process in processes.tree(pid)]):
        raise NotFoundError(f"there is no process {pid}. `ps ax` lists them.")
    if os.getpid() in tree:
        detail = f"process {pid} is an ancestor of this command, and would freeze it too"
        return [finding("process", "problem", detail, "Run snapfs from outside its tree.")]
    try:
        found = list(_of_tree(settings, tree))
        entry = lookup.by_process(settings, pid)
        # gVisor dumps its sandbox itself, so what CRIU can't dump doesn't matter there.
        for item in () if entry and entry.runtime == "runsc" else obstacles.find(pid):
            found.append(finding(item.check, "problem", item.detail, item.cause.fix))
        for member in tree:
            with suppress(FileNotFoundError, ProcessLookupError):
                found += (*_connections(member), *_gpu_devices(member))
    except PermissionError:
        raise SnapfsError(f"can't look into process {pid}. Run this with sudo.") from None
    if all(item["status"] != "problem" for item in found):
        detail = f"found nothing that would stop a checkpoint of {pid} ({len(tree)} in its tree)"
        found.append(finding("process", "ok", detail))
    return found


def _of_tree(settings: Settings, tree: list[int]) -> Iterator[Finding]:
    pid = tree[0]
    if int(_read(pid, "stat").rpartition(")")[2].split()[6]) & _KERNEL_THREAD:
        yield finding("process", "problem", f"{pid} is a kernel thread", "Give a workload's pid.")
        return
    if any(processes.namespace(pid, k) != processes.namespace("self", k) for k in ("pid", "mnt")):
        detail = f"{pid} has namespaces of its own, which only a replica's or a container's may be"
        yield finding("namespaces", "warning", detail, "For a container, use --container.")
    for cause, fix in sessions.obstacles(pid):
        yield finding("process", "problem", cause, fix)
    yield from _daemons(settings, pid)
    weights = 0
    try:
        notices = {notice.pid: notice for notice in workload.find(tree)}
        weights = sum(notice.weights for notice in notices.values())
        yield from _video_memory(settings, tree, notices)
    except (GpuError, RestoreError) as error:
        yield finding("process", "problem", str(error))
    memory = sum(_field(member, "RssAnon") + _field(member, "RssShmem") for member in tree) << 10
    memory += weights
    if memory > (free := free_space(settings.state)):
        detail = f"its dump takes {text.size(memory)}, and {settings.state} has {text.size(free)}"
        yield finding("space", "problem", detail, "Point SNAPFS_STATE at a larger disk.")


def _video_memory(
    settings: Settings, tree: list[int], notices: dict[int, workload.Notice]
) -> Iterator[Finding]:
    if not (users := [pid for pid in tree if footprint.may_use_cuda(pid)]):
        return
    with Driver(settings.gpu_deadline) as driver:
        gpus = driver.inventory()["devices"]
    for pid in users:
        notice = notices.get(pid)
        weights, scratch = (notice.weights, notice.scratch) if notice else (0, 0)
        total = sum(dict(gpu["clients"]).get(pid, 0) for gpu in gpus)
        # NVML doesn't count memory that a process has imported.
        share = total + (notice.imported if notice else 0) - weights - scratch
        rest = text.size(share) if share > 0 else "an unknown amount"
        detail = (
            f"{pid} has {text.size(weights)} of weights, {text.size(scratch)} of scratch memory, "
            f"and {rest} that the driver copies"
        )
        if share < LARGE_SHARE:
            yield finding("gpu", "ok", detail)
        else:
            yield finding("gpu", "warning", detail, USE_BLOCKS)


def _daemons(settings: Settings, pid: int) -> Iterator[Finding]:
    entry = lookup.by_process(settings, pid)
    if entry and entry.runtime != "criu":
        return
    if entry and entry.pid == pid:
        if found := entry.daemons():
            yield finding("process", "problem", strays.describe_daemons(found), strays.KEEP_IN_TREE)
    elif found := strays.suspects(pid):
        yield finding("process", "warning", strays.describe_suspects(found), strays.KEEP_IN_TREE)


def _connections(pid: int) -> Iterator[Finding]:
    connected = _connected(pid)
    for fd, link in processes.descriptors(pid).items():
        if link in connected:
            detail = f"{pid} holds descriptor {fd} on a TCP connection, which is lost"
            yield finding(
                "sockets", "warning", detail, "Have the workload reconnect after a restore."
            )


def _gpu_devices(pid: int) -> Iterator[Finding]:
    if not (devices := footprint.devices(pid)):
        return
    mappings = footprint.mappings(pid)
    gpus = sum(name.removeprefix("nvidia").isdigit() for name in devices)
    if not any("/libcuda.so" in mapping.path for mapping in mappings):
        detail = f"{pid} holds /dev/{min(devices)} open without CUDA, as NVML does"
        yield finding("gpu", "problem", detail, "Call nvmlShutdown() first.")
    elif sum(mapping.path.endswith("/dev/nvidia-uvm") for mapping in mappings) > gpus:
        detail = f"{pid} seems to use managed (UVM) memory, which the driver can't checkpoint"
        yield finding("gpu", "warning", detail, "Allocate with cudaMalloc.")


def _connected(pid: int) -> set[str]:
    """Return the TCP connections in a process's network namespace, as descriptors link to them."""
    lines = (_read(pid, "net/tcp") + _read(pid, "net/tcp6")).splitlines()
    return {f"socket:[{row[9]}]" for row in map(str.split, lines) if row[3] == _ESTABLISHED}


def _field(pid: int, name: str) -> int:
    found = re.search(rf"^{name}:\s*(\d+)", _read(pid, "status"), re.MULTILINE)
    return int(found[1]) if found else 0


def _read(pid: int, name: str) -> str:
    with suppress(FileNotFoundError, ProcessLookupError), open(f"/proc/{pid}/{name}", "rb") as file:
        return os.fsdecode(file.read())
    return ""
