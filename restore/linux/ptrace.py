"""Stopping another process's threads with ptrace, and making system calls in one of them.

The kernel releases all stopped threads when their tracer exits, and restarts their interrupted
system calls as it does after SIGSTOP and SIGCONT. `stop` and `borrowed` wait for any child, so they
are for a process that has no children of its own.
"""

import ctypes
import os
import signal
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress

from snapfs.restore.linux import processes
from snapfs.restore.linux.syscalls import libc

# `borrowed` knows the registers of this architecture only.
CAN_BORROW = os.uname().machine == "x86_64"

_CONT, _GETREGS, _SETREGS, _SYSCALL, _SETOPTIONS = 7, 12, 13, 24, 0x4200
_SEIZE, _INTERRUPT, _GETSIGMASK, _SETSIGMASK = 0x4206, 0x4207, 0x420A, 0x420B
_O_TRACESYSGOOD, _O_EXITKILL, _O_SUSPEND_SECCOMP = 1, 1 << 20, 1 << 21
_EVENT_STOP, _SYSCALL_STOP, _WALL = 128, signal.SIGTRAP | 0x80, 0x40000000

# The kernel's `struct user_regs_struct`, and indexes into it.
_Registers = ctypes.c_int64 * 27
_RAX, _RDX, _RSI, _RDI, _ORIG_RAX, _RIP = 10, 12, 13, 14, 15, 16
_SYSCALL_INSTRUCTION = b"\x0f\x05"


def seize(tid: int) -> bool:
    """Trace a thread and ask it to stop, without waiting. Return whether that was possible."""
    with suppress(OSError):
        _request(_SEIZE, tid)
        _request(_INTERRUPT, tid)
        return True
    return False


def state(pid: int, tid: int) -> bytes:
    """Return a thread's state as /proc shows it, such as b"R", or b"" if it is gone."""
    return processes.read(f"/proc/{pid}/task/{tid}/stat").rpartition(b") ")[2][:1]


def stop(pid: int) -> list[int]:
    """Stop all threads of a process until the calling thread exits, and return their tids."""
    seen: set[int] = set()
    stopped = []
    # A thread may start another before it stops.
    while new := set(map(int, processes.listing(f"/proc/{pid}/task"))) - seen:
        seen |= new
        for tid in sorted(new):
            if seize(tid):
                with suppress(ProcessLookupError):
                    _await_interrupt(tid)
                    stopped.append(tid)
            elif state(pid, tid) not in (b"", b"Z", b"X"):
                raise PermissionError(f"thread {tid} can't be traced.")
    return stopped


@contextmanager
def borrowed(pid: int, stopped: Iterable[int]) -> Iterator[Callable[[int, int, int, int], int]]:
    """Yield a function that makes a system call in one of a process's stopped threads.

    It takes the call's number and three arguments, and returns the result or a negative errno.
    Signals to the caller wait until the thread is as it was. If SIGKILL ends the caller before
    that, the process is killed too, because it would otherwise run on with the wrong registers.
    """
    tid, saved = _in_system_call(pid, stopped)
    options = _O_TRACESYSGOOD | _O_EXITKILL
    if b"\nSeccomp:\t0" not in processes.read(f"/proc/{pid}/task/{tid}/status"):
        options |= _O_SUSPEND_SECCOMP  # The filter might kill the process for our call.

    def call(number: int, first: int, second: int, third: int) -> int:
        registers = _Registers(*saved)
        registers[_RIP] -= len(_SYSCALL_INSTRUCTION)
        registers[_ORIG_RAX] = -1  # The kernel must not restart the thread's own call yet.
        registers[_RAX], registers[_RDI] = number, first
        registers[_RSI], registers[_RDX] = second, third
        _request(_SETREGS, tid, 0, ctypes.addressof(registers))
        for _ in ("entry", "exit"):
            _run_to_system_call(tid)
        _request(_GETREGS, tid, 0, ctypes.addressof(registers))
        return int(registers[_RAX])

    mask, full = ctypes.c_int64(), ctypes.c_int64(-1)
    with ExitStack() as undo:
        ours = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        undo.callback(signal.pthread_sigmask, signal.SIG_SETMASK, ours)
        _request(_SETOPTIONS, tid, 0, options)
        undo.callback(_request, _SETOPTIONS, tid)
        _request(_GETSIGMASK, tid, 8, ctypes.addressof(mask))
        _request(_SETSIGMASK, tid, 8, ctypes.addressof(full))
        undo.callback(_request, _SETSIGMASK, tid, 8, ctypes.addressof(mask))
        undo.callback(_request, _SETREGS, tid, 0, ctypes.addressof(saved))
        # The kernel restarts an interrupted call only on its way out of this kind of stop.
        undo.callback(_interrupt_again, tid)
        yield call


def _in_system_call(pid: int, stopped: Iterable[int]) -> tuple[int, "ctypes.Array[ctypes.c_int64]"]:
    """Return a thread that has stopped in a system call, and its registers.

    Such a thread has a `syscall` instruction to reuse, and can't be in a restartable sequence.
    """
    size = len(_SYSCALL_INSTRUCTION)
    with open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
        for tid in stopped:
            _request(_GETREGS, tid, 0, ctypes.addressof(registers := _Registers()))
            if (
                registers[_ORIG_RAX] >= 0
                and os.pread(memory.fileno(), size, registers[_RIP] - size) == _SYSCALL_INSTRUCTION
            ):
                return tid, registers
    raise OSError("none of its threads is in a system call.")


def _run_to_system_call(tid: int) -> None:
    """Run a thread whose signals are blocked until it enters or leaves a system call."""
    _request(_SYSCALL, tid)
    while (code := _wait(tid)) != _SYSCALL_STOP:
        if code >> 8 == _EVENT_STOP:
            _request(_SYSCALL, tid)
        elif code == signal.SIGSTOP:  # This can't be blocked. It takes effect on the release.
            _request(_SYSCALL, tid, 0, code)
        else:
            raise OSError(f"thread {tid} got signal {code} instead of making a system call.")


def _interrupt_again(tid: int) -> None:
    _request(_INTERRUPT, tid)
    _request(_CONT, tid)
    _await_interrupt(tid)


def _await_interrupt(tid: int) -> None:
    """Wait until an interrupted thread has stopped, and pass on the signals that come first."""
    while (code := _wait(tid)) >> 8 != _EVENT_STOP:
        _request(_INTERRUPT, tid)  # The stop for the signal has used up the last request.
        _request(_CONT, tid, 0, code)


def _wait(tid: int) -> int:
    """Wait for a thread's next stop, and return its signal, with any event in the second byte."""
    # The death of a main thread is reported only once the other threads have been reaped.
    while (found := os.waitpid(-1, _WALL))[0] != tid:
        pass
    if not os.WIFSTOPPED(found[1]):
        raise ProcessLookupError(f"thread {tid} has ended.")
    return found[1] >> 8


def _request(request: int, tid: int, address: int = 0, data: int = 0) -> None:
    if libc.ptrace(*map(ctypes.c_long, (request, tid, address, data))):
        number = ctypes.get_errno()
        raise OSError(number, f"ptrace: {os.strerror(number)}")
