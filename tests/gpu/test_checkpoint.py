"""After a failure or a hang at any step, the workload either runs again or has been ended."""

import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from snapfs.gpu import checkpoint, footprint
from snapfs.gpu import driver as driver_module
from snapfs.gpu.driver import Driver
from snapfs.gpu.errors import EndedError, GpuError


@pytest.fixture
def driver(worker):
    with Driver(120) as driver:
        yield driver


@pytest.fixture
def impatient(driver, monkeypatch):
    """Inject a fault, and shorten the call's deadline so that it expires soon after the fault."""

    def arm(worker, verb, fault):
        worker.inject(verb, fault)
        call = driver._call

        def hurried(name, arguments, seconds, paused=bool):
            if (
                fault == "late"
                and name == "state"
                and not (worker.folder / "faults" / verb).exists()
            ):
                worker.inject("over")
            if name == verb or (fault == "hang" and not (worker.folder / "faults" / verb).exists()):
                return call(name, arguments, 0.2, (worker.folder / "faults" / verb).exists)
            return call(name, arguments, seconds, paused)

        monkeypatch.setattr(driver, "_call", hurried)

    return arm


def cycle(driver, pids):
    try:
        return checkpoint.suspend(driver, pids)
    finally:
        checkpoint.resume(driver, driver.watched)


@pytest.mark.parametrize(("listed", "needs"), [(True, [5 << 30, 0]), (False, [9 << 19] * 2)])
def test_video_memory_is_needed_where_nvml_saw_it_or_else_evenly(worker, driver, listed, needs):
    worker.install({}, {})
    pid = worker.start(worker.weights(), flaws=["sees-all"])
    if listed:
        (worker.folder / "clients").write_text(f"0 {pid} {5 << 30}\n1 {os.getpid()} 7\n")
    found = cycle(driver, [pid]).needs
    assert [need["memory"] for need in found] == pytest.approx(needs, rel=0.2)


def test_state_moves_into_the_process_and_back(worker, driver):
    weights = [worker.weights(1), worker.weights(2, size=6 << 20)]
    pids = worker.tree(worker.start(*weights))
    assert all(map(footprint.may_use_cuda, pids))
    assert not footprint.may_use_cuda(os.getpid())

    suspended = checkpoint.suspend(driver, [*pids, os.getpid()])
    assert list(suspended.state) == pids
    assert not os.listdir(worker.folder / "video")
    for pid, path in zip(pids, weights, strict=True):
        assert driver.state(pid) == "checkpointed"
        assert footprint.may_use_cuda(pid)
        ((start, end),) = suspended.state[pid]
        with open(f"/proc/{pid}/mem", "rb") as memory:
            memory.seek(start)
            assert memory.read(end - start) == path.read_bytes()
    assert [need["memory"] for need in suspended.needs] == [sum(p.stat().st_size for p in weights)]

    checkpoint.resume(driver, driver.watched)
    assert worker.ask(pids[0]) == worker.expected(*weights)


@pytest.mark.parametrize(
    ("verb", "faults", "message"),
    [
        ("state", ["", "999"], "can't reach process .* CUDA_ERROR_UNKNOWN"),
        ("lock", ["", "600"], "can't lock .* did not finish in time"),
        ("checkpoint", ["", "2"], "can't checkpoint .* memory ran out"),
    ],
)
def test_when_the_second_process_fails_both_run_on(worker, driver, verb, faults, message):
    weights = [worker.weights(1), worker.weights(2)]
    pids = worker.tree(worker.start(*weights))
    worker.inject(verb, *faults)
    with pytest.raises(GpuError, match=message):
        cycle(driver, pids)
    assert worker.ask(pids[0]) == worker.expected(*weights)


@pytest.mark.parametrize(
    ("verb", "fault", "message"),
    [
        ("checkpoint", "fatal 999", "failed state"),
        ("restore", "2", "memory ran out"),
        ("unlock", "999", "cuCheckpointProcessUnlock gave CUDA_ERROR_UNKNOWN"),
    ],
)
def test_with_no_way_back_all_are_ended(worker, driver, verb, fault, message):
    pids = worker.tree(worker.start(worker.weights(1), worker.weights(2)))
    worker.inject(verb, "", fault)
    with pytest.raises(EndedError, match=message):
        cycle(driver, pids)
    assert worker.ended(*pids)


@pytest.mark.parametrize("verb", ["lock", "checkpoint", "restore", "unlock"])
def test_a_call_that_hangs_for_ever_ends_the_workload(worker, driver, impatient, verb):
    pid = worker.start(worker.weights())
    impatient(worker, verb, "hang")
    with pytest.raises(EndedError, match="call did not return in"):
        cycle(driver, [pid])
    assert worker.ended(pid)


@pytest.mark.parametrize("verb", ["lock", "checkpoint"])
def test_a_move_made_after_its_deadline_is_undone(worker, driver, impatient, verb):
    weights = worker.weights()
    pid = worker.start(weights)
    impatient(worker, verb, "late")
    with pytest.raises(GpuError, match=f"{verb} call did not return in"):
        cycle(driver, [pid])
    assert worker.ask(pid) == worker.expected(weights)


