"""Zeros in video memory are neither dumped nor filled, and dropping them harms no workload."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from snapfs.restore.linux import processes, ptrace
from snapfs.restore.steps.cuda import zeros
from tests.gpu.scenario import stop_replicas  # noqa: F401
from tests.waiting import until

pytestmark = pytest.mark.skipif(not ptrace.CAN_BORROW, reason="zeros are kept on this architecture")

MIB = 1 << 20
ZEROS = 512 * MIB

# It holds 256 MiB of zeros with a few other bytes. For each line of input, it prints whether they
# are intact, and how many signals it has had. Python doesn't retry its `read` after EINTR.
HOLDER = """
import ctypes, mmap, os, signal, struct, sys, threading, time, zlib

libc = ctypes.CDLL(None)
memory = mmap.mmap(-1, 256 << 20, mmap.MAP_PRIVATE)
start = ctypes.addressof(ctypes.c_char.from_buffer(memory))
ctypes.memset(start, 0, len(memory))
for block in (3, 40, 41):
    memory[-start % (2 << 20) + (block << 21) - 1] = 1
before = zlib.crc32(memory)
signals, writer = os.pipe2(os.O_NONBLOCK)
signal.set_wakeup_fd(writer)
signal.signal(signal.SIGRTMIN, lambda *_: None)
signal.siginterrupt(signal.SIGRTMIN, False)

def write_and_check():
    while True:
        for offset in range(8192, len(memory), 2 << 20):
            memory[offset] = 1
            time.sleep(0.002)
            if memory[offset] != 1:
                os._exit(1)
            memory[offset] = 0

if "writes" in sys.argv:
    threading.Thread(target=write_and_check, daemon=True).start()
if "seccomp" in sys.argv:
    # The filter kills the process if it calls madvise.
    rules = [(0x20, 0, 0, 0), (0x15, 0, 1, 28), (6, 0, 0, 0x80000000), (6, 0, 0, 0x7FFF0000)]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *rule) for rule in rules))
    assert libc.prctl(22, 2, struct.pack("HP", len(rules), ctypes.addressof(code))) == 0
print(start, start + len(memory), flush=True)
while libc.read(0, ctypes.create_string_buffer(1), 1) == 1:
    os.write(writer, b".")
    print(zlib.crc32(memory) == before, len(os.read(signals, 1 << 16)) - 1, flush=True)
