"""The GPU's part in a checkpoint and in a restore, for any runtime that is built on CRIU.

The driver moves video memory into the process's ordinary memory, where CRIU dumps it with the rest.
A restore does three things at once: CRIU rebuilds the process, the driver starts, and the state is
fetched. The driver's restore is called while the state is still arriving, and blocks on any page
that is not there yet.

This module is loaded for every workload, so it imports the GPU modules only when they are needed.
"""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import TYPE_CHECKING

from snapfs.gpu.errors import EndedError, GpuError
from snapfs.restore.addresses import AddressMap, joined
from snapfs.restore.criu import images, pagemaps
from snapfs.restore.description import GpuProcess, GpuState
from snapfs.restore.dump import Dump
from snapfs.restore.errors import RestoreError
from snapfs.restore.replica import Replica
from snapfs.restore.step import Step

if TYPE_CHECKING:
    from snapfs.gpu.checkpoint import Suspended
    from snapfs.gpu.driver import Driver


class GpuStep(Step):
    def __init__(self, deadline: float) -> None:
        self._deadline = deadline
        self._driver: Driver | None = None
        self._suspended: Suspended | None = None
        self._placed: Future[None] | None = None  # The state, in a lazy restore.
        self._moves: dict[str, str] = {}
        self._uninterrupted: Callable[[], AbstractContextManager[None]] = _signals_deferred

    def check(self, replica: Replica) -> None:
        if not replica.plan.is_restore or (state := replica.description.gpu) is None:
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
                worker = driver.inventory()
        except GpuError as error:
            needs = f"{devices.models(state.devices)} with driver {state.driver}"
            raise RestoreError(f"the snapshot needs {needs}, and {error}") from error
        allowed = devices.select(worker["devices"], _chosen(replica))
        self._moves = devices.pair(state.driver, state.devices, worker, allowed)

    def begin(self, replica: Replica) -> None:
        if self._driver:
            replica.source.stream_working_set()

    def staged(self, replica: Replica) -> None:
        if self._driver:
            from snapfs.restore.steps.cuda import sockets

            sockets.rename(replica.images, replica.guard.pid)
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
            checkpoint.resume(driver, pids, self._moves, self._is_arriving, self._await_state)

    def _is_arriving(self) -> bool:
        if self._placed and not self._placed.done():
            return True
        self._await_state()
        return False

    def _await_state(self) -> None:
        if self._placed:
            self._placed.result()

    def before_first_snapshot(self, replica: Replica) -> None:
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
            with self._uninterrupted():
                self._suspended = checkpoint.suspend(self._driver, pids)
                if self._suspended:
                    zeros.drop(self._suspended.state)

    def describe(self, dump: Dump) -> None:
        if not self._suspended:
            return
        driver, needs, state = self._suspended
        memories = pagemaps.memories(dump.images)
        processes: list[GpuProcess] = []
        for process in dump.processes():
            if (mappings := state.get(process.host)) is not None:
                memory = memories[process.own]
                ranges = _in_file(mappings, memory)
                path = os.fsdecode(memory.path)
                processes.append(
                    GpuProcess(pid=process.own, mappings=mappings, path=path, ranges=ranges)
                )
        dump.description.gpu = GpuState(driver=driver, devices=needs, processes=processes)

    def resume(self, dump: Dump) -> None:
        if not (self._driver and self._driver.watched):
            return
        from snapfs.gpu import checkpoint

        processes = dump.processes()
        with self._uninterrupted():
            try:
                checkpoint.resume(self._driver, self._driver.watched)
            except EndedError:
                # One of the workload's processes has been ended, so the rest are killed too.
                checkpoint.kill(process.host for process in processes)
                raise

    def finish(self, dump: Dump) -> None:
        if self._driver:
            self._driver.close()


def _chosen(replica: Replica) -> str | None:
    """Return the GPUs that a replica may use, as CUDA_VISIBLE_DEVICES would name them."""
    container = replica.description.container
    wanted = replica.plan.gpus or (container and container.gpus) or "all"
    return replica.plan.inherited_env.get("CUDA_VISIBLE_DEVICES") if "all" in wanted else wanted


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
