"""The worker's GPUs, from the driver's management library.

This inventory is the only call to the driver that a restore waits for before it starts, so it uses
NVML through ctypes. That takes a tenth of the time of importing the CUDA bindings and calling
`cuInit`, and it creates no CUDA context.
"""

import ctypes
from ctypes import byref, c_uint, c_ulonglong, c_void_p

from snapfs.gpu.devices import Device, Inventory
from snapfs.gpu.errors import GpuError

TEXT_SIZE = 96  # NVML's largest buffer for a name, a UUID or a version.
MAX_CLIENTS = 1024  # Far more contexts than fit on one GPU.
# NVML reports this as a process's memory when it doesn't know the amount.
UNKNOWN = 2**64 - 1


class _ProcessInfo(ctypes.Structure):
    _fields_ = (("pid", c_uint), ("memory", c_ulonglong), ("instances", c_uint * 2))


def inventory() -> Inventory:
    nvml = _Library()
    nvml.call("Init_v2")
    try:
        count = c_uint()
        nvml.call("DeviceGetCount_v2", byref(count))
        devices = [nvml.device(index) for index in range(count.value)]
        return {
            "driver": nvml.text("SystemGetDriverVersion"),
            "devices": [device for device in devices if device],
        }
    finally:
        nvml.works("Shutdown")


class _Library:
    def __init__(self) -> None:
        try:
            self._library = ctypes.CDLL("libnvidia-ml.so.1")
        except OSError as error:
            raise GpuError(
                f"this worker has no NVIDIA driver ({error}). Use a worker with a GPU."
            ) from error
        self._library.nvmlErrorString.restype = ctypes.c_char_p

    def call(self, name: str, *arguments: object) -> None:
        if code := self._library[f"nvml{name}"](*arguments):
            cause = self._library.nvmlErrorString(code).decode()
            raise GpuError(f"the NVIDIA driver doesn't work (nvml{name}: {cause}). Try nvidia-smi.")

    def works(self, name: str, *arguments: object) -> bool:
        """Make a call that some GPUs or containers don't allow, and return whether it succeeded."""
        return not self._library[f"nvml{name}"](*arguments)

    def text(self, name: str, *arguments: object) -> str:
        buffer = ctypes.create_string_buffer(TEXT_SIZE)
        self.call(name, *arguments, buffer, TEXT_SIZE)
        return buffer.value.decode()

    def device(self, index: int) -> Device | None:
        handle, minor, mig, pending = c_void_p(), c_uint(), c_uint(), c_uint()
        if not self.works("DeviceGetHandleByIndex_v2", index, byref(handle)):
            return None
        self.call("DeviceGetMinorNumber", handle, byref(minor))
        self.works("DeviceGetMigMode", handle, byref(mig), byref(pending))
        memory = (c_ulonglong * 3)()  # Total, free and used.
        if not mig.value:
            self.call("DeviceGetMemoryInfo", handle, memory)
        return {
            "uuid": self.text("DeviceGetUUID", handle),
            "model": self.text("DeviceGetName", handle),
            "index": index,
            "minor": minor.value,
            "free": memory[1],
            "mig": bool(mig.value),
            "clients": self._clients("Compute", handle),
            "mps_clients": [pid for pid, _ in self._clients("MPSCompute", handle)],
        }

    def _clients(self, kind: str, handle: c_void_p) -> list[tuple[int, int]]:
        count, clients = c_uint(MAX_CLIENTS), (_ProcessInfo * MAX_CLIENTS)()
        if not self.works(f"DeviceGet{kind}RunningProcesses_v3", handle, byref(count), clients):
            return []
        return [(c.pid, 0 if c.memory == UNKNOWN else c.memory) for c in clients[: count.value]]
