"""Giving a replica the memory of its `weights` and `scratch` blocks.

A thread allocates that memory and streams the weights into it, while CRIU and the driver restore
the rest. The restored process waits for the descriptors, and gets them only once all is complete.
"""

import os
import socket
from collections import Counter
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, wait

from snapfs.gpu import blocks
from snapfs.gpu.blocks import Delivery
from snapfs.gpu.copier import Copier, Window, explain
from snapfs.gpu.devices import Device
from snapfs.gpu.driver import POLL_INTERVAL, SHORT_DEADLINE
from snapfs.gpu.errors import GpuError
from snapfs.restore import parallel
from snapfs.restore.description import GpuState
from snapfs.restore.errors import RestoreError
from snapfs.restore.linux import processes, syscalls
from snapfs.restore.replica import Replica
from snapfs.restore.steps.cuda import streaming
from snapfs.restore.steps.cuda.sharing import SharedCopy
from snapfs.restore.steps.hooks import workload

# A context of the copier takes about half of this much video memory.
CONTEXT_ROOM = 1 << 30


class Loading:
    def __init__(self, replica: Replica, state: GpuState, deadline: float) -> None:
        """Start the copier. Nothing is allocated or downloaded before `start`."""
        self._replica, self._state, self._deadline = replica, state, deadline
        self._areas = [area for _, area in state.areas()]
        self._fds: dict[int, list[int]] = {}  # The slabs of each area, by its number.
        self._moves: Mapping[str, str] = {}
        self._devices: list[Device] = []
        self._is_tight = False
        syscalls.allow_most_files()
        self._copier = self._new_copier(replica.source.gpu_threads)
        self._loaded: Future[None] = Future()

    def count_shared(self, devices: list[Device]) -> None:
        """Add the shared weights that a GPU holds already to its free memory."""
        self._devices = devices
        for number, area in enumerate(self._areas):
            for device in devices:
                if area.kind == "shared" and self._shared(number, device["uuid"]).exists():
                    device["free"] += area.size

    def start(self, moves: Mapping[str, str]) -> None:
        self._moves = moves
        room = Counter({device["uuid"]: device["free"] for device in self._devices})
        room.subtract({moves[need["uuid"]]: need["memory"] for need in self._state.devices})
        self._is_tight = any(room[moves[area.gpu]] < CONTEXT_ROOM for area in self._areas)
        self._loaded = parallel.background("weights", self._load_or_fail)

    def make_room(self, pids: Sequence[int]) -> None:
        """On a GPU that the workload fills, wait until the copier's context is gone."""
        if self._is_tight:
            self.wait(pids)

    def wait(self, pids: Sequence[int]) -> None:
        """Return once all memory is complete. Raise if it can't be, or one of `pids` has ended."""
        while True:
            is_done = wait([self._loaded], POLL_INTERVAL).done
            if reason := self._replica.entry.reason:
                raise RestoreError(reason)
            if ended := [pid for pid in pids if not processes.started(pid)]:
                raise RestoreError(
                    f"process {ended[0]} was killed before it had its weights. "
                    "`dmesg` shows whether memory ran out."
                )
            if is_done:
                return self._loaded.result()

    def deliver(self, hosts: Mapping[int, int]) -> None:
        """Have each process map its memory. `hosts` has the host's pid for each process's own."""
        slabs: dict[int, list[Delivery]] = {}
        for number, (pid, area) in enumerate(self._state.areas()):
            for (address, size), fd in zip(area.slabs, self._fds[number], strict=True):
                zeros = size if area.kind == "scratch" else 0
                slabs.setdefault(hosts[pid], []).append(Delivery(address, fd, zeros))
        for pid, deliveries in slabs.items():
            if not (controls := workload.gpu_sockets([pid])):
                raise RestoreError(f"process {pid} ended before it had its weights.")
            with socket.socket(fileno=controls[pid]) as control, self._replica.span("gpu", "map"):
                seconds = min(self._deadline, SHORT_DEADLINE)
                blocks.deliver(pid, control.fileno(), deliveries, seconds)
        for number, area in enumerate(self._areas):
            for fd in self._fds[number] if area.kind != "shared" else ():
                os.close(fd)

    def _new_copier(self, slots: int) -> Copier:
        copier = Copier(syscalls.memfd_create("snapfs-ring"), slots, self._deadline)
        self._replica.cleanup.callback(copier.kill)
        return copier

    def _shared(self, number: int, gpu: str) -> SharedCopy:
        return SharedCopy(self._replica.folder, self._replica.source.id, number, gpu)

    def _load_or_fail(self) -> None:
        try:
            with self._replica.span("gpu", "blocks"):
                self._load()
        except Exception as error:
            self._fail(error)
            raise
        finally:
            parallel.background("copier", self._copier.close)

    def _fail(self, error: Exception) -> None:
        cause = explain(error) if isinstance(error, GpuError) else error
        self._replica.fail(f"can't load its weights and scratch memory: {cause}")

    def _load(self) -> None:
        shared = {
            number: self._shared(number, self._moves[area.gpu])
            for number, area in enumerate(self._areas)
            if area.kind == "shared"
        }
        for number, area in enumerate(self._areas):
            if area.kind == "weights":
                self._stream(number)
            elif copy := shared.get(number):
                # No other claim is held meanwhile, so two replicas can't wait for each other.
                while number not in self._fds:
                    if copy.claim():
                        self._stream(number)
                    elif fds := copy.receive(len(area.slabs)):
                        self._fds[number] = fds
                copy.offer(self._fds[number])
        if self._is_tight:
            self._copier.close()
            self._copier = self._new_copier(1)
        for number, area in enumerate(self._areas):
            if area.kind == "scratch":
                self._create(number)

    def _create(self, number: int) -> list[int]:
        area = self._areas[number]
        gpu = self._moves[area.gpu]
        self._fds[number] = [self._copier.create(gpu, size) for _, size in area.slabs]
        return self._fds[number]

    def _stream(self, number: int) -> None:
        area, source = self._areas[number], self._replica.source

        def prepare() -> Window:
            sizes = [size for _, size in area.slabs]
            with self._replica.span("gpu", "allocate weights"):
                window = self._copier.map(self._moves[area.gpu], sizes, self._create(number))
                self._copier.clear(window, area.size)
            return window

        window = parallel.background("weights", prepare)
        source.expect(area.size)
        file = source.open(os.fsencode(area.path or ""))
        if file.size != area.size:
            raise RestoreError(
                f"{area.path} is not as long as its description says. Take the snapshot again."
            )
        with self._replica.span("gpu", f"stream {area.kind}"):
            streaming.stream(file, self._copier, source.gpu_threads, window.result, self._fail)
            window.result()
