import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from snapfs.restore.linux.namespaces import Namespaces


def test_a_child_that_is_just_starting_is_reaped_and_none_starts_later(monkeypatch):
    forked, popen = threading.Event(), subprocess.Popen

    def slowly(command, **options):
        child = popen(command, **options)
        forked.set()
        time.sleep(0.2)
        return child

    monkeypatch.setattr(subprocess, "Popen", slowly)
    inside = Namespaces()
    with ThreadPoolExecutor(1) as pool:
        starting = pool.submit(inside.spawn, ["true"])
        assert forked.wait(30)
        inside.reap()
    assert starting.result().returncode == 0
    with pytest.raises(ProcessLookupError):
        inside.spawn(["true"])
