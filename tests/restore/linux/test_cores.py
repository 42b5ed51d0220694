import pytest

from snapfs.restore.linux import cores


@pytest.mark.parametrize(
    ("cpu", "memory", "expected"),
    [("max", "max", 64), ("250000", "max", 3), ("max", 4 << 30, 8), ("max", 1 << 20, 2)],
)
def test_a_cgroups_limits_bound_the_cores(tmp_path, monkeypatch, cpu, memory, expected):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(64))
    for path, text in {
        "proc/self/cgroup": "0::/pod/app",
        "proc/self/mountinfo": f"1 1 0:1 / {tmp_path}/groups rw - cgroup2 cgroup2 rw",
        "groups/pod/cpu.max": f"{cpu} 100000",
        "groups/pod/app/memory.max": memory,
    }.items():
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(f"{text}\n")
    assert cores.usable(str(tmp_path / "proc")) == expected
