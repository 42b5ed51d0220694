import itertools
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from snapfs.gpu import devices, footprint
from snapfs.gpu.errors import GpuError
from snapfs.restore.description import GpuState
from snapfs.restore.steps.cuda import step

DRIVER = "580.95.05"


def gpu(uuid, free=80, model="H100", mig=False):
    return {"uuid": uuid, "model": model, "free": free << 20, "mig": mig}


def need(uuid, memory=10, model="H100"):
    return {"uuid": uuid, "model": model, "memory": memory << 20}


def pair(needs, gpus, choice=None, driver=DRIVER, worker=None, unopened=()):
    gpus = [{"index": index} | gpu for index, gpu in enumerate(gpus)]
    inventory = {"driver": worker or driver, "devices": gpus}
    return devices.pair(driver, needs, inventory, devices.select(gpus, choice), unopened)


def test_a_gpu_stays_put_unless_it_is_full_or_not_chosen():
    assert pair([need("a")], [gpu("b"), gpu("a", free=10)]) == {"a": "a"}
    assert pair([need("a")], [gpu("b"), gpu("a", free=9)]) == {"a": "b"}
    both = [gpu("GPU-a1"), gpu("GPU-b2")]
    for choice in ("1", " 7, GPU-b"):
        pairs = pair([need("GPU-a1"), need("GPU-b2", 0)], both, choice)
        assert pairs == {"GPU-a1": "GPU-b2", "GPU-b2": "GPU-a1"}


def test_unopened_gpus_get_pairs_too_and_stay_put_if_they_can():
    gpus = [gpu("c"), gpu("a"), gpu("b"), gpu("d", model="L4", mig=True)]
    unopened = [need("b", 0), need("c", 0), need("d", 0, "L4")]
    assert pair([need("a")], gpus, "2", unopened=unopened) == {
        "a": "b",
        "b": "a",
        "c": "c",
        "d": "d",
    }
    assert pair([need("a")], [gpu("a")], driver="570.86", unopened=unopened) == {"a": "a"}


def test_an_older_snapshot_has_its_original_workers_other_gpus():
    def unopened(present, container=None):
        state = GpuState(driver=DRIVER, devices=[need("a")], processes=[])
        return step._unopened(SimpleNamespace(gpus=container), state, {"devices": present})

    assert unopened([gpu("a"), gpu("b")]) == [need("b", 0)]
    assert unopened([gpu("c"), gpu("b")]) == unopened([gpu("a"), gpu("b")], "chosen") == []


@pytest.mark.parametrize(
    ("gpus", "options", "message"),
    [
        ([gpu("a")], {"worker": "590.1"}, "needs NVIDIA driver 580.95.05, and .* has 590.1"),
        ([gpu("a", model="L4")], {}, "needs 1 x H100, and this worker has 1 x L4"),
        ([], {}, "needs 1 x H100, and this worker has no GPU"),
        ([gpu("a", mig=True)], {}, "1 in MIG mode"),
        ([gpu("a", free=9)], {}, "needs 10 MiB of free video memory .* has 9 MiB"),
        ([gpu("a")], {"choice": ""}, "CUDA_VISIBLE_DEVICES"),
        ([gpu("b")], {"driver": "570.86"}, "can't move a process"),
        ([gpu("a")], {"unopened": [need("b", 0)]}, "taken with 2 x H100 .* would have 1 x H100"),
        ([gpu("a"), gpu("b")], {"unopened": [need("c", 0, "L4")]}, "1 x L4 .* have 2 x H100"),
    ],
)
def test_a_mismatch_names_both_sides(gpus, options, message):
    with pytest.raises(GpuError, match=message):
        pair([need("a")], gpus, **options)


cards = st.lists(st.tuples(st.integers(0, 3), st.sampled_from(["H100", "L4"])), max_size=4)


@given(cards, cards)
def test_pairs_are_found_whenever_any_exist(needed, present):
    needs = [need(str(index), *card) for index, card in enumerate(needed)]
    gpus = {str(index): gpu(str(index), *card) for index, card in enumerate(present)}

    def suits(uuids):
        return all(
            n["model"] == gpus[uuid]["model"] and n["memory"] <= gpus[uuid]["free"]
            for n, uuid in zip(needs, uuids, strict=True)
        )

    if any(map(suits, itertools.permutations(gpus, len(needs)))):
        pairs = pair(needs, list(gpus.values()))
        assert len(set(pairs.values())) == len(needs)
        assert suits([pairs[n["uuid"]] for n in needs])
    else:
        with pytest.raises(GpuError):
            pair(needs, list(gpus.values()))


def test_the_installed_driver_is_read_from_proc(tmp_path):
    assert devices.installed(str(tmp_path)) is None
    (tmp_path / "gpus/0000:00:06.0").mkdir(parents=True)
    (tmp_path / "gpus/0000:00:06.0/information").write_text("Model: \t\t NVIDIA H100\nIRQ: 41\n")
    (tmp_path / "version").write_text(
        "NVRM version: NVIDIA UNIX Open Kernel Module for x86_64  580.178.04  Release Build\n"
    )
    assert devices.installed(str(tmp_path)) == ("580.178.04", ["NVIDIA H100"])


def test_new_memory_is_told_from_the_neighbours_it_merged_with():
    before = [footprint.Mapping(0, 10, "rw-p", ""), footprint.Mapping(50, 60, "rw-p", "")]
    after = [footprint.Mapping(0, 65, "rw-p", ""), footprint.Mapping(70, 200, "---p", "")]
    assert footprint.grown(before, after) == [(10, 50), (60, 65)]