def test_a_busy_gpu_meets_the_drivers_own_timeout_first(worker, monkeypatch):
    weights = worker.weights()
    pid = worker.start(weights)
    worker.inject("lock", "busy")
    with Driver(120) as driver:
        driver.state(pid)
        monkeypatch.setattr(driver, "_short", 3.0)
        with pytest.raises(GpuError, match="did not finish in time"):
            cycle(driver, [pid])
    assert worker.ask(pid) == worker.expected(weights)


def test_the_workload_runs_on_when_its_checkpointer_is_killed(worker):
    weights = worker.weights()
    pid = worker.start(weights)
    script = (
        "import os; from snapfs.gpu import checkpoint, driver;"
        f"kept = driver.Driver(120); checkpoint.suspend(kept, [{pid}]); os.kill(os.getpid(), 9)"
    )
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == -9
    assert worker.ask(pid) == worker.expected(weights)


def test_a_hang_ends_the_workload_even_when_its_checkpointer_is_killed(worker):
    pid = worker.start(worker.weights())
    worker.inject("checkpoint", "hang")
    script = (
        "from snapfs.gpu import checkpoint, driver; kept = driver.Driver(2); kept.prepare();"
        f"kept._long = kept._short = 120; checkpoint.suspend(kept, [{pid}])"
    )
    with subprocess.Popen([sys.executable, "-c", script]) as checkpointer:
        worker.wait_for(lambda: not (worker.folder / "faults" / "checkpoint").exists())
        checkpointer.kill()
    assert worker.ended(pid)


def test_another_tools_lock_is_left_alone(worker, driver):
    pid = worker.start(worker.weights())
    driver.lock(pid)
    with pytest.raises(GpuError, match="locked already"):
        cycle(driver, [pid])
    assert driver.state(pid) == "locked"


@pytest.mark.parametrize(
    ("flaw", "message"),
    [
        ("managed", r"It uses managed \(UVM\) memory"),
        ("ipc", "CUDA IPC"),
        ("nvml", "holds /dev/nvidiactl open.* nvmlShutdown"),
        ("fork", "forked from a process that had started CUDA"),
        ("mig", "MIG mode"),
        ("mps", "through MPS"),
    ],
)
def test_what_the_driver_cannot_do_is_named(worker, driver, flaw, message):
    weights = worker.weights()
    pid = worker.start(weights, flaws=[flaw])
    worker.install({"mig": int(flaw == "mig"), "mps": pid if flaw == "mps" else 0})
    with pytest.raises(GpuError, match=message):
        cycle(driver, worker.tree(pid))
    assert worker.ask(pid) == worker.expected(weights)


def test_an_old_or_unloaded_driver_is_named(worker, driver):
    worker.install({}, driver="550.54.15")
    with pytest.raises(GpuError, match=r"driver 550\.54\.15 can't checkpoint"):
        cycle(driver, [])
    (worker.folder / "gpus").unlink()
    with pytest.raises(GpuError, match="Driver Not Loaded"):
        driver.inventory()
    with pytest.raises(GpuError, match=r"CUDA doesn't start .*CUDA_ERROR_NO_DEVICE"):
        driver.state(os.getpid())


@pytest.mark.parametrize("moves", [{1: 2}, {1: 2, 2: 2, 3: 3}, {1: 3, 2: 2, 3: 1}])
def test_the_driver_refuses_pairs_that_are_partial_or_shared_or_of_two_models(
    worker, driver, moves
):
    worker.install({}, {}, {"model": "L4"})
    uuids = [gpu["uuid"] for gpu in driver.inventory()["devices"]]
    checkpoint.suspend(driver, [pid := worker.start(worker.weights())])
    with pytest.raises(EndedError, match="refused to move it to other GPUs"):
        checkpoint.resume(driver, [pid], {uuids[a - 1]: uuids[b - 1] for a, b in moves.items()})


def test_the_bindings_that_torch_pins_for_cuda_12_can_move_a_process(worker, driver):
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    (bindings,) = map(Requirement, project["optional-dependencies"]["gpu"])
    assert "12.9.4" in bindings.specifier

    worker.install({}, {})
    first, second = (gpu["uuid"] for gpu in driver.inventory()["devices"])
    checkpoint.suspend(driver, [pid := worker.start(weights := worker.weights())])
    # Those bindings have no type for a pair. The installed ones may be newer, so it is removed.
    script = (
        "from cuda.bindings import driver; vars(driver).pop('CUcheckpointGpuPair', None);"
        f"from snapfs.gpu import calls; calls.restore({pid}, { {first: second, second: first} })"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
    checkpoint.resume(driver, [pid])
    assert worker.ask(pid) == worker.expected(weights, gpu=2)


def test_bindings_that_cannot_restore_are_refused_before_a_checkpoint(worker, driver, monkeypatch):
    pid = worker.start(weights := worker.weights())
    (worker.folder / "cuda").mkdir()
    (worker.folder / "cuda/__init__.py").touch()
    (worker.folder / "cuda/bindings.py").write_text("driver = object()")
    monkeypatch.syspath_prepend(worker.folder)
    with pytest.raises(GpuError, match="can't restore a process"):
        cycle(driver, [pid])
    assert worker.ask(pid) == worker.expected(weights)


def test_missing_bindings_are_named(driver, monkeypatch):
    monkeypatch.setattr(driver_module.sys, "path", [])
    with pytest.raises(GpuError, match="pip install cuda-bindings"):
        driver.state(os.getpid())