"""


def status(pid, field):
    return int(re.search(rf"{field}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1])


class Holder:
    def __init__(self, child):
        self.child, self.pid = child, child.pid
        self.start, self.end = map(int, child.stdout.readline().split())
        # Only a thread that is in a system call can be borrowed.
        until(lambda: ptrace.state(self.pid, self.pid) == b"S")

    def drop(self):
        """Return whether most of its memory was freed."""
        zeros.drop({self.pid: [(self.start, self.end)]})
        return status(self.pid, "RssAnon") << 10 < 64 * MIB

    def ask(self):
        print(file=self.child.stdin, flush=True)
        return self.child.stdout.readline().strip()


@contextlib.contextmanager
def holder(*traits):
    command, pipe = [sys.executable, "-c", HOLDER, *traits], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True) as child:
        try:
            yield Holder(child)
        finally:
            child.kill()


@pytest.mark.parametrize("traits", [[], ["seccomp"]])
def test_only_zeros_are_dropped_and_the_interrupted_call_restarts(traits):
    with holder(*traits) as one:
        assert one.drop()
        assert status(one.pid, "SigBlk") == 0
        assert one.ask() == "True 0"


def test_no_write_of_a_running_thread_is_lost():
    with holder("writes") as one:
        for _ in range(5):
            one.drop()
        assert one.ask()


def test_no_signal_is_lost():
    with holder() as one:
        send = f"for i in $(seq 400); do kill -{signal.SIGRTMIN:d} {one.pid}; sleep 0.001; done"
        with subprocess.Popen(["bash", "-c", send]) as sender:
            while sender.poll() is None:
                assert one.drop()
        assert one.ask() == "True 400"


def test_a_stopped_process_stays_stopped():
    with holder() as one:
        one.child.send_signal(signal.SIGSTOP)
        os.waitpid(one.pid, os.WUNTRACED)
        assert one.drop()
        time.sleep(0.1)
        assert processes.job(one.pid).stopped
        one.child.send_signal(signal.SIGCONT)
        assert one.ask() == "True 0"


def test_a_range_that_is_no_longer_plain_memory_is_left_alone(caplog):
    with holder() as one:
        one.start -= 1 << 30
        assert not one.drop()
        assert "its mappings have changed" in caplog.text
        assert one.ask() == "True 0"


@pytest.fixture
def weights(worker):
    """Video memory with a long run of zeros and a short one between its data."""
    path = worker.weights()
    data = path.read_bytes()
    with path.open("r+b") as file:
        for gap in (ZEROS, 4 * MIB):
            file.seek(file.seek(0, os.SEEK_END) + gap)
            file.write(data)
    return path


def patched(folder, code):
    """Return the environment for a command that runs `code` first."""
    (folder / "sitecustomize.py").write_text(code)
    return {"PYTHONPATH": str(folder)}


def with_room(folder, size):
    return patched(
        folder,
        "from snapfs.restore.linux import memory\n"
        "room = memory.room\n"
        f"memory.room = lambda *given: room(*given)._replace(bytes={size})\n",
    )


def test_zeros_take_no_room_in_the_dump_or_in_a_replica(cli, worker, weights, tmp_path):
    pid, answers = worker.start(weights), worker.expected(weights)
    cli("checkpoint", "model", "--pid", pid, "--leave-running")
    assert worker.ask(pid) == answers
    for flags in ([], ["--eager"]):
        # The check before an eager restore counts every byte of the dump.
        env = with_room(tmp_path, ZEROS // 4)
        replica = cli.json("restore", "model", "--detach", *flags, env=env)
        assert worker.ask(replica["pid"]) == answers
        assert status(replica["pid"], "VmHWM") << 10 < ZEROS // 4


def test_the_driver_reads_zeros_without_the_pager(cli, worker, weights, tmp_path):
    cli("checkpoint", "model", "--pid", worker.start(weights))
    faults = tmp_path / "faults.txt"
    env = patched(
        tmp_path,
        "from snapfs.restore.pager.space import Space\n"
        "answer = Space.answer_with_zeros\n"
        "def noting(self, address):\n"
        f"    with open({str(faults)!r}, 'a') as file: print(address, file=file)\n"
        "    return answer(self, address)\n"
        "Space.answer_with_zeros = noting\n",
    )
    replica = cli.json("restore", "model", "--detach", env=env)
    assert worker.ask(replica["pid"]) == worker.expected(weights)
    blocks = {int(address) // zeros.BLOCK for address in faults.read_text().split()}
    assert len(blocks) < ZEROS // zeros.BLOCK // 4


def test_dumped_zeros_need_memory_only_in_an_eager_restore(cli, worker, weights, tmp_path):
    keep = patched(tmp_path, "from snapfs.restore.linux import ptrace; ptrace.CAN_BORROW = False")
    cli("checkpoint", "model", "--pid", worker.start(weights), env=keep)
    env = with_room(tmp_path, ZEROS // 4)
    assert "MiB of memory" in cli.fails("restore", "model", "--detach", "--eager", env=env)
    replica = cli.json("restore", "model", "--detach", env=env)
    assert worker.ask(replica["pid"]) == worker.expected(weights)
    assert status(replica["pid"], "VmHWM") << 10 < ZEROS // 4


@pytest.mark.parametrize("before", ["stop", "borrowed", "_run_to_system_call"])
def test_a_checkpoint_that_is_killed_meanwhile_leaves_the_workload_whole(
    cli, worker, weights, tmp_path, before
):
    # The child kills snapfs, and pauses while the driver is asked to restore the state. It runs
    # without `site`, so it is started through a module that patches it.
    (tmp_path / "killer.py").write_text(
        "import os, runpy, signal, time\n"
        "from snapfs.restore.linux import ptrace\n"
        f"real = ptrace.{before}\n"
        "def killing(*given):\n"
        f"    ptrace.{before} = real\n"
        "    os.kill(os.getppid(), signal.SIGKILL)\n"
        "    time.sleep(1.5)\n"
        "    return real(*given)\n"
        f"ptrace.{before} = killing\n"
        f"runpy.run_module({zeros.__name__!r}, run_name='__main__')\n"
    )
    env = patched(tmp_path, f"import {zeros.__name__} as zeros; zeros.__name__ = 'killer'")
    pid = worker.start(weights)
    cli("checkpoint", "model", "--pid", pid, env=env, status=-signal.SIGKILL)
    assert worker.ask(pid) == worker.expected(weights)
    worker.wait_for(lambda: not status(pid, "TracerPid"))
