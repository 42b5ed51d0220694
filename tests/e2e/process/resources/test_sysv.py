"""System V shared memory, semaphores and message queues."""

import os
import subprocess
import sys

import pytest

import snapfs
from tests.e2e.process.resources.puppets import EVERY_WAY

OBJECTS = """
    libc.shmat.restype = ctypes.c_void_p
    def attach(key):
        segment = libc.shmget(key, 1 << 20, 0o1600)
        return segment, (ctypes.c_char * 8).from_address(libc.shmat(segment, None, 0))
    (_, named), (removed, unnamed) = attach(77), attach(0)
    libc.shmctl(removed, 0, None)
    named.value, unnamed.value = b"named", b"unnamed"
    semaphore, queue = libc.semget(0, 3, 0o1600), libc.msgget(0, 0o1600)
    libc.semop(semaphore, struct.pack("Hhh", 1, 5, 0), 1)
    libc.msgsnd(queue, struct.pack("l", 1) + b"hello", 5, 0)
    def take():
        message = ctypes.create_string_buffer(16)
        libc.msgrcv(queue, message, 8, 0, 0o4000)
        found = named.value, unnamed.value, libc.semctl(semaphore, 1, 12), message[8:13]
        named.value = unnamed.value = b"changed"
        libc.semop(semaphore, struct.pack("Hhh", 1, -1, 0), 1)
        return found
    """
FRESH = b"named", b"unnamed", 5, b"hello"

# Two processes with one pid make and use an object of each kind. Only the second one lives on.
REUSED_PID = """
import ctypes, os, signal, struct, time
from snapfs.restore.runtimes import sysv

libc = ctypes.CDLL(None)
def user():
    with open("/proc/sys/kernel/ns_last_pid", "w") as file:
        file.write("99")
    if pid := os.fork():
        os.waitpid(pid, os.WUNTRACED)
        return pid
    libc.shmget(0, 4096, 0o600)
    libc.semop(libc.semget(0, 1, 0o600), struct.pack("Hhh", 0, 1, 0), 1)
    libc.msgsnd(libc.msgget(0, 0o600), struct.pack("l", 1), 0, 0)
    os.kill(os.getpid(), signal.SIGSTOP)

os.kill(first := user(), signal.SIGKILL), os.wait()
time.sleep(1.1)  # An object's times are in whole seconds.
assert user() == first
print(*sysv._own_objects([first], set()).values())
"""


def objects_of(pid):
    """Return the keys of the System V objects in a process's IPC namespace."""
    command = "nsenter", f"--ipc=/proc/{pid}/ns/ipc", "ipcs"
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    return sorted(int(line.split()[0], 16) for line in lines if line.startswith("0x"))


@EVERY_WAY
def test_each_replica_has_its_own_copy(puppets):
    original = puppets.start(OBJECTS, under=["unshare", "--ipc"])
    puppets.snapshot(original)
    for pid in (puppets.restore(), puppets.restore("--eager"), original):
        assert puppets.ask(pid, "take()") == FRESH
        assert puppets.ask(pid, "libc.shmget(77, 0, 0) >= 0")


def test_a_process_among_other_programs_takes_only_its_own_objects(puppets, cli):
    # This namespace stands for the host's: snapfs, the workload and other programs share it.
    others = 'ipcmk -M 4096 -S 2 -Q >/dev/null; exec "$@"'
    original = puppets.start(OBJECTS, under=["unshare", "--ipc", "sh", "-c", others, "-"])
    before = objects_of(original)
    enter = "nsenter", f"--ipc=/proc/{original}/ns/ipc"
    command = [*enter, *cli.command, "checkpoint", "it", f"--pid={original}", "--leave-running"]
    subprocess.run(command, check=True)
    replica = puppets.restore()
    assert len(before) == 7 and objects_of(original) == before
    assert objects_of(replica) == [0, 0, 0, 77]
    assert puppets.ask(replica, "take()") == puppets.ask(original, "take()") == FRESH
    snapfs.Client().extract("it", tree := puppets.folder / "tree")
    assert len(list(tree.glob("memory/pagemap-shmem-*"))) == 2


@pytest.mark.parametrize(("way", "setting"), [("pid", ""), ("run", "host")])
def test_a_replica_can_keep_the_hosts_namespace(puppets, monkeypatch, setting):
    monkeypatch.setenv("SNAPFS_IPC", setting)
    puppets.stored("")
    pid = puppets.restore()
    assert puppets.ask(pid, "os.readlink('/proc/self/ns/ipc')") == os.readlink("/proc/self/ns/ipc")


def test_a_wrong_setting_is_refused(cli):
    said = cli.fails("run", "it", "--", "true", env={"SNAPFS_IPC": "own"}, status=125)
    assert "Set it to private or host" in said


def test_the_objects_of_a_dead_program_with_the_same_pid_are_not_taken():
    apart = "unshare", "--ipc", "--pid", "--fork", "--mount-proc"
    said = subprocess.check_output([*apart, sys.executable, "-c", REUSED_PID], text=True)
    assert said == "{1} {1} {1}\n"


def test_a_start_in_the_hosts_namespace_has_a_snapshot_of_its_own(cli):
    def start(setting):
        words = "run", "it", "--detach", "--ready=exec:true", "--", "sleep", 999
        started = cli.json(*words, env={"SNAPFS_IPC": setting})
        is_shared = os.path.samefile(f"/proc/{started['pid']}/ns/ipc", "/proc/self/ns/ipc")
        cli("stop", started["replica"], "--grace=0")
        return started["restored"], is_shared

    starts = [start(setting) for setting in ("", "host", "private", "host")]
    assert starts == [(False, False), (False, True), (True, False), (True, True)]
