"""`app.weights()` and `app.scratch()` through the command line, CRIU and the driver."""

import hashlib
import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.request import urlopen

import psutil
import pytest

from snapfs import Client, app
from snapfs.restore.linux import processes
from snapfs.restore.steps.cuda import step
from tests.disks import small_disk
from tests.gpu.scenario import on_both, refused, restore, stop_replicas  # noqa: F401

PROGRAM = Path(__file__).with_name("blocks_workload.py")
MIB = 1 << 20


class Model:
    """The workload, and what its answers must be."""

    def __init__(self, worker):
        self.worker, self.weights = worker, worker.weights(size=32 * MIB)
        self.command = sys.executable, PROGRAM, worker.folder / "answers", self.weights
        self.digest = hashlib.sha256(self.weights.read_bytes()).hexdigest()

    def start(self, *flaws):
        return self.worker.launch([*self.command, *flaws])

    def check(self, pid, cache):
        """Check an answer, and return its count."""
        (answer,) = map(json.loads, self.worker.wait_for(lambda: self.worker.ask(pid)))
        assert (answer["weights"], answer["cache"]) == (self.digest, cache)
        return answer["count"]


@pytest.fixture
def model(worker):
    return Model(worker)


@pytest.fixture
def saved(cli, model):
    return cli.json("checkpoint", "model", "--pid", model.start())


def video(pid, access):
    """Return the GPU and the identity of each allocation that a process maps in this way."""
    maps = Path(f"/proc/{pid}/maps").read_text()
    return {found[::-1] for found in re.findall(rf" {access}-s \S+ \S+ (\d+) .*video-(\S+)", maps)}


def test_without_a_gpu_the_blocks_simply_run():
    with app.weights(shared=True), pytest.raises(KeyError), app.scratch():
        raise KeyError
    code = "import sys; from snapfs import app\nwith app.weights(), app.scratch(): print('ran')"
    without_torch = [sys.executable, "-c", "import sys; sys.modules['torch'] = None\n" + code]
    assert subprocess.check_output(without_torch, text=True) == "ran\n"


@on_both
def test_the_original_keeps_its_memory_and_replicas_get_weights_and_zeros(cli, worker, model):
    pid = model.start()
    for count in (1, 2):
        cli("checkpoint", "model", "--pid", pid, "--leave-running")
        assert model.check(pid, "ones") == count
    replicas = [restore(cli, env={"SNAPFS_GPU_FILLERS": "3"}), restore(cli, "--eager")]
    # Each has a counter of its own.
    assert [model.check(replica["pid"], "zeros") for replica in replicas * 2] == [2, 2, 3, 3]


@on_both
def test_a_replica_is_checkpointed_in_turn_while_another_shares_its_weights(cli, model, saved):
    first, second = restore(cli), restore(cli)
    assert model.check(first["pid"], "zeros") == 1
    again = cli.json("checkpoint", "model", "--container", first["replica"], "--leave-running")
    assert again["uploaded_bytes"] < saved["uploaded_bytes"] - 15 * MIB
    counts = [model.check(replica["pid"], "zeros") for replica in (first, second, restore(cli))]
    assert counts == [2, 1, 2]


@on_both
def test_a_write_to_shared_weights_fails_and_harms_no_other_replica(cli, worker, model, saved):
    writer, other = restore(cli), restore(cli)
    os.kill(writer["pid"], signal.SIGUSR2)
    assert worker.ended(writer["pid"])
    model.check(other["pid"], "zeros")


@on_both
def test_the_first_replica_of_run_shares_its_weights_with_the_next(cli, model, tmp_path):
    command = "--detach", "--ready", "app", "--", *model.command, "ready"
    first = cli.json("run", "model", *command)
    second = cli.json("run", "model", "--trace", tmp_path / "trace.json", *command)
    assert (first["restored"], second["restored"]) == (False, True), second["reason"]
    model.check(first["pid"], "ones")
    model.check(second["pid"], "zeros")
    spans = (tmp_path / "trace.json").read_text()
    assert "stream weights" in spans and "stream shared" not in spans


