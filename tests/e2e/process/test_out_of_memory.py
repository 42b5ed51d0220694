"""Replicas in a cgroup that is too small for them, under the kernel's real out-of-memory killer."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from snapfs import settings
from snapfs.format.ref import Ref
from snapfs.replicas import components
from snapfs.replicas.external import checkpoint
from snapfs.restore import registry
from snapfs.restore.linux import memory
from snapfs.restore.step import Step
from tests.cgroups import limited
from tests.e2e.process.workloads import until

LIMIT = 150
FOR_MEMORY = "killed by the kernel for lack of memory"
UNCHECKED = {"SNAPFS_MEMORY_CHECK": "off"}
# This workload holds argv[1] MiB, shared among argv[2] processes. SIGUSR1 makes it allocate memory
# without limit, and SIGUSR2 makes a child do so.
HOLDER = """
import os, signal, sys, time
def grow(*_):
    hoard = []
    while True:
        hoard.append(b"x" * (1 << 20))
signal.signal(signal.SIGUSR1, grow)
signal.signal(signal.SIGUSR2, lambda *_: os.fork() or time.sleep(0.5) or grow())
held = b"x" * (int(sys.argv[1]) << 20)
if all(os.fork() for _ in range(int(sys.argv[2]) - 1)):
    print(flush=True)
time.sleep(600)
"""


@pytest.fixture
def cramped(cli):
    with limited(cli, LIMIT) as cramped:
        yield cramped


@pytest.fixture
def holder(spawn):
    def holder(mebibytes, processes=1):
        child = spawn(sys.executable, "-Sc", HOLDER, mebibytes, processes, stdout=subprocess.PIPE)
        child.stdout.readline()
        return child.pid

    return holder


def starve(pid, victim=None, number=signal.SIGUSR1):
    """Make a holder grow until the OOM killer ends `victim`, which by default is the holder."""
    Path(f"/proc/{victim or pid}/oom_score_adj").write_text("1000")
    os.kill(pid, number)


def row(client, started):
    return next(row for row in client.ps() if row["replica"] == started["replica"])


def ended(client, started):
    until(lambda: row(client, started)["state"] != "running")
    return row(client, started)


def test_a_snapshot_over_the_cgroups_limit_is_refused_or_its_end_explained(client, cramped, holder):
    client.checkpoint("large", pid=holder(LIMIT + 20))
    assert "the limit of the cgroup /" in cramped.fails("restore", "large", "--detach")
    assert FOR_MEMORY in cramped.fails("restore", "large", "--detach", "--eager", env=UNCHECKED)


def test_pages_that_a_family_shares_count_once(client, cramped, holder):
    class AsBefore(Step):
        def describe(self, dump):
            assert 30 << 20 < dump.description.host.resident < 60 << 20
            dump.description.host.resident = None

    pid = holder(30, processes=6)
    client.checkpoint("new", pid=pid, leave_running=True)
    steps = [AsBefore(), *components.steps(settings.load())]
    checkpoint(settings.load(), Ref.parse("old"), pid=pid, steps=steps)
    for ref in ("new", "old"):
        assert client.inspect(ref)["needs"]["memory"] > LIMIT << 20
        # --gpus makes the start fail just after the memory check, before any memory is restored.
        assert "is no container" in cramped.fails("restore", ref, "--detach", "--gpus=all")


def test_only_the_replica_that_the_kernel_killed_blames_memory(cli, client, cramped, holder):
    client.checkpoint("small", pid=holder(1))
    hungry, parent, bystander = (cramped.json("restore", "small", "--detach") for _ in range(3))
    starve(hungry["pid"])
    found = ended(client, hungry)
    assert (found["state"], found["status"], found["oom_kills"]) == ("exited", 137, 1)
    assert found["reason"] == f"it was {FOR_MEMORY}"
    assert f"exited with 137: it was {FOR_MEMORY}" in cli("ps").stdout
    assert FOR_MEMORY in cli("logs", hungry["replica"]).stdout

    starve(parent["pid"], number=signal.SIGUSR2)
    until(lambda: row(client, parent)["oom_kills"] == 1)
    assert "running: the kernel killed 1 of its processes for lack of memory" in cli("ps").stdout
    assert FOR_MEMORY in cli("logs", parent["replica"]).stdout

    until(lambda: b"".join(client.logs(bystander["replica"])).count(b"another program's") == 2)
    os.kill(bystander["pid"], signal.SIGKILL)
    found = ended(client, bystander)
    assert (found["status"], found["reason"], found["oom_kills"]) == (137, None, 0)


@pytest.mark.parametrize(
    ("victim", "status"), [("workload", 137), ("guard", 125), ("supervisor", 125)]
)
def test_the_foreground_is_told_who_ran_out_of_memory(
    client, cramped, holder, spawn, home, victim, status
):
    client.checkpoint("small", pid=holder(1))
    run = spawn(*cramped.command, "restore", "small", stderr=subprocess.PIPE, text=True)
    assert "restored" in run.stderr.readline()
    until(lambda: client.ps()[0]["filled_bytes"] == client.ps()[0]["lazy_bytes"])
    (entry,) = registry.every(str(home / "state"))
    # While the dying workload's memory is still charged, the kernel could kill the command too.
    Path(memory.own_cgroup("/proc").folders[0], "cgroup.procs").write_text(str(run.pid))
    starve(entry.pid, None if victim == "workload" else getattr(entry, victim)[0])
    errors = run.stderr.read()
    assert run.wait() == status
    assert f"{'replica' if victim == 'workload' else victim} was {FOR_MEMORY}. Raise" in errors
    # A foreground replica's registry entry remains only if its supervisor was killed.
    if victim == "supervisor":
        assert client.ps()[0]["reason"] == f"its supervisor was {FOR_MEMORY}"
        assert FOR_MEMORY.encode() in b"".join(client.logs("small"))


def test_a_later_kill_for_memory_does_not_change_why_a_supervisor_died(client, cramped, holder):
    client.checkpoint("small", pid=holder(1))
    first, second = (cramped.json("restore", "small", "--detach") for _ in range(2))
    os.kill(first["supervisor_pid"], signal.SIGKILL)
    until(lambda: b"its supervisor was killed" in b"".join(client.logs(first["replica"])))
    starve(second["pid"])
    assert FOR_MEMORY in ended(client, second)["reason"]
    assert row(client, first)["reason"] == "its supervisor was killed"


def test_a_cold_start_that_runs_out_of_memory_says_so(cramped):
    command = sys.executable, "-Sc", f"import time; time.sleep(0.3); b'x' * ({2 * LIMIT} << 20)"
    message = cramped.fails("run", "job", "--detach", "--ready=exec:false", "--", *command)
    assert f"{FOR_MEMORY} before it was ready" in message
