"""The memory of `weights` and `scratch` blocks in a checkpoint.

The processes lend it out before the driver's checkpoint, and get it back afterwards. It stays on
the GPU all that time, so scratch memory is never copied. Weights are copied to files while CRIU
dumps the rest.
"""

import logging
import mmap
import os
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress

from snapfs.gpu.blocks import Backup, Borrower, LentArea
from snapfs.gpu.copier import Copier, explain
from snapfs.gpu.driver import SHORT_DEADLINE
from snapfs.gpu.errors import EndedError, GpuError
from snapfs.restore import addresses, parallel
from snapfs.restore.description import GpuArea, GpuState
from snapfs.restore.dump import Dump
from snapfs.restore.errors import RestoreError
from snapfs.restore.linux import syscalls
from snapfs.restore.steps.cuda.sharing import SharedCopy

log = logging.getLogger(__name__)

FOLDER = "gpu"  # In the snapshot.
THREADS = 8


class Saving:
    def __init__(self, dump: Dump, deadline: float) -> None:
        self._dump, self._deadline = dump, deadline
        self._seconds = min(deadline, SHORT_DEADLINE)
        self._borrowers: dict[int, Borrower] = {}  # By the process's own pid.
        self._copier: Copier | None = None
        self._copied: Future[None] | None = None

    def export(self, controls: Mapping[int, int]) -> list[Backup]:
        """Get the descriptors of these processes' memory, which they go on using."""
        syscalls.allow_most_files()
        for process in self._dump.processes():
            if process.host in controls:
                borrower = Borrower(process.host, controls[process.host], self._seconds)
                self._borrowers[process.own] = borrower
        for pid, borrower in self._borrowers.items():
            borrower.export()
            if not borrower.areas:
                log.warning(
                    "the weights and scratch blocks of process %d hold no video memory. Move the "
                    "tensors to the GPU inside the blocks.",
                    pid,
                )
        self._copier = Copier(syscalls.memfd_create("snapfs-ring"), THREADS, self._deadline)
        return [borrower.backup for borrower in self._borrowers.values()]

    def take(self) -> None:
        for borrower in self._borrowers.values():
            borrower.take()

    def start_copying(self) -> None:
        """Call this after the driver's checkpoint, which makes room for the copier's context."""
        os.mkdir(folder := os.path.join(self._dump.folder, FOLDER), 0o700)
        self._dump.trees[os.fsencode(FOLDER)] = folder
        self._copied = parallel.background("weights", self._copy_all)

    def describe(self, state: GpuState) -> None:
        """Wait for the files, and add the areas to the description."""
        assert self._copied
        try:
            self._copied.result()
        except GpuError as error:
            raise GpuError(f"can't copy the weights from the GPU: {explain(error)}") from error
        needs = {need["uuid"]: need for need in state.devices}
        for process in state.processes:
            borrower = self._borrowers.get(process.pid)
            for index, (area, _) in enumerate(borrower.areas if borrower else ()):
                if area.gpu not in needs:
                    raise GpuError(
                        f"process {process.pid} has blocks on a GPU that it doesn't have open. "
                        "Start it afresh, and take the snapshot again."
                    )
                path = _path(process.pid, index, area)
                process.areas.append(
                    GpuArea(kind=area.kind, gpu=area.gpu, slabs=area.slabs, path=path)
                )
                needs[area.gpu]["memory"] += process.areas[-1].size

    def stop_copying(self) -> None:
        """Free the copier's video memory, which the driver may need to restore the workload."""
        if self._copier:
            self._copier.kill()
            if self._copied:
                self._copied.exception()
            self._copier.close()

    def give_back(self) -> None:
        for borrower in self._borrowers.values():
            try:
                borrower.give_back()
            except GpuError as error:
                raise EndedError(f"the workload was ended: {error}") from error

    def offer_shared(self, folder: str, snapshot: str, state: GpuState) -> None:
        """Let later replicas map the shared weights of the replica that has this `folder`."""
        lent = [fds for p in state.processes if p.areas for _, fds in self._borrowers[p.pid].areas]
        for number, ((_, area), fds) in enumerate(zip(state.areas(), lent, strict=True)):
            if area.kind == "shared":
                SharedCopy(folder, snapshot, number, area.gpu).offer([*map(os.dup, fds)])

    def close(self) -> None:
        self.stop_copying()
        for borrower in self._borrowers.values():
            borrower.close()

    def _copy_all(self) -> None:
        assert self._copier
        for pid, borrower in self._borrowers.items():
            for index, (area, fds) in enumerate(borrower.areas):
                if path := _path(pid, index, area):
                    _copy(self._copier, area, fds, os.path.join(self._dump.folder, path))
        self._copier.kill()


def _path(pid: int, index: int, area: LentArea) -> str | None:
    return None if area.kind == "scratch" else f"{FOLDER}/weights-{pid}-{index}"


def _copy(copier: Copier, area: LentArea, fds: Sequence[int], path: str) -> None:
    """Write the parts that tensors use to a new file, and leave the rest as holes."""
    sizes = [size for _, size in area.slabs]
    window = copier.map(area.gpu, sizes, fds)
    pieces = (
        piece
        for run in addresses.joined(area.used)
        for piece in addresses.blocks(*run, copier.slot_size)
    )
    with open(path, "xb+") as file:
        file.truncate(sum(sizes))
        # A filesystem runs the `write` calls to one file in turn, but page faults in parallel.
        mapping = mmap.mmap(file.fileno(), 0)

    def move(piece: tuple[int, int]) -> None:
        offset, size = piece
        with copier.slot() as slot, memoryview(mapping)[offset : offset + size] as target:
            slot.download(window, offset, size)
            # The kernel copies, so a full disk ends this call early instead of raising SIGBUS.
            with suppress(OSError):
                if os.preadv(copier.ring, [target], slot.offset) == size:
                    skip = offset % mmap.PAGESIZE
                    return mapping.madvise(mmap.MADV_DONTNEED, offset - skip, skip + size)
        raise RestoreError(
            f"can't write the weights to {path}. Free space there, or point SNAPFS_STATE elsewhere."
        )

    with mapping:
        parallel.each("weights", THREADS, pieces, move, joins=True)