def test_weights_are_stored_once_and_neither_freed_memory_nor_scratch_is(cli, model):
    file = cli.json("publish", "weights", model.weights)["uploaded_bytes"]
    added = cli.json("checkpoint", "model", "--pid", model.start())["uploaded_bytes"]
    # Python's own heap adds some MiB. The freed tensors would add 20, and the weights as much.
    assert added < 0.6 * file
    shown = cli.json("inspect", "model")
    assert shown["gpu_memory"]["scratch"] == 24 * MIB
    assert 36 * MIB < shown["gpu_memory"]["shared"] < 64 * MIB
    assert shown["gpu_memory"]["weights"] == 2 * MIB
    assert 5 * MIB <= shown["gpu_memory"]["driver"] < 24 * MIB
    assert shown["needs"]["gpus"][0]["memory"] == sum(shown["gpu_memory"].values())
    assert "gpu scratch\t24.0 MiB" in cli("inspect", "model").stdout
    cli("extract", "model", model.worker.folder / "files")
    stored = b"".join(path.read_bytes() for path in (model.worker.folder / "files/gpu").iterdir())
    assert len(stored.replace(b"\0", b"")) < 32 * MIB


def test_doctor_shows_where_a_process_has_its_video_memory(cli, worker, model):
    def shown(pid):
        return [f for f in cli.json("doctor", "--pid", pid, status=None) if f["check"] == "gpu"]

    pid, plain = model.start(), worker.start(worker.weights(1))
    (worker.folder / "clients").write_text(f"0 {pid} {700 * MIB}\n0 {plain} {9 << 30}\n")
    assert "24.0 MiB of scratch" in shown(pid)[-1]["detail"]
    assert "9.0 GiB" in shown(plain)[-1]["detail"]
    assert "app.weights()" in shown(plain)[-1]["fix"]


def test_a_checkpoint_points_to_the_blocks_only_if_the_drivers_share_is_large(
    home, worker, caplog, monkeypatch
):
    monkeypatch.setattr(step, "LARGE_SHARE", 16 * MIB)
    for size in (8 * MIB, 16 * MIB):
        Client().checkpoint("model", pid=worker.start(worker.weights(size=size)))
        assert ("app.weights()" in caplog.text) == (size == 16 * MIB)


def test_replicas_that_start_together_map_one_copy_which_outlives_its_loader(cli, model, saved):
    with ThreadPoolExecutor(3) as pool:
        replicas = list(pool.map(lambda _: restore(cli), range(3)))
    copy = video(replicas[0]["pid"], "r-")
    assert copy and all(video(replica["pid"], "r-") == copy for replica in replicas)
    assert not video(replicas[0]["pid"], "rw") & video(replicas[1]["pid"], "rw")
    for replica in replicas:
        cli("stop", replica["replica"], "--grace", "0s")
        # The free video memory is enough only for a replica that shares the weights.
        model.worker.install({"free": 50 * MIB})
        if replica is replicas[1]:
            replicas.append(restore(cli))
            model.check(replicas[-1]["pid"], "zeros")
            assert video(replicas[-1]["pid"], "r-") == copy
    assert "MiB of free video memory" in cli.fails("restore", "model", "--detach")


def test_a_stopped_supervisor_costs_the_next_replica_only_a_copy(cli, model, saved):
    first = restore(cli)
    os.kill(first["supervisor_pid"], signal.SIGSTOP)
    try:
        second = restore(cli, env={"SNAPFS_STALL_SECONDS": "3"})
    finally:
        os.kill(first["supervisor_pid"], signal.SIGCONT)
    model.check(second["pid"], "zeros")
    assert not video(first["pid"], "r-") & video(second["pid"], "r-")


def test_the_memory_follows_a_replica_to_another_gpu(cli, worker, model, saved):
    for gpu in (2, 3):
        worker.install({"id": 9, "free": 0}, {"id": gpu})
        replica = restore(cli)
        model.check(replica["pid"], "zeros")
        places = {uuid for access in ("r-", "rw") for uuid, _ in video(replica["pid"], access)}
        assert places == {f"GPU-00000000-0000-0000-0000-{gpu:012x}"}
        cli("checkpoint", "model", "--container", replica["replica"])


