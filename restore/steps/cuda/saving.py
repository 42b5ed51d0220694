"""The memory of `weights` and `scratch` blocks in a checkpoint.

The processes lend it out before the driver's checkpoint, and get it back afterwards. It stays on
the GPU all that time, so scratch memory is never copied. Weights are copied to files while CRIU
dumps the rest.
"""

import mmap
import os
from collections.abc import Mapping, Sequence
from concurrent.futures import Future

from snapfs.gpu.blocks import Borrower, Keepsake, LentArea
from snapfs.gpu.copier import Copier
from snapfs.gpu.driver import SHORT_DEADLINE
from snapfs.gpu.errors import EndedError, GpuError
from snapfs.restore import addresses, parallel
from snapfs.restore.description import GpuArea, GpuState
from snapfs.restore.dump import Dump
from snapfs.restore.linux import syscalls
from snapfs.restore.steps.cuda.sharing import SharedCopy

FOLDER = "gpu"  # In the snapshot.
# Writes to one file take turns, so a few threads are enough to keep one of them going.
THREADS = 4


class Saving:
    def __init__(self, dump: Dump, deadline: float) -> None:
        self._dump, self._deadline = dump, deadline
        self._seconds = min(deadline, SHORT_DEADLINE)
        self._borrowers: dict[int, Borrower] = {}  # By the process's own pid.
        self._copier: Copier | None = None
        self._copied: Future[None] | None = None

    def export(self, doors: Mapping[int, int]) -> list[Keepsake]:
        """Get the descriptors of these processes' memory, which they go on using."""
        syscalls.allow_most_files()
        for process in self._dump.processes():
            if process.host in doors:
                borrower = Borrower(process.host, doors[process.host], self._seconds)
                self._borrowers[process.own] = borrower
        for borrower in self._borrowers.values():
            borrower.export()
        self._copier = Copier(syscalls.memfd_create("snapfs-ring"), THREADS, self._deadline)
        return [borrower.keepsake for borrower in self._borrowers.values()]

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
        self._copied.result()
        needs = {need["uuid"]: need for need in state.devices}
        for process in state.processes:
            borrower = self._borrowers.get(process.pid)
            for index, (area, _) in enumerate(borrower.areas if borrower else ()):
                if area.gpu not in needs:
                    raise GpuError(f"process {process.pid} names a GPU that it doesn't have open.")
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
    with open(path, "xb") as file, mmap.mmap(copier.ring, 0) as ring:

        def move(piece: tuple[int, int]) -> None:
            offset, size = piece
            with copier.slot() as slot, memoryview(ring)[slot.offset :][:size] as data:
                slot.download(window, offset, size)
                syscalls.pwrite_all(file.fileno(), data, offset)

        file.truncate(sum(sizes))
        parallel.each("weights", THREADS, pieces, move, joins=True)
