import json

import pytest

from snapfs.restore.linux import processes
from snapfs.restore.steps.hooks import HookError
from snapfs.restore.steps.hooks.host import HostHooks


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


def test_an_overdue_hook_is_ended():
    with pytest.raises(HookError, match="didn't finish in 1 s") as failure:
        run(["sh", "-c", "echo $$; exec sleep 99"], deadline=1)
    assert processes.started(int(str(failure.value).split()[-1])) is None
