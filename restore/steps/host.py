"""What a snapshot needs of a worker's CPU and memory, checked before anything is downloaded.

Libraries detect the CPU's features once, at start, and choose their code accordingly. A replica on
a CPU that lacks one of those features would run until it reached such an instruction, and then die
of SIGILL with no explanation.
"""

import os
import re
import zlib
from contextlib import suppress

from snapfs.gpu import devices
from snapfs.restore.addresses import PAGE
from snapfs.restore.description import Host
from snapfs.restore.dump import Dump
from snapfs.restore.errors import OptionError, RestoreError
from snapfs.restore.linux import memory
from snapfs.restore.pager import gpustate
from snapfs.restore.replica import Replica
from snapfs.restore.source import Source
from snapfs.restore.step import Step

# This matches the x86 flags that name instructions a program can use. The other flags concern the
# kernel or the hypervisor, and may differ between workers that can run each other's snapshots.
INSTRUCTIONS = re.compile(
    r"(s?sse|avx|amx|apx|bmi|fma|sha|sm[34]|xsave(opt|c)?$|movdir).*|pni|popcnt|abm|adx|f16c|movbe"
    r"|v?aes|v?pclmulqdq|gfni|rdrand|rdseed|rdtscp|rdpid|cx16|lahf_lm|rtm|xop|clflushopt|clwb"
    r"|fsgsbase|waitpkg|serialize|pku"
)
# These features add registers. glibc computes once, at start, how much stack it needs to save all
# registers. So a process that is restored on a CPU with more registers overwrites its own stack.
REGISTERS = {"avx", "avx512f", "apx", "sve"}


class HostStep(Step):
    def __init__(self, memory_check: bool) -> None:
        self._memory_check = memory_check

    def check(self, replica: Replica) -> None:
        if replica.plan.is_restore and (needed := replica.description.host):
            check_cpu(needed, describe())
            if self._memory_check:
                if limit := replica.plan.memory:
                    check_limit(_resident(replica, needed, limit), limit)
                room = memory.room()
                check_memory(_resident(replica, needed, room.bytes), room)

    def describe(self, dump: Dump) -> None:
        with os.scandir(dump.images) as images:
            sizes = [image.stat().st_size for image in images]
        dump.description.host = host = describe(sum(sizes))
        host.resident = host.memory
        if len(family := dump.processes()) > 1:
            # The proportional set sizes undercount pages that are shared with processes outside the
            # tree, so the largest image serves as a lower bound.
            shares = sum(memory.share(process.host) for process in family)
            host.resident = min(max([shares, *sizes]), host.memory)


def describe(size: int = 0, cpuinfo: str = "/proc/cpuinfo") -> Host:
    fields = _fields(cpuinfo)
    flags = filter(INSTRUCTIONS.fullmatch, fields.get("flags", "").split())
    return Host(
        machine=os.uname().machine,
        cpu=fields.get("model name", "this CPU"),
        features=sorted([*flags, *fields.get("Features", "").split()]),  # Arm lists "Features".
        memory=size,
        page_size=PAGE,
        kernel=os.uname().release,
    )


def worker_class() -> str:
    """Return a name that is equal on workers with the same CPU features, GPUs and driver."""
    host = describe()
    name = f"{host.machine}-{zlib.crc32(' '.join(host.features).encode()):08x}"
    if gpus := devices.installed():
        driver, models = gpus
        name += f", {', '.join(models)}, driver {driver}"
    return name


def check_cpu(needed: Host, worker: Host) -> None:
    way_out = "Restore on a worker with such a CPU, or make a new snapshot on this one."
    if needed.machine != worker.machine:
        raise RestoreError(
            f"the snapshot needs an {needed.machine} CPU, and this worker has an "
            f"{worker.machine} one. {way_out}"
        )
    if needed.page_size not in (None, worker.page_size):
        raise RestoreError(
            f"the snapshot has pages of {needed.page_size} bytes, and this worker's kernel has "
            f"pages of {worker.page_size}. Restore on such a kernel, or make a new snapshot here."
        )
    had, has = set(needed.features), set(worker.features)
    if missing := had - has:
        raise RestoreError(
            f"the snapshot needs CPU features of {needed.cpu} that this worker's "
            f"{worker.cpu} lacks: {', '.join(sorted(missing))}. {way_out}"
        )
    if extra := (has - had) & REGISTERS:
        raise RestoreError(
            f"the snapshot needs a CPU with the registers of {needed.cpu}, and this worker's "
            f"{worker.cpu} adds those of {', '.join(sorted(extra))}. {way_out}"
        )


def check_memory(needed: int, room: memory.Room) -> None:
    if needed <= room.bytes:
        return
    needs, left = f"the snapshot needs {needed >> 20} MiB of memory", f"{room.bytes >> 20} MiB"
    if room.cgroup:
        raise RestoreError(
            f"{needs}, and the limit of the cgroup {room.cgroup} leaves {left}. Raise that limit, "
            "free some memory in the cgroup, or set SNAPFS_MEMORY_CHECK=off to try anyway."
        )
    raise RestoreError(
        f"{needs}, and this worker has {left} available. Free some, or set "
        "SNAPFS_MEMORY_CHECK=off if this worker's memory grows on demand."
    )


def check_limit(needed: int, limit: int) -> None:
    if needed > limit:
        raise OptionError(
            f"the snapshot needs {-(-needed >> 20)} MiB of memory, and --memory allows "
            f"{limit >> 20} MiB. Raise --memory, and leave room for the workload to grow."
        )


def _resident(replica: Replica, host: Host, available: int) -> int:
    """Return the memory that a replica needs, or sooner an upper bound that fits in `available`."""
    if host.memory <= available:
        return host.memory
    resident = host.resident or _largest_image(replica.source)
    return resident if resident <= available else resident - _gpu_holes(replica)


def _largest_image(source: Source) -> int:
    """Return the largest image's size, a lower bound for a snapshot without a resident size."""
    names = source.names(b"memory")
    return max((source.open(b"memory/" + name).size for name in names), default=0)


def _gpu_holes(replica: Replica) -> int:
    """Return how much of the dumped GPU state is zeros that will take no memory."""
    state = replica.description.gpu
    if state is None or replica.plan.eager:
        return 0
    return sum(
        gpustate.hole_bytes(replica.source.open(os.fsencode(process.path)), process.ranges)
        for process in state.processes
    )


def _fields(path: str) -> dict[str, str]:
    """Read "name: value" lines up to the first empty one. The rest describes the other CPUs."""
    fields = {}
    with suppress(FileNotFoundError), open(path, encoding="utf-8", errors="replace") as file:
        for line in file:
            name, colon, value = line.partition(":")
            if not colon:
                break
            fields[name.strip()] = value.strip()
    return fields
