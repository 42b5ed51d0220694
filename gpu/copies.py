"""The copier's process: it allocates video memory, and copies between that and a pinned ring.

Its arguments are the descriptors of the ring and of its sockets. One thread answers each socket.
The process ends as soon as one of them closes.
"""

import ctypes
import functools
import json
import mmap
import os
import socket
import sys
import threading
import uuid
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

from snapfs.gpu.calls import answer, checked, cuda
from snapfs.gpu.errors import GpuError

MAX_REQUEST = 4096


def _call(name: str, *arguments: object) -> Any:
    return checked(name, getattr(cuda(), name)(*arguments))


def _handle_type() -> Any:
    return cuda().CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR


@functools.cache
def _device(gpu: str) -> int:
    for device in range(_call("cuDeviceGetCount")):
        if f"GPU-{uuid.UUID(bytes=_call('cuDeviceGetUuid', device).bytes)}" == gpu:
            return device
    raise GpuError(f"CUDA doesn't see the GPU {gpu[:40]}. Try nvidia-smi.")


@functools.cache
def _context(gpu: str) -> Any:
    return _call("cuDevicePrimaryCtxRetain", _device(gpu))


def _locate(location: Any, gpu: str) -> None:
    location.type = cuda().CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    location.id = _device(gpu)


class Copies:
    def __init__(self, ring: int) -> None:
        self._fd, self._ring = ring, mmap.mmap(ring, 0)
        self._address = ctypes.addressof(ctypes.c_char.from_buffer(self._ring))
        self._is_pinned = False

    def create(self, gpu: str, size: int) -> int:
        """Return a descriptor of new video memory. This needs no context."""
        properties = cuda().CUmemAllocationProp()
        properties.type = cuda().CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        properties.requestedHandleTypes = _handle_type()
        _locate(properties.location, gpu)
        handle = _call("cuMemCreate", size, properties, 0)
        fd = int(_call("cuMemExportToShareableHandle", handle, _handle_type(), 0))
        _call("cuMemRelease", handle)
        return fd

    def reserve(self, gpu: str, size: int) -> int:
        if not self._is_pinned:  # The ring's pages are allocated while the context is being made.
            threading.Thread(target=os.posix_fallocate, args=[self._fd, 0, len(self._ring)]).start()
        _call("cuCtxSetCurrent", _context(gpu))
        if not self._is_pinned:
            flags = cuda().CU_MEMHOSTREGISTER_PORTABLE
            _call("cuMemHostRegister", self._address, len(self._ring), flags)
            self._is_pinned = True
        return int(_call("cuMemAddressReserve", size, 0, 0, 0))

    def attach(self, gpu: str, address: int, size: int, fd: int) -> None:
        handle = _call("cuMemImportFromShareableHandle", fd, _handle_type())
        _call("cuMemMap", address, size, 0, handle, 0)
        access = cuda().CUmemAccessDesc()
        access.flags = cuda().CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        _locate(access.location, gpu)
        _call("cuMemSetAccess", address, size, [access], 1)

    def clear(self, gpu: str, address: int, size: int) -> None:
        _call("cuCtxSetCurrent", _context(gpu))
        _call("cuMemsetD8", address, 0, size)
        _call("cuCtxSynchronize")

    def upload(self, gpu: str, address: int, offset: int, size: int) -> None:
        """From pinned memory, the driver's call returns only once the copy is complete."""
        _call("cuCtxSetCurrent", _context(gpu))
        _call("cuMemcpyHtoD", address, self._address + offset, size)

    def download(self, gpu: str, address: int, offset: int, size: int) -> None:
        _call("cuCtxSetCurrent", _context(gpu))
        _call("cuMemcpyDtoH", self._address + offset, address, size)

    def serve(self, line: socket.socket) -> NoReturn:
        """A descriptor that comes with a request is the call's last argument."""
        try:
            while True:
                request, fds, _, _ = socket.recv_fds(line, MAX_REQUEST, 1)
                name, arguments = json.loads(request)
                call: Callable[..., Any] = getattr(self, name)
                reply = answer(call, [*arguments, *fds])
                made = [reply["value"]] if name == "create" and "value" in reply else []
                socket.send_fds(line, [json.dumps(reply).encode()], made)
                for fd in (*fds, *made):
                    os.close(fd)
        finally:
            os._exit(0)


def main(ring: int, first: int, *others: int) -> None:
    with suppress(GpuError):  # The first call reports the error.
        cuda()
    copies = Copies(ring)
    for fd in others:
        threading.Thread(target=copies.serve, args=[socket.socket(fileno=fd)]).start()
    copies.serve(socket.socket(fileno=first))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
