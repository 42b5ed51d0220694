"""Hooks of the workload and of the host, around real checkpoints and restores."""

import json
import subprocess
import sys
import textwrap

import pytest

MODEL = """
    import os, time
    from snapfs import app

    def step(name):
        with open("events", "a") as events:
            print(name, file=events)
        if os.path.exists("fail-" + name):
            os.remove("fail-" + name)
            raise ValueError("no database")
        if os.path.exists("hang-" + name):
            time.sleep(999)

    class Model:
        @app.before_snapshot
        def close(self): step("before_snapshot")

        @app.after_restore
        def connect(self): step("after_restore")

        @app.method
        def who(self): return app.replica_id(), os.environ.get("WHO")

    if __name__ == "__main__":
        model = Model()
        step("up")
        time.sleep(999)
"""
# This hook logs its event, its state, and whether the replica's port is open. It fails once if the
# file `fail-EVENT` exists.
HOST_HOOK = """
    import json, os, socket, sys
    state = json.load(sys.stdin)
    with open("events", "a") as events, open("states", "a") as states:
        print(state["hook"], file=events)
        if os.path.exists("port"):
            state["open"] = not socket.socket().connect_ex(("127.0.0.1", int(open("port").read())))
        print(json.dumps(state), file=states)
    if os.path.exists("fail-" + state["hook"]):
        os.remove("fail-" + state["hook"])
        sys.exit("no route")
"""
EVENTS = "pre-checkpoint", "post-checkpoint", "pre-restore", "post-restore", "post-stop"


@pytest.fixture(autouse=True)
def events(client, write, tmp_path, monkeypatch):
    """Set up all hooks. Return a function that gives the events since it was last called."""
    write("model.py", MODEL)
    write("hook.py", f"import os; os.chdir({str(tmp_path)!r})\n" + textwrap.dedent(HOST_HOOK))
    hook = json.dumps([sys.executable, "-IS", str(tmp_path / "hook.py")])
    write("config.toml", "[hooks]\n" + "".join(f"{event} = {hook}\n" for event in EVENTS))
    monkeypatch.setenv("SNAPFS_CONFIG", str(tmp_path / "config.toml"))

    def events():
        path = tmp_path / "events"
        found = path.read_text().split()
        path.write_text("")
        return found

    write("events", "")
    return events


def states(folder):
    rows = map(json.loads, (folder / "states").read_text().splitlines())
    return {row["hook"]: row for row in rows}


def test_checkpoint_and_restore_run_all_hooks_in_order(
    cli, command, events, write, until, client, tmp_path
):
    null = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
    with subprocess.Popen([sys.executable, "model.py"], start_new_session=True, **null) as program:
        try:
            until((tmp_path / "events").read_text)
            assert events() == ["up"]
            write("fail-before_snapshot", "")
            failed = command("checkpoint", "model", "--pid", program.pid, status=1)
            assert "in close" in failed.stderr and "ValueError: no database" in failed.stderr
            assert events() == ["pre-checkpoint", "before_snapshot", "after_restore"]
            assert client.ls() == []
            stored = cli.json("checkpoint", "model", "--pid", program.pid)
        finally:
            program.kill()
    assert events() == ["pre-checkpoint", "before_snapshot", "post-checkpoint"]

    write("fail-after_restore", "")
    assert "no database" in command("restore", "model", "--detach", status=1).stderr
    assert (events(), client.ps()) == (["pre-restore", "after_restore", "post-stop"], [])

    started = cli.json("restore", "model", "--detach")
    cli("stop", started["replica"])
    assert events() == ["pre-restore", "after_restore", "post-restore", "post-stop"]
    seen = states(tmp_path)
    assert (seen["post-checkpoint"]["pid"], seen["post-checkpoint"]["id"]) == (program.pid, None)
    assert {seen[event]["snapshot"] for event in EVENTS[1:]} == {stored["id"]}
    assert [seen["post-restore"][key] for key in ("id", "pid")] == [
        started["replica"],
        started["pid"],
    ]
    assert seen["post-stop"]["exit_status"] == 143


@pytest.mark.parametrize(
    ("trouble", "cause"),
    [
        ("fail-pre-checkpoint", "no route"),
        ("fail-before_snapshot", "ValueError: no database"),
        ("hang-before_snapshot", "time.sleep(999)"),
        ("fail-after_restore", "ValueError: no database"),
        ("fail-post-checkpoint", "no route"),
    ],
)
def test_a_hook_that_fails_ends_a_cold_start_and_publishes_nothing(
    serve, write, client, events, trouble, cause
):
    write(trouble, "")
    if trouble.startswith("hang"):
        write("model.py", MODEL.replace("before_snapshot\n", "before_snapshot(deadline=1)\n"))
    assert cause in serve("model.py:Model", status=1).stderr
    assert events()[-2:] == [trouble[5:], "post-stop"]
    assert client.ps() == client.ls() == []


def test_no_request_gets_in_before_the_hosts_hook_and_its_failure_means_a_cold_start(
    serve, cli, write, events, free_port, tmp_path
):
    serve("model.py:Model")
    assert events() == ["pre-checkpoint", "before_snapshot", "after_restore", "post-checkpoint"]
    write("port", str(port := free_port()))
    write("fail-post-restore", "")
    second = serve("model.py:Model", "--port", port)
    assert not second["restored"] and "no route" in second.stderr
    assert events()[:4] == ["pre-restore", "after_restore", "post-restore", "post-stop"]
    seen = states(tmp_path)
    assert (seen["post-restore"]["open"], seen["post-checkpoint"]["open"]) == (False, True)


def test_a_restore_that_is_stopped_does_not_start_cold(cli, client, write, until):
    job = "from snapfs import app; import model; m = model.Model(); app.ready()"
    words = "run", "job", "--detach", "--", sys.executable, "-c", job
    cli(*words)
    write("hang-after_restore", "")
    with subprocess.Popen([*cli.command, *words], stderr=subprocess.PIPE, text=True) as process:
        (row,) = until(lambda: [row for row in client.ps() if row["restored"] and row["id"]])
        client.stop(row["replica"])
        assert "it was stopped" in process.stderr.read()
    assert process.returncode == 1


def test_a_served_replica_can_be_checkpointed_and_restored_by_hand(serve, cli, free_port):
    served = serve("model.py:Model", "--env", "WHO=first")
    cli("checkpoint", "later", "--container", served["replica"], "--leave-running")
    assert served.call("who") == [served["replica"], "first"]
    served.port = free_port()
    copy = cli.json("restore", "later", "--detach", "--env", f"SNAPFS_PORT={served.port}")
    assert served.call("who") == [copy["replica"], None]
