"""The CUDA driver's virtual memory calls, through ctypes.

A `BoundCall` has its arguments bound in advance, and runs without releasing the GIL or executing
any Python code. `_lender` relies on both.
"""

import ctypes
import os
import uuid
from collections.abc import Callable
from ctypes import byref, c_int, c_uint64, c_void_p
from functools import cache, partial
from typing import NamedTuple

OUT_OF_MEMORY = 2

# Values of the driver's enumerations.
_PINNED = _POSIX_DESCRIPTOR = _DEVICE = _READ = 1
_READ_WRITE = 3
_NO_FLAGS = c_uint64(0)

libc = ctypes.PyDLL(None)


class CudaError(RuntimeError):
    def __init__(self, message: str, code: int) -> None:
        super().__init__(message)
        self.code = code


class BoundCall(NamedTuple):
    run: Callable[[], int]
    failure: str  # The message, in which {} stands for the result.
    expected: tuple[int, ...] = (0,)  # The results that mean success.

    def __call__(self) -> None:
        if (code := self.run()) not in self.expected:
            raise CudaError(self.failure.format(code), code)


def bind(name: str, *arguments: object) -> BoundCall:
    failure = f"{name} failed with CUDA error {{}}, and `dmesg` may show why"
    return BoundCall(partial(_library()[name], *arguments), failure)


def bind_libc(name: str, *arguments: object, expected: tuple[int, ...] = (0,)) -> BoundCall:
    return BoundCall(partial(libc[name], *arguments), f"{name} returned {{}}", expected)


@cache
def _library() -> ctypes.PyDLL:
    return ctypes.PyDLL("libcuda.so.1")


@cache
def context(device: int) -> c_void_p:
    """Return the context that torch uses on a device."""
    bind("cuDevicePrimaryCtxRetain", byref(found := c_void_p()), device)()
    return found


def gpu_uuid(device: int) -> str:
    bind("cuDeviceGetUuid_v2", found := ctypes.create_string_buffer(16), device)()
    return f"GPU-{uuid.UUID(bytes=found.raw)}"


def reserve(size: int) -> int:
    bind("cuMemAddressReserve", byref(at := c_uint64()), c_uint64(size), *[_NO_FLAGS] * 3)()
    return at.value


def synchronize(device: int) -> list[BoundCall]:
    """Return the calls that wait for all work on a device."""
    return within(device, bind("cuCtxSynchronize"))


def within(device: int, *calls: BoundCall) -> list[BoundCall]:
    push = bind("cuCtxPushCurrent_v2", context(device))
    return [push, *calls, bind("cuCtxPopCurrent_v2", byref(c_void_p()))]


class Slab:
    """One allocation of video memory at a fixed address. It can be passed to another process."""

    def __init__(self, device: int, address: int, size: int) -> None:
        self.device, self.address, self.size = device, address, size
        self._handle = c_uint64()
        # The driver can't export memory that was imported, so such a slab keeps its descriptor.
        self.descriptor: int | None = None
        self._range = c_uint64(address), c_uint64(size)

    def create(self) -> None:
        # A CUmemAllocationProp, whose other fields are zero.
        properties = (c_int * 8)(_PINNED, _POSIX_DESCRIPTOR, _DEVICE, self.device)
        bind("cuMemCreate", byref(self._handle), self._range[1], properties, _NO_FLAGS)()
        try:
            for call in self._map(_READ_WRITE):
                call()
        except CudaError:
            for call in self.release():
                call.run()
            raise

    def export(self) -> int:
        """Return a new descriptor, which keeps the memory alive."""
        if self.descriptor is not None:
            return os.dup(self.descriptor)
        arguments = byref(found := c_int()), self._handle, _POSIX_DESCRIPTOR, _NO_FLAGS
        bind("cuMemExportToShareableHandle", *arguments)()
        return found.value

    def release(self) -> list[BoundCall]:
        """Return the calls that give up the memory. Its addresses stay reserved."""
        calls = [bind("cuMemUnmap", *self._range), bind("cuMemRelease", self._handle)]
        return calls if self.descriptor is None else [*calls, bind_libc("close", self.descriptor)]

    def adopt(self, descriptor: c_void_p, zeros: c_uint64, is_read_only: bool) -> list[BoundCall]:
        """Return the calls that map a descriptor's memory here, and clear its first bytes."""
        arguments = byref(self._handle), descriptor, _POSIX_DESCRIPTOR
        calls = [bind("cuMemImportFromShareableHandle", *arguments)]
        if is_read_only:
            return [*calls, *self._map(_READ)]
        clear = bind("cuMemsetD8_v2", self._range[0], 0, zeros)
        return [*calls, *self._map(_READ_WRITE), *within(self.device, clear)]

    def _map(self, access: int) -> list[BoundCall]:
        description = (c_int * 3)(_DEVICE, self.device, access)  # A CUmemAccessDesc.
        return [
            bind("cuMemMap", *self._range, _NO_FLAGS, self._handle, _NO_FLAGS),
            bind("cuMemSetAccess", *self._range, description, c_uint64(1)),
        ]
