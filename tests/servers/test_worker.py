"""The workers of these tests are really apart, and leave nothing behind."""

from pathlib import Path

import psutil
import pytest

from tests.servers.worker import STORE, Worker

FOLDERS = '"$HOME" "$TMPDIR" /tmp /var/tmp /var/log /dev/shm "$PWD"'


def test_workers_share_only_the_store(workers):
    first, second = workers()
    script = f'for folder in {FOLDERS} {STORE}; do touch "$folder/left"; echo "$folder/left"; done'
    paths = first.run("sh", "-ec", script).stdout.split()
    existing = 'for path; do [ ! -e "$path" ] || echo "$path"; done'
    assert second.run("sh", "-ec", existing, "sh", *paths).stdout.split() == [f"{STORE}/left"]
    assert not any(Path(path).exists() for path in paths)
    for worker in (first, second):
        assert worker.run("hostname").stdout.split() == [worker.name]
        addresses = worker.run("ip", "-4", "-brief", "address", "show", "scope", "global").stdout
        assert addresses.split()[2:] == [f"{worker.address}/24"]


def test_a_failure_ends_every_process_of_a_worker(app, home, tmp_path):
    before = set(psutil.Process().children(recursive=True))
    worker = Worker("first", "192.0.2.1", tmp_path / "disk", app, home)
    with pytest.raises(AssertionError, match="On the worker first"), worker:
        worker.run("sh", "-c", "setsid sleep infinity >/dev/null 2>&1 &")
        started = set(psutil.Process().children(recursive=True)) - before
        worker.run("false")
    assert len(started) == 3  # They are unshare, the worker's first process and the daemon.
    assert not any(process.is_running() for process in started)
