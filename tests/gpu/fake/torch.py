"""As much of torch's caching allocator as `snapfs.app` uses, on the fake driver.

Like the real one, it carves tensors from the segments of the innermost pool, and keeps a freed
segment until its pool has been dropped.
"""

import ctypes
import threading
from ctypes import CFUNCTYPE, c_int, c_size_t, c_void_p
from types import SimpleNamespace

from fake.context import Context

SEGMENT = 2 << 20
uint8 = "uint8"
version = SimpleNamespace(cuda="13.0")
_context = Context(bytes(range(256)) * (20 << 10), set())
_allocators, _segments, _routes, _dropped = {}, [], [], set()


class _Version(str):
    def __lt__(self, other):
        return [*map(int, self.split("."))] < [*map(int, other.split("."))]


__version__ = _Version("2.11.0")


class MemPool:
    def __init__(self, allocator):
        self.id = 0, len(_allocators) + 1
        _allocators[self.id] = allocator

    def __del__(self):
        assert not _routes, "torch would abort"
        _dropped.add(self.id)
        empty_cache()


class Tensor:
    def __init__(self, block):
        self._block = block

    def data_ptr(self):
        return self._block["address"]

    def __del__(self):
        self._block["state"] = "inactive"


def empty(size, dtype, device):
    pool = next(pool for pool, thread in _routes[::-1] if thread in (None, threading.get_ident()))
    padded = -(-size // 512) * 512
    segment = next((s for s in _segments if s["pool"] == pool and s["left"] >= padded), None)
    if segment is None:
        total = -(-size // SEGMENT) * SEGMENT
        if not (address := _allocators[pool][0](total, 0, None)):
            raise MemoryError("CUDA out of memory")
        _segments.append(segment := {"pool": pool, "address": address, "blocks": []})
        segment["total_size"] = segment["left"] = total
    address = segment["address"] + segment["total_size"] - segment["left"]
    segment["left"] -= padded
    block = {"address": address, "requested_size": size, "state": "active_allocated"}
    segment["blocks"].append(block)
    return Tensor(block)


def manual_seed(seed):
    pass


def empty_cache():
    for segment in _segments[:]:
        if segment["pool"] in _dropped and all(b["state"] == "inactive" for b in segment["blocks"]):
            _segments.remove(segment)
            _allocators[segment["pool"]][1](segment["address"], segment["total_size"], 0, None)


def _custom_allocator(allocate, free):
    return (
        ctypes.cast(allocate, CFUNCTYPE(c_void_p, c_size_t, c_int, c_void_p)),
        ctypes.cast(free, CFUNCTYPE(None, c_void_p, c_size_t, c_int, c_void_p)),
    )


_C = SimpleNamespace(
    _cuda_customAllocator=_custom_allocator,
    _cuda_beginAllocateToPool=lambda _, pool: _routes.append((pool, None)),
    _cuda_beginAllocateCurrentThreadToPool=lambda _, pool: _routes.append(
        (pool, threading.get_ident())
    ),
    _cuda_endAllocateToPool=lambda _, pool: _routes.remove((pool, dict(_routes)[pool])),
    _accelerator_setAllocatorSettings=lambda _: None,
    _cuda_releasePool=lambda *_: None,
)
cuda = SimpleNamespace(
    MemPool=MemPool,
    is_available=lambda: True,
    init=lambda: None,
    get_allocator_backend=lambda: "native",
    current_device=lambda: 0,
    current_blas_handle=lambda: 0,
    empty_cache=empty_cache,
    memory=SimpleNamespace(
        _snapshot=lambda: {"allocator_settings": {"PYTORCH_CUDA_ALLOC_CONF": ""}}
    ),
    memory_allocated=lambda: len(_segments),
    memory_snapshot=lambda: _segments,
)
