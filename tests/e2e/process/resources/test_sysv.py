"""System V shared memory, semaphores and message queues."""

import os
import subprocess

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