def test_a_container_is_checkpointed_and_restored_with_its_blocks(cli, worker, model, container):
    python, env = container
    first = cli.json("run", "model", *python, *model.command[1:], env=env)
    model.check(first["pid"], "ones")
    cli("checkpoint", "model", "--container", first["replica"], "--leave-running")
    model.check(first["pid"], "ones")
    model.check(restore(cli, env=env)["pid"], "zeros")


def test_a_served_class_uses_the_blocks(cli, model):
    answers = []
    for _ in range(2):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        flags = "--port", port, "--detach", "--setup-env", f"WEIGHTS={model.weights}"
        cli("serve", "model", f"{PROGRAM}:Model", *flags)
        with urlopen(f"http://127.0.0.1:{port}/answer", b"{}") as reply:
            answers.append(json.load(reply))
    assert answers == [
        {"weights": model.digest, "cache": cache, "count": 0} for cache in ("ones", "zeros")
    ]


@pytest.mark.parametrize("fillers", ["0", "2"])
def test_damaged_weights_never_reach_a_workload(cli, model, home, fillers):
    cli("publish", "weights", model.weights)
    pack = max((home / "store/packs").iterdir(), key=lambda path: path.stat().st_size)
    cli("checkpoint", "model", "--pid", model.start())
    with pack.open("r+b") as file:
        for at in range(0, pack.stat().st_size, MIB):
            os.pwrite(file.fileno(), b"damage", at + 100)
    assert "can't load its weights" in refused(cli, env={"SNAPFS_GPU_FILLERS": fillers})


def test_a_restore_whose_memory_fails_or_hangs_leaves_nothing(cli, worker, saved):
    for call, fault, words in [
        ("cuMemCreate", "2", "Stop another workload"),
        ("cuMemcpyHtoD_v2", "999", "cuMemcpyHtoD gave CUDA_ERROR_UNKNOWN"),
        ("cuMemcpyHtoD_v2", "hang", "did not return in 3 s"),
        ("cuMemsetD8_v2", "999", "CUDA_ERROR_UNKNOWN"),
    ]:
        worker.inject(call, fault)
        assert words in refused(cli, env={"SNAPFS_GPU_DEADLINE": "3s"})
        (worker.folder / "faults" / call).unlink()


def test_a_replica_that_is_killed_while_its_weights_stream_fails_at_once(cli, worker, saved):
    worker.inject("cuMemcpyHtoD_v2", "hang")
    worker.inject("restore", "")
    with ThreadPoolExecutor(1) as pool:
        restoring = pool.submit(refused, cli)
        worker.wait_for(lambda: not (worker.folder / "faults/restore").exists())
        time.sleep(2)  # The driver's restore call has begun, and takes a fraction of this.
        for process in psutil.process_iter(["cmdline"]):
            if str(worker.folder / "answers") in (process.info["cmdline"] or ()):
                process.kill()
    assert "was killed before it had its weights" in restoring.result()


def test_a_checkpoint_that_fails_at_any_step_leaves_the_memory_whole(cli, worker, model, home):
    pid = model.start()

    def fails(**options):
        message = cli.fails("checkpoint", "model", "--pid", pid, **options)
        for fault in (worker.folder / "faults").iterdir():
            fault.unlink()
        model.check(pid, "ones")
        return message

    for call in ("cuMemExportToShareableHandle", "lock", "checkpoint", "cuMemHostRegister_v2"):
        worker.inject(call, "999")
        assert call.removesuffix("_v2") in fails()
    assert "SNAPFS_CRIU" in fails(env={"SNAPFS_CRIU": "/"})
    (home / "store").mkdir(exist_ok=True)
    (home / "store/packs").symlink_to("/dev/null")
    assert "store" in fails()


