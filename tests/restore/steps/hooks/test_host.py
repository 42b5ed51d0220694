import json
import os
import sys

import psutil
import pytest

from snapfs.restore.linux import processes
from snapfs.restore.steps.hooks import HookError, host
from snapfs.restore.steps.hooks.host import HostHooks
from tests.e2e.process.workloads import until


def run(*commands, deadline=60):
    HostHooks({"post-stop": commands}, deadline).run("post-stop", {"id": "r1"})


def test_a_hook_gets_the_state_and_its_arguments_as_written(tmp_path):
    path = tmp_path / "$(echo a); b *"
    run(["tee", str(path)])
    state = json.loads(path.read_text())
    assert (state["id"], state["hook"], state["status"]) == ("r1", "post-stop", "stopped")


def test_a_failure_shows_its_output_and_stops_the_rest(tmp_path):
    with pytest.raises(HookError, match="status 3:\nno route"):
        run(["sh", "-c", "echo no route >&2; exit 3"], ["touch", str(tmp_path / "second")])
    assert not (tmp_path / "second").exists()


def test_a_missing_program_is_named():
    with pytest.raises(HookError, match="can't start the post-stop hook /no/such"):
        run(["/no/such"])


@pytest.mark.parametrize("script", ['echo $$; exec "$@"', '"$@" & echo $!; wait'])
def test_an_overdue_hook_is_ended(script):
    # A process with much memory takes a while to exit after SIGKILL.
    large = [sys.executable, "-Sc", "import time; held = b'x' * 2**28; time.sleep(99)"]
    with pytest.raises(HookError, match="didn't finish in 1 s") as failure:
        run(["sh", "-c", script, "-", *large], deadline=1)
    assert processes.started(int(str(failure.value).split()[-1])) is None


def test_a_hook_that_outlasts_sigkill_does_not_hold_up_its_failure(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(host, "KILL_SECONDS", 0.05)
        patch.setattr(os, "killpg", lambda *_: None)
        with pytest.raises(HookError, match="didn't finish in 1 s") as failure:
            run(["sh", "-c", "echo $$; exec sleep 99"], deadline=1)
    hook = psutil.Process(int(str(failure.value).split()[-1]))
    hook.kill()
    until(lambda: not hook.is_running())  # It is still reaped, and leaves no zombie.
