"""File locks that a replica takes again, and that another process may hold by then."""

import fcntl
import re
import signal
import struct

import pytest

from snapfs.restore.criu import program as criu

# Each takes a lock on `file`. `kind` is F_RDLCK or F_WRLCK.
LOCKS = {
    "flock": "fcntl.flock(file, fcntl.LOCK_EX if kind == fcntl.F_WRLCK else fcntl.LOCK_SH)",
    "posix": "fcntl.fcntl(file, fcntl.F_SETLK, struct.pack('hhqqi4x', kind, 0, 10, 5, 0))",
    "ofd": "fcntl.fcntl(file, 37, struct.pack('hhqqi4x', kind, 0, 10, 5, 0))",
    "lease": "fcntl.fcntl(file, fcntl.F_SETLEASE, kind)",
}


def taking(name, kind):
    mode = "r" if kind == fcntl.F_RDLCK else "r+"
    return f"file, kind = open('data.lock', {mode!r}), {kind}; {LOCKS[name]}"


def take(name, file, kind):
    exec(LOCKS[name], {"fcntl": fcntl, "struct": struct, "file": file, "kind": kind})


@pytest.fixture
def path(puppets):
    (path := puppets.folder / "data.lock").touch()
    before = signal.signal(signal.SIGIO, signal.SIG_IGN)  # A lease's holder gets this signal.
    yield path
    signal.signal(signal.SIGIO, before)


def refused(puppets, path, **options):
    said = puppets.cli.fails("restore", "it", "--detach", status=None, **options)
    return re.search(rf"{path} is (locked by|open in) another process.* Stop what holds", said)


@pytest.mark.parametrize("way", ["pid", "runc"])
@pytest.mark.parametrize("name", LOCKS)
def test_a_lock_that_another_process_holds_is_named(puppets, path, name):
    puppets.stored(taking(name, fcntl.F_WRLCK))
    with open(path) as file:
        take(name, file, fcntl.F_RDLCK)
        assert refused(puppets, path)
    assert puppets.ask(puppets.restore(), "kind") == fcntl.F_WRLCK


@pytest.mark.parametrize("name", LOCKS)
def test_shared_locks_are_shared(puppets, path, name):
    puppets.stored(taking(name, fcntl.F_RDLCK))
    with open(path) as file:
        take(name, file, fcntl.F_RDLCK)
        for pid in (puppets.restore(), puppets.restore()):
            with open(f"/proc/{pid}/fdinfo/{puppets.ask(pid, 'file.fileno()')}") as info:
                assert " READ " in info.read()


def test_a_lock_on_another_range_or_another_file_is_no_conflict(puppets, path):
    deleted = "old = open('old', 'w'); fcntl.flock(old, fcntl.LOCK_EX); os.unlink('old')"
    puppets.stored(f"{taking('posix', fcntl.F_WRLCK)}; {deleted}")
    with open(path, "r+") as file, open(puppets.folder / "old", "w") as new:
        fcntl.lockf(file, fcntl.LOCK_EX, 10)
        fcntl.flock(new, fcntl.LOCK_EX)
        assert puppets.restore()


@pytest.mark.parametrize("way", ["pid", "runc"])
@pytest.mark.parametrize("name", ["flock", "posix", "ofd"])
def test_a_lock_that_is_taken_after_the_check_is_named(puppets, path, name, tmp_path):
    puppets.stored(taking(name, fcntl.F_WRLCK))
    # CRIU's wrapper has another puppet take the lock, and only then runs CRIU.
    (puppets.folder / "ready").rmdir()
    puppets.way = "pid"
    fifo = "os.mkfifo('go'), os.mkfifo('taken'), os.mkdir('ready'), open('go').read()"
    puppets.start(
        f"{fifo}; {taking(name, fcntl.F_WRLCK)}; open('taken', 'w').close(); libc.pause()"
    )
    once = f"cd {puppets.folder}; mkdir once 2>/dev/null && echo >go && cat taken"
    (wrapper := tmp_path / "criu").write_text(f'#!/bin/sh\n({once})\nexec {criu.find()} "$@"')
    wrapper.chmod(0o755)
    assert refused(puppets, path, env={"SNAPFS_CRIU": str(wrapper)})
