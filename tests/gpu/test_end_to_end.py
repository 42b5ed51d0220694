"""GPU workloads through the command line, CRIU and the pager: on the fake driver and a real one."""

import os
import signal
import subprocess
from pathlib import Path

import pytest

from tests.gpu.scenario import on_both, refused, restore, stop_replicas  # noqa: F401


@pytest.fixture
def saved(cli, worker):
    """The answers of a workload whose snapshot is called "model"."""
    weights = worker.weights()
    cli("checkpoint", "model", "--pid", worker.start(weights))
    return worker.expected(weights)


@on_both
def test_a_tree_runs_on_and_comes_back_as_two_replicas_at_once(cli, worker):
    weights = [worker.weights(1, size=24 << 20), worker.weights(2)]
    answers = worker.expected(*weights)
    pid = worker.start(*weights)
    cli("checkpoint", "model", "--pid", pid, "--leave-running")
    assert worker.ask(pid) == answers

    replicas = [restore(cli, env={"SNAPFS_GPU_FILLERS": "3"}), restore(cli, "--eager")]
    for replica in replicas:
        assert worker.ask(replica["pid"]) == answers


@on_both
def test_a_replica_is_checkpointed_in_turn(cli, worker, saved):
    cli("checkpoint", "model", "--container", restore(cli)["replica"])
    assert worker.ask(restore(cli)["pid"]) == saved


@on_both
def test_a_forked_child_is_named_and_the_workload_runs_on(cli, worker):
    weights = worker.weights()
    pid = worker.start(weights, flaws=["fork"])
    assert "was forked" in cli.fails("checkpoint", "model", "--pid", pid)
    assert worker.ask(pid) == worker.expected(weights)


def test_state_is_stored_once_and_fetched_once(cli, worker, link):
    weights, variant = worker.weights(size=48 << 20), worker.folder / "variant"
    variant.write_bytes(
        weights.read_bytes()[: -4 << 20] + worker.weights(1).read_bytes()[-4 << 20 :]
    )
    file = cli.json("publish", "weights", weights)["uploaded_bytes"]
    assert file < 0.7 * (48 << 20)
    # The bound leaves room for Python's own heap, which adds a few MiB to each snapshot.
    for path in (weights, variant):
        added = cli.json("checkpoint", "model", "--pid", worker.start(path))["uploaded_bytes"]
        assert added < 0.25 * file

    link.reset()
    replica = restore(cli, env={"SNAPFS_CACHE_SIZE": "0", "SNAPFS_GPU_FILLERS": "2"})
    assert file < link.counters().fetched_bytes < 1.3 * file
    assert worker.ask(replica["pid"]) == worker.expected(variant)


def test_a_worker_that_does_not_fit_is_refused_before_any_download(cli, worker, link, saved):
    cli("stop", restore(cli, "--record", "--ready", "exec:true")["replica"], "--grace", "0s")
    assert cli.json("prefetch", "model", "--hot")["bytes"] > 64 << 10
    for gpus, driver, words in [
        ([{"model": "A100"}], "580.95.05", ["1 x NVIDIA H100", "1 x NVIDIA A100"]),
        ([{}], "580.1", ["driver 580.95.05", "has 580.1"]),
        ([{"free": 1 << 20}], "580.95.05", ["9 MiB of free video memory", "has 1 MiB"]),
    ]:
        worker.install(*gpus, driver=driver)
        link.reset()
        message = refused(cli, env={"SNAPFS_CACHE": str(worker.folder / "empty")})
        assert all(word in message for word in words), message
        assert link.counters().fetched_bytes < 64 << 10
    (worker.folder / "gpus").unlink()
    assert "needs 1 x NVIDIA H100 with driver 580.95.05" in refused(cli)


def test_a_replica_moves_to_another_gpu_of_its_model(cli, worker, saved):
    worker.install({"id": 2}, {"id": 3}, {"id": 4})
    replica = restore(cli, env={"CUDA_VISIBLE_DEVICES": "1"})
    assert worker.ask(replica["pid"]) == worker.expected(worker.weights(), gpu=3)


