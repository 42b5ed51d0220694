"""A CUDA context on the fake driver, with the flaws that make a real checkpoint fail."""

import ctypes
import hashlib
import mmap
import os
import socket


class Context:
    def __init__(self, content, flaws):
        self.driver = ctypes.CDLL("libcuda.so.1")
        for first in (900, 902):
            for end, fd in enumerate(os.pipe()):
                os.dup2(fd, first + end)
                os.close(fd)
        size, is_unsupported = ctypes.c_size_t(len(content)), bool({"managed", "ipc"} & flaws)
        uvm = self.driver.fake_start(content, size, "sees-all" in flaws, is_unsupported)
        for _ in range(2 if "managed" in flaws else 1):
            ctypes.CDLL(None).mmap(None, 4096, mmap.PROT_READ, mmap.MAP_PRIVATE, uvm, 0)
        self.listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self.listener.bind(f"\0cuda-uvmfd-{os.stat('/proc/self/ns/pid').st_ino}-{os.getpid()}\0")
        self.listener.listen()
        if "nvml" in flaws:
            self.driver.fake_open(b"nvidiactl")
        if "fork" in flaws:
            os.register_at_fork(after_in_child=lambda: os.closerange(900, 904))

    def compute(self):
        self.driver.fake_begin_work()
        gpu, video = (ctypes.string_at(self.driver[name]) for name in ("fake_gpu", "fake_video"))
        with open(video, "rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        self.driver.fake_end_work()
        return f"{gpu[4:].decode().replace('-', '')} {digest}"
