"""The GPU's part in a checkpoint and in a restore, for any runtime that is built on CRIU.

The driver moves video memory into the process's ordinary memory, where CRIU dumps it with the rest.
A restore does three things at once: CRIU rebuilds the process, the driver starts, and the state is
fetched. The driver's restore is called while the state is still arriving, and blocks on any page
that is not there yet.

The memory of `weights` and `scratch` blocks goes around the driver, in `saving` and `loading`.

This module is loaded for every workload, so it imports the GPU modules only when they are needed.
"""

import logging
import os
import signal
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import TYPE_CHECKING

from snapfs.gpu.devices import LARGE_SHARE, USE_BLOCKS
from snapfs.gpu.errors import EndedError, GpuError
from snapfs.restore.addresses import AddressMap, joined
from snapfs.restore.criu import images, pagemaps
from snapfs.restore.description import GpuProcess, GpuState
from snapfs.restore.dump import Dump
from snapfs.restore.errors import RestoreError
from snapfs.restore.replica import Replica
from snapfs.restore.step import Step
from snapfs.restore.steps.hooks import workload

if TYPE_CHECKING:
    from snapfs.gpu.checkpoint import Suspended
    from snapfs.gpu.devices import Inventory, Need
    from snapfs.gpu.driver import Driver
    from snapfs.restore.steps.cuda.loading import Loading
    from snapfs.restore.steps.cuda.saving import Saving

log = logging.getLogger(__name__)


class GpuStep(Step):
    def __init__(self, deadline: float) -> None:
        self._deadline = deadline
        self._driver: Driver | None = None
        self._suspended: Suspended | None = None
        self._placed: Future[None] | None = None  # The state, in a lazy restore.
        self._saving: Saving | None = None
        self._loading: Loading | None = None
        self._folder: str | None = None  # That of the replica whose first snapshot this is.
        self._moves: dict[str, str] = {}
        self._uninterrupted: Callable[[], AbstractContextManager[None]] = _signals_deferred

    def check(self, replica: Replica) -> None:
        if not replica.plan.is_restore or (state := replica.description.gpu) is None:
            _choose(replica, self._inventory)
            return
        from snapfs.gpu import devices
        from snapfs.gpu.driver import Driver

        span = partial(replica.span, "gpu")
        self._driver = replica.cleanup.enter_context(Driver(self._deadline, span))
        try:
            # The driver's helpers and the worker processes are slow to start, so they all start
            # now, in parallel. Nothing is downloaded yet.
            with Driver(self._deadline, span) as driver:
                driver.prepare()
                self._driver.prepare(cuda=True)
                replica.source.expect(sum(n for one in state.processes for _, n in one.ranges))
                if state.areas():
                    from snapfs.restore.steps.cuda.loading import Loading

                    self._loading = Loading(replica, state, self._deadline)
                worker = driver.inventory()
        except GpuError as error:
            needs = f"{devices.models(state.devices)} with driver {state.driver}"
            raise RestoreError(f"the snapshot needs {needs}, and {error}") from error
        _choose(replica, lambda: worker)
        visible = replica.plan.inherited_env.get("CUDA_VISIBLE_DEVICES")
        choice = replica.gpus
        allowed = devices.select(
            worker["devices"], None if choice and not choice.is_all else visible
        )
        if choice:  # A container can't open any other GPU, not even one that it keeps nothing on.
            worker["devices"] = choice.among(worker["devices"])
        unopened = _unopened(replica, state, worker)
        if self._loading:
            self._loading.count_shared(worker["devices"])
        try:
            self._moves = devices.pair(state.driver, state.devices, worker, allowed, unopened)
        except GpuError as error:
            if choice and not choice.is_all:
                raise GpuError(f"with --gpus {choice.wanted}, {error}") from error
            raise

    def _inventory(self) -> "Inventory":
        from snapfs.gpu.driver import Driver

        with Driver(self._deadline) as driver:
            return driver.inventory()

    def begin(self, replica: Replica) -> None:
        if self._driver:
            replica.source.stream_working_set()
        if self._loading:
            self._loading.start(self._moves)

    def staged(self, replica: Replica) -> None:
        if self._driver:
            from snapfs.restore.steps.cuda import sockets

            sockets.rename(replica.images, replica.guard)
        if self._driver and replica.pager and (state := replica.description.gpu):
            mappings = {process.pid: process.mappings for process in state.processes}
            self._placed = replica.pager.fill_gpu_state(mappings)

    def started(self, replica: Replica) -> None:
        if not (self._driver and replica.description.gpu):
            return
        from snapfs.gpu import checkpoint

        hosts = {process.own: process.host for process in replica.processes()}
        wanted = [process.pid for process in replica.description.gpu.processes]
        if missing := [pid for pid in wanted if pid not in hosts]:
            raise RestoreError(f"process {missing[0]} ended before its GPU state was restored.")
        pids = [hosts[pid] for pid in wanted]
        with replica.phase("gpu"), self._driver as driver:
            if self._loading:
                self._loading.make_room(pids)
            arrived = partial(self._await_all, pids)
            checkpoint.resume(driver, pids, self._moves, self._is_arriving, arrived)
            if self._loading:
                self._loading.deliver(hosts)

    def _is_arriving(self) -> bool:
        if self._placed and not self._placed.done():
            return True
        self._await_state()
        return False

    def _await_state(self) -> None:
        if self._placed:
            self._placed.result()

    def _await_all(self, pids: list[int]) -> None:
        self._await_state()
        if self._loading:
            self._loading.wait(pids)

    def before_first_snapshot(self, replica: Replica) -> None:
        self._folder = replica.folder
        # A supervisor's signal handlers stop the workload, and interrupt no call.
        self._uninterrupted = nullcontext

    def before_dump(self, dump: Dump) -> None:
        from snapfs.gpu import footprint

        pids = [
            process.host for process in dump.processes() if footprint.may_use_cuda(process.host)
        ]
        if pids:
            from snapfs.gpu import checkpoint
            from snapfs.gpu.driver import Driver
            from snapfs.restore.steps.cuda import zeros

            self._driver = Driver(self._deadline)
            if controls := workload.gpu_sockets(pids):
                from snapfs.restore.steps.cuda.saving import Saving

                self._saving = Saving(dump, self._deadline)
                self._driver.backups = self._saving.export(controls)
            with self._uninterrupted():
                self._driver.prepare(cuda=True)
                if self._saving:
                    # A refusal must come before any change. `suspend` can't reuse this result,
                    # since it measures each process's video memory once the slabs are unmapped.
                    checkpoint.check(self._driver, pids)
                    self._saving.take()
                self._suspended = checkpoint.suspend(self._driver, pids)
                if self._saving:
                    self._saving.start_copying()
                if self._suspended:
                    zeros.drop(self._suspended.state)

    def describe(self, dump: Dump) -> None:
        if not self._suspended:
            return
        from snapfs.restore.steps.cuda import reservations

        driver, needs, unopened, state = self._suspended
        memories = pagemaps.memories(dump.images)
        processes: list[GpuProcess] = []
        for process in dump.processes():
            if (mappings := state.get(process.host)) is not None:
                reservations.exempt(dump.images, process.own)
                memory = memories[process.own]
                ranges = _in_file(mappings, memory)
                path = os.fsdecode(memory.path)
                processes.append(
                    GpuProcess(pid=process.own, mappings=mappings, path=path, ranges=ranges)
                )
        dump.description.gpu = GpuState(
            driver=driver, devices=needs, processes=processes, unopened=unopened
        )
        if self._saving:
            self._saving.describe(dump.description.gpu)
        if (share := dump.description.gpu.driver_bytes) >= LARGE_SHARE:
            log.warning(
                "the driver has to copy %.1f GiB of video memory. %s", share / 2**30, USE_BLOCKS
            )

    def stored(self, dump: Dump) -> None:
        if self._saving and self._folder and dump.snapshot and dump.description.gpu:
            self._saving.offer_shared(self._folder, dump.snapshot, dump.description.gpu)

    def resume(self, dump: Dump) -> None:
        if not self._driver:
            return
        from snapfs.gpu import checkpoint

        processes = dump.processes()
        with self._uninterrupted():
            try:
                if self._saving:
                    self._saving.stop_copying()
                checkpoint.resume(self._driver, self._driver.watched)
                if self._saving:
                    self._saving.give_back()
            except EndedError:
                # One of the workload's processes has been ended, so the rest are killed too.
                checkpoint.kill(process.host for process in processes)
                raise
        self._driver.close()

    def finish(self, dump: Dump) -> None:
        if self._driver:
            self._driver.close()
        if self._saving:
            self._saving.close()


