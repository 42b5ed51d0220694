"""Routes torch's allocations within `app.weights()` and `app.scratch()` to regions.

Each block has a torch memory pool of its own, whose allocator is a pair of ctypes callbacks. Once
the pool is dropped, torch gives back its unused segments, and never reuses the gaps in the others.
"""

import ctypes
import gc
import importlib
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import CFUNCTYPE, c_int, c_size_t, c_void_p
from functools import cache
from typing import Any

from snapfs.app import _cuda, _listener
from snapfs.app._lender import Lender, UsedRegion
from snapfs.app._regions import Region

# From this release on, the innermost pool wins.
OLDEST_TORCH = "2.10"

_ALLOCATE = CFUNCTYPE(c_void_p, c_size_t, c_int, c_void_p)
_FREE = CFUNCTYPE(None, c_void_p, c_size_t, c_int, c_void_p)

_starting = threading.Lock()  # A process must have only one `Blocks`.


@contextmanager
def block(kind: str) -> Iterator[None]:
    with _starting:
        blocks = _blocks()
    if blocks:
        with blocks.opened(kind):
            yield
    else:
        yield


@cache
def _blocks() -> "Blocks | None":
    try:
        torch = importlib.import_module("torch")
    except ImportError:
        return None
    if not (sys.platform == "linux" and torch.version.cuda and torch.cuda.is_available()):
        return None
    has_gil = getattr(sys, "_is_gil_enabled", lambda: True)()
    is_native = torch.cuda.get_allocator_backend() == "native"
    if torch.__version__ < OLDEST_TORCH or not (has_gil and is_native):
        warnings.warn(
            f"app.weights() and app.scratch() have no effect. They need torch {OLDEST_TORCH} or "
            "newer, with the native backend in PYTORCH_CUDA_ALLOC_CONF, and a Python with the GIL.",
            stacklevel=4,
        )
        return None
    return Blocks(torch)


class Blocks:
    def __init__(self, torch: Any) -> None:
        torch.cuda.init()
        self._torch = torch
        self._allocators: dict[tuple[str, int], Any] = {}
        self._regions: list[Region] = []
        # torch frees segments under its own lock, so no call of torch is made under this one.
        self._changing = threading.RLock()
        self._entering = threading.RLock()  # No block begins while the memory is on loan.
        self._open = 0
        self._pools: list[Any] = []
        self._lender = Lender(self._frozen)
        # The callbacks need the GIL. If torch called them under its lock, they would deadlock with
        # a thread that holds the GIL and wants that lock, as in `torch.cuda.memory_allocated()`.
        chosen = torch.cuda.memory._snapshot()["allocator_settings"]["PYTORCH_CUDA_ALLOC_CONF"]
        settings = filter(None, [chosen, "release_lock_on_cudamalloc:True"])
        torch._C._accelerator_setAllocatorSettings(",".join(settings))

    @contextmanager
    def opened(self, kind: str) -> Iterator[None]:
        torch, device = self._torch, self._torch.cuda.current_device()
        if kind == "shared":
            # This allocates cuBLAS's workspace, which must stay writable, outside the block.
            torch.cuda.current_blas_handle()
        # Loaders such as that of transformers use threads. But memory that another thread
        # allocates must never be taken for scratch, since its content would be lost.
        threads = "CurrentThread" if kind == "scratch" else ""
        with self._entering:
            self._pools.append(torch.cuda.MemPool(self._allocator(kind, device)))
            pool = self._pools[-1].id
            getattr(torch._C, f"_cuda_beginAllocate{threads}ToPool")(device, pool)
            self._open += 1
            self._announce()
        try:
            yield
        finally:
            with self._entering:
                torch._C._cuda_endAllocateToPool(device, pool)
                torch._C._cuda_releasePool(device, pool)
                self._open -= 1
                if not self._open:  # torch aborts if a pool is dropped while another is in use.
                    self._pools.clear()
                self._announce()

    def _allocator(self, kind: str, device: int) -> Any:
        if (kind, device) in self._allocators:
            return self._allocators[kind, device]
        self._regions.append(region := Region(kind, device))

        def allocate(size: int, *_: object) -> int | None:
            with self._changing:
                try:
                    return region.allocate(size)
                except _cuda.CudaError as error:
                    if error.code != _cuda.OUT_OF_MEMORY:
                        print(f"snapfs: can't allocate video memory: {error}.", file=sys.stderr)
                    return None  # torch frees its cache, tries again, and raises its usual error.

        def free(address: int, *_: object) -> None:
            with self._changing:
                region.free(address)
                self._announce()

        callbacks = _ALLOCATE(allocate), _FREE(free)
        addresses = (ctypes.cast(callback, c_void_p).value for callback in callbacks)
        self._allocators[kind, device] = allocator = self._torch._C._cuda_customAllocator(
            *addresses
        )
        # torch keeps bare pointers to these, and may use them while the interpreter shuts down.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object((allocator, callbacks)))
        return allocator

    def _announce(self) -> None:
        scratch = sum(region.size for region in self._regions if region.kind == "scratch")
        weights = sum(region.size for region in self._regions) - scratch
        slabs = [slab for region in self._regions for slab in region.slabs]
        imported = sum(slab.size for slab in slabs if slab.descriptor is not None)
        sizes = {"weights": weights, "scratch": scratch, "imported": imported}
        _listener.current.announce(gpu=self._lender.descriptor, **sizes)

    @contextmanager
    def _frozen(self) -> Iterator[list[UsedRegion]]:
        """Yield each region with the parts of it that tensors use. No slab changes meanwhile."""
        with self._entering:
            if self._open:
                raise RuntimeError(
                    "it is inside app.weights() or app.scratch(). Take the snapshot after the block"
                )
            gc.collect()
            self._torch.cuda.empty_cache()  # This also shrinks what the driver has to copy.
            used = sorted(
                (block["address"], block["requested_size"])
                for segment in self._torch.cuda.memory_snapshot()
                for block in segment["blocks"]
                if block["state"] != "inactive"
            )
            with self._changing:
                yield [UsedRegion(r, list(r.offsets(used))) for r in self._regions if r.slabs]
                self._announce()