def test_a_replica_moves_within_and_between_workers_with_several_gpus(cli, worker):
    worker.install({}, {}, {"model": "L4"})
    cli("checkpoint", "model", "--pid", worker.start(weights := worker.weights()))
    replica = restore(cli, env={"CUDA_VISIBLE_DEVICES": "1"})
    assert worker.ask(replica["pid"]) == worker.expected(weights, gpu=2)
    cli("stop", replica["replica"], "--grace", "0s")

    worker.install({"id": 4}, {"id": 5})
    assert "taken with 2 x NVIDIA H100 and 1 x NVIDIA L4 in reach" in refused(cli)
    worker.install({"id": 4, "model": "L4"}, {"id": 5, "free": 0}, {"id": 6})
    assert worker.ask(restore(cli)["pid"]) == worker.expected(weights, gpu=6)


def test_a_containers_checks_moves_and_nodes_follow_one_choice(cli, worker, container):
    (python, env), weights = container, worker.weights()
    command = *python, Path(__file__).with_name("workload.py"), worker.folder / "answers", weights

    def check(replica, node, gpu):
        assert [path.name for path in Path(f"/proc/{replica['pid']}/root/dev").glob("nvidia*")] == [
            node
        ]
        assert worker.wait_for(lambda: worker.ask(replica["pid"])) == worker.expected(
            weights, gpu=gpu
        )
        cli("checkpoint", "model", "--container", replica["replica"])

    worker.install({}, {}, {})
    check(cli.json("run", "model", *command, env=env), "nvidia7", 1)
    check(restore(cli, "--gpus=nvidia.com/gpu=card5", env=env), "nvidia5", 3)
    worker.install({"id": 4, "minor": 6})
    assert "with --gpus nvidia.com/gpu=card5, the snapshot needs" in refused(cli, env=env)
    check(restore(cli, "--gpus=GPU-0000", env=env), "nvidia6", 4)


def test_a_restore_that_fails_or_hangs_leaves_nothing(cli, worker, saved):
    for verb in ("state", "restore", "unlock"):
        worker.inject(verb, "999")
        assert "CUDA_ERROR_UNKNOWN" in refused(cli)
    worker.inject("state", "3")
    assert "CUDA_ERROR_NOT_INITIALIZED" in refused(cli)
    # The same deadline applies to every driver call. On a busy machine an earlier call may exceed
    # it, so the assertion names no call.
    worker.inject("restore", "hang")
    assert "did not return in 2 s" in refused(cli, env={"SNAPFS_GPU_DEADLINE": "2s"})


def test_a_driver_error_is_reported_though_the_pager_finds_the_process_gone(
    cli, worker, saved, tmp_path
):
    # Placing starts once the process has been killed, and fails before the supervisor goes on.
    (tmp_path / "sitecustomize.py").write_text(
        "import threading, time\n"
        "from snapfs.gpu import checkpoint\n"
        "from snapfs.restore.pager import gpustate\n"
        "kill, place, gone = checkpoint.kill, gpustate.place, threading.Event()\n"
        "checkpoint.kill = lambda pids: (kill(pids), time.sleep(1), gone.set(), time.sleep(1))\n"
        "gpustate.place = lambda *given: (gone.wait(), place(*given))\n"
    )
    worker.inject("state", "999")
    assert "CUDA_ERROR_UNKNOWN" in refused(cli, env={"PYTHONPATH": str(tmp_path)})


def test_a_process_that_is_killed_while_its_state_is_placed_fails_the_restore(
    cli, worker, saved, tmp_path
):
    # The process is killed in place of the driver's restore call, and only then is it filled.
    (tmp_path / "sitecustomize.py").write_text(
        "import threading, time\n"
        "from snapfs.gpu import checkpoint\n"
        "from snapfs.restore.pager import gpustate\n"
        "place, gone = gpustate.place, threading.Event()\n"
        "def restore(driver, pid, *_): checkpoint.kill([pid]); time.sleep(1); gone.set()\n"
        "checkpoint._restore = restore\n"
        "gpustate.place = lambda *given: (gone.wait(), place(*given))\n"
    )
    message = refused(cli, env={"PYTHONPATH": str(tmp_path)})
    assert "ended before its GPU state was restored" in message


def test_workers_place_the_state_themselves(cli, worker, saved, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "from snapfs.reader.fetcher import Fetcher\n"
        "from snapfs.reader.snapshot import File\n"
        "Fetcher.expect = lambda self, _: self.workers.start(wait=True)\n"
        "read = File.read\n"
        "File.read = lambda *given: 1 / 0 if 'gpu' in given else read(*given)\n"
    )
    replica = restore(cli, env={"SNAPFS_GPU_FILLERS": "2", "PYTHONPATH": str(tmp_path)})
    assert worker.ask(replica["pid"]) == saved