@pytest.mark.parametrize(
    ("flaw", "words"),
    [
        ("spins", "has kept running outside Python"),
        ("inside", "it is inside app."),
        ("files", "a higher `ulimit -n`"),
    ],
)
def test_a_workload_that_cannot_lend_its_memory_is_told_why(cli, model, flaw, words):
    pid = model.start(flaw)
    message = cli.fails("checkpoint", "model", "--pid", pid, env={"SNAPFS_GPU_DEADLINE": "3s"})
    assert words in message
    model.check(pid, "ones")


def test_a_workload_that_cannot_map_its_memory_again_ends_with_the_reason(cli, worker, model):
    pid = model.start("crowd")
    worker.inject("cuMemImportFromShareableHandle", "999")
    worker.inject("lock", "999")
    message = cli.fails("checkpoint", "model", "--pid", pid, "--leave-running")
    assert "ended" in message.splitlines()[-1] and "CUDA error 999" in message.splitlines()[-1]
    # The workload exits once it has sent the reason, and the checkpoint may kill it before that.
    assert worker.started[0].wait(60) in (1, -signal.SIGKILL)
    assert "cuMemImportFromShareableHandle failed" in (worker.folder / "log").read_text()


def test_blocks_that_hold_nothing_cost_only_a_warning(cli, worker, model):
    pid = model.start("empty")
    done = cli("checkpoint", "model", "--pid", pid, "--leave-running")
    assert "hold no video memory" in done.stderr
    assert worker.ask(pid) == worker.ask(restore(cli)["pid"]) == ["{}"]


def test_a_refused_checkpoint_leaves_shared_weights_writable(cli, worker, model):
    pid = model.start()
    worker.install({"mig": 1})
    assert "MIG" in cli.fails("checkpoint", "model", "--pid", pid)
    assert video(pid, "rw") and not video(pid, "r-")


def test_a_disk_that_the_weights_fill_is_named_and_the_original_runs_on(cli, model, tmp_path):
    pid = model.start()
    with small_disk(tmp_path / "small", "size=20m") as disk:
        message = cli.fails("checkpoint", "model", "--pid", pid, env={"SNAPFS_STATE": str(disk)})
    assert "SNAPFS_STATE" in message
    model.check(pid, "ones")


def test_a_kill_while_the_process_unmaps_its_memory_gives_it_back(cli, worker, model):
    pid = model.start()
    worker.inject("cuMemUnmap", "late")
    with subprocess.Popen([*cli.command, "checkpoint", "model", "--pid", str(pid)]) as checkpoint:
        worker.wait_for(lambda: (worker.folder / "faults/waiting").exists())
        checkpoint.kill()
    (worker.folder / "faults/cuMemUnmap").unlink()
    model.check(pid, "ones")


@pytest.mark.parametrize("verb", ["lock", "checkpoint", "restore"])
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_a_checkpoint_that_is_killed_gives_the_memory_back(cli, worker, model, verb, number):
    pid = model.start()
    worker.inject(verb, "late")
    command = [*cli.command, "checkpoint", "model", "--pid", str(pid), "--leave-running"]
    with subprocess.Popen(command) as checkpoint:
        worker.wait_for(lambda: not (worker.folder / "faults" / verb).exists())
        checkpoint.send_signal(number)
        worker.inject("over")
    model.check(pid, "ones")
    subprocess.run(command, check=True)
    model.check(pid, "ones")


@on_both
@pytest.mark.parametrize("everyone", [False, True])
def test_a_kill_during_the_dump_ends_the_workload_only_if_no_helper_survives(
    cli, worker, model, everyone
):
    pid = model.start()
    with subprocess.Popen([*cli.command, "checkpoint", "model", "--pid", str(pid)]) as checkpoint:
        worker.wait_for(lambda: "TracerPid:\t0" not in Path(f"/proc/{pid}/status").read_text())
        checkpoint.send_signal(signal.SIGSTOP)
        for child in processes.children(checkpoint.pid) if everyone else ():
            if b"snapfs.gpu" in Path(f"/proc/{child}/cmdline").read_bytes():
                os.kill(child, signal.SIGKILL)
        checkpoint.kill()
    if everyone:
        assert worker.ended(pid)
        assert "scratch memory back: snapfs was killed" in (worker.folder / "log").read_text()
    else:
        model.check(pid, "ones")