def _choose(replica: Replica, inventory: Callable[[], "Inventory"]) -> None:
    """Choose a container's GPUs. The runtime refuses --gpus for a snapshot that had none."""
    if replica.gpus:  # A container engine has chosen them.
        return
    wanted = replica.plan.gpus
    if replica.plan.is_restore:
        container = replica.description.container
        wanted = (wanted or container.gpus) if container and container.gpus else None
    if wanted:
        from snapfs.restore import gpuchoice

        replica.gpus = gpuchoice.choose(wanted, inventory)


def _unopened(replica: Replica, state: GpuState, worker: "Inventory") -> list["Need"]:
    """Return the GPUs that the workload could have opened, and didn't.

    Older snapshots don't list them. For a plain process that is restored on its original worker,
    they are that worker's other GPUs. Anywhere else they can't be known.
    """
    from snapfs.gpu import devices

    if state.unopened is not None:
        return state.unopened
    present = {device["uuid"] for device in worker["devices"]}
    if replica.gpus or any(need["uuid"] not in present for need in state.devices):
        return []
    return devices.besides(state.devices, worker["devices"])


@contextmanager
def _signals_deferred() -> Iterator[None]:
    """Defer the signals that end this process. An interrupted driver call can't be undone."""
    arrived: list[int] = []
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                before = signal.signal(number, lambda number, _: arrived.append(number))
                stack.callback(signal.signal, number, before)
        yield
    # If the block raised, this is skipped, because reporting the error matters more.
    for deferred in arrived:
        signal.raise_signal(deferred)


def _in_file(mappings: list[tuple[int, int]], memory: images.Memory) -> list[tuple[int, int]]:
    lazy = AddressMap(memory.lazy)
    parts = (part for start, end in mappings for part in lazy.at(start, end - start))
    return joined((part.offset, part.size) for part in parts)