def test_stopped_workers_do_not_hold_up_the_restore(cli, worker, saved, tmp_path):
    # Workers start for any size, and their fork server stops as it loads numpy.
    stop = (
        "import os, signal, sys\n"
        "if 'workers' in sys.argv[0]: os.kill(os.getpid(), signal.SIGSTOP)\n"
        "sys.path.remove(os.path.dirname(__file__)); del sys.modules['numpy']; import numpy"
    )
    (tmp_path / "numpy.py").write_text(stop)
    (tmp_path / "sitecustomize.py").write_text(
        "import snapfs.reader.fetcher as fetcher; fetcher.WORKERS_FROM = 0"
    )
    replica = restore(cli, env={"SNAPFS_GPU_FILLERS": "2", "PYTHONPATH": str(tmp_path)})
    assert worker.ask(replica["pid"]) == saved


def test_damaged_state_never_reaches_a_running_workload(cli, worker, home):
    weights = worker.weights()
    cli("publish", "weights", weights)
    pack = max((home / "store/packs").iterdir(), key=lambda path: path.stat().st_size)
    cli("checkpoint", "model", "--pid", worker.start(weights))
    with pack.open("r+b") as file:
        file.seek(pack.stat().st_size // 2)
        file.write(b"damage")
    assert "can't fetch the GPU state" in refused(cli)


def test_a_checkpoint_that_fails_at_any_step_lets_the_workload_run_on(cli, worker, home):
    weights = worker.weights()
    pid = worker.start(weights)
    for verb in ("lock", "checkpoint"):
        worker.inject(verb, "999")
        assert f"can't {verb} process {pid}" in cli.fails("checkpoint", "model", "--pid", pid)
    assert "SNAPFS_CRIU" in cli.fails("checkpoint", "model", "--pid", pid, env={"SNAPFS_CRIU": "/"})
    (home / "store").mkdir(exist_ok=True)
    (home / "store/packs").symlink_to("/dev/null")
    assert "store" in cli.fails("checkpoint", "model", "--pid", pid)
    assert worker.ask(pid) == worker.expected(weights)


def test_a_workload_that_cannot_run_on_is_ended_with_the_reason(cli, worker):
    pid = worker.start(worker.weights())
    worker.inject("restore", "2")
    message = cli.fails("checkpoint", "model", "--pid", pid, "--leave-running")
    assert "the workload was ended" in message
    assert worker.ended(pid)


def test_a_checkpoint_that_is_killed_lets_the_workload_run_on(cli, worker, link):
    weights = worker.weights()
    pid = worker.start(weights)
    link.shape(total_rate=100_000)
    with subprocess.Popen([*cli.command, "checkpoint", "model", "--pid", str(pid)]) as checkpoint:
        worker.wait_for(lambda: "TracerPid:\t0" not in Path(f"/proc/{pid}/status").read_text())
        checkpoint.send_signal(signal.SIGKILL)
    assert worker.ask(pid) == worker.expected(weights)


@pytest.mark.parametrize("verb", ["checkpoint", "restore"])
def test_an_interrupt_waits_for_the_driver_and_the_workload_runs_on(cli, worker, verb):
    weights = worker.weights()
    pid = worker.start(weights)
    worker.inject(verb, "late")
    command = [*cli.command, "checkpoint", "model", "--pid", str(pid), "--leave-running"]
    with subprocess.Popen(command) as checkpoint:
        worker.wait_for(lambda: not (worker.folder / "faults" / verb).exists())
        checkpoint.terminate()
        worker.inject("over")
    assert checkpoint.returncode == 128 + signal.SIGTERM
    assert worker.ask(pid) == worker.expected(weights)


def test_a_stored_workload_is_ended_even_if_criu_is_killed(cli, worker, link):
    pid = worker.start(worker.weights())
    link.shape(total_rate=100_000)
    with subprocess.Popen([*cli.command, "checkpoint", "model", "--pid", str(pid)]) as checkpoint:
        worker.wait_for(lambda: link.counters().uploaded_bytes > 50_000)
        tracer = Path(f"/proc/{pid}/status").read_text().split("TracerPid:")[1].split()[0]
        assert int(tracer) in worker.tree(checkpoint.pid)
        os.kill(int(tracer), signal.SIGKILL)
        link.shape()
    assert checkpoint.returncode == 0
    assert worker.ended(pid)
