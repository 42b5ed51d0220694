"""The limits of both versions of cgroups, on folders that are laid out as the kernel's are."""

import pytest

from snapfs.restore.errors import RestoreError
from snapfs.restore.linux import memory, oom
from snapfs.restore.steps import host

MIB = 1 << 20
NO_LIMIT = 9223372036854771712


@pytest.fixture
def machine(tmp_path):
    """Return a function that builds a fake /proc with 1,000 MiB available, and cgroup files."""

    def machine(cgroup, mounts, files, swap=0):
        table = [
            f"36 27 0:32 {root} {tmp_path}/{folder} rw shared:1 - {kind} cgroup {options}\n"
            for root, folder, kind, options in mounts
        ]
        files |= {
            "proc/meminfo": f"MemAvailable:  {1000 << 10} kB\nSwapFree:  {swap << 10} kB\n",
            "proc/self/cgroup": cgroup,
            "proc/self/mountinfo": "".join(["1 0 8:1 / / rw - ext4 /dev/sda rw\n", *table]),
        }
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}\n".replace("\n\n", "\n"))
        return str(tmp_path / "proc")

    return machine


def stat(**mebibytes):
    return "".join(f"{name} {min(size * MIB, NO_LIMIT)}\n" for name, size in mebibytes.items())


@pytest.mark.parametrize(
    ("files", "swap", "left", "cgroup"),
    [
        ({}, 50, 1050, None),
        ({"pod/task/memory.max": 2000 * MIB}, 0, 1000, None),
        ({"pod/task/memory.max": 300 * MIB}, 0, 300, "pod/task"),
        ({"pod/task/memory.max": 300 * MIB, "pod/memory.max": 350 * MIB}, 0, 250, "pod"),
        ({"pod/memory.max": 300 * MIB}, 50, 250, "pod"),
        ({"pod/memory.max": 300 * MIB, "pod/task/memory.swap.max": 0}, 50, 200, "pod"),
        ({"pod/memory.max": 300 * MIB, "pod/memory.swap.max": 30 * MIB}, 50, 220, "pod"),
        ({"pod/memory.max": 10 * MIB}, 0, 0, "pod"),
    ],
)
def test_version_2_counts_ancestors_swap_and_what_is_held(
    machine, tmp_path, files, swap, left, cgroup
):
    usual = {
        "pod/task/memory.max": "max",
        "pod/task/memory.swap.current": 0,
        "pod/memory.swap.current": 10 * MIB,
        "pod/memory.stat": stat(active_anon=60, inactive_anon=30, unevictable=10, active_file=200),
    }
    files = {f"v 2/{name}": content for name, content in (usual | files).items()}
    proc = machine("0::/pod/task", [("/", r"v\0402", "cgroup2", "rw")], files, swap)
    assert memory.room(proc) == (left * MIB, cgroup and f"{tmp_path}/v 2/{cgroup}")


@pytest.mark.parametrize(("with_swap", "left"), [(NO_LIMIT, 250), (320, 210)])
def test_version_1_has_the_controller_on_a_hybrid_mount(machine, tmp_path, with_swap, left):
    mounts = [
        ("/", "v1", "cgroup", "rw,memory"),
        ("/", "cpu", "cgroup", "rw,cpu"),
        ("/", "v2", "cgroup2", "rw"),
    ]
    limits = stat(hierarchical_memory_limit=300, hierarchical_memsw_limit=with_swap)
    files = {
        "v1/pod/task/memory.stat": limits + stat(total_active_anon=20),
        "v1/pod/memory.stat": limits + stat(total_active_anon=100, total_swap=10, total_cache=150),
        "v1/memory.stat": stat(hierarchical_memory_limit=NO_LIMIT, total_active_anon=900),
    }
    proc = machine("4:memory:/pod/task\n1:cpu:/\n0::/", mounts, files, swap=50)
    assert memory.room(proc) == (left * MIB, f"{tmp_path}/v1/pod")


@pytest.mark.parametrize(
    ("path", "root", "left"),
    [
        ("/", "/", 300),  # The process is in a cgroup namespace.
        ("/docker/abc", "/docker/abc", 300),  # A container that sees only its own cgroup.
        ("/docker/abcd", "/docker/abc", 1000),  # The mount shows some other cgroup.
        ("/../other", "/", 1000),
    ],
)
def test_a_container_finds_its_own_limit_and_no_other(machine, path, root, left):
    proc = machine(f"0::{path}", [(root, "v2", "cgroup2", "rw")], {"v2/memory.max": 300 * MIB})
    assert memory.room(proc).bytes == left * MIB


@pytest.mark.parametrize("counter", ["v2/pod/memory.events", "proc/vmstat"])
def test_kills_are_counted_by_the_nearest_cgroup_that_can(machine, tmp_path, counter):
    files = {"v2/pod/task/cgroup.procs": "", "proc/vmstat": "oom_kill 9", counter: "oom_kill 2"}
    tally = oom.new_tally(machine("0::/pod/task", [("/", "v2", "cgroup2", "rw")], files))
    assert not oom.has_unseen_kill(tally)
    (tmp_path / counter).write_text("oom 7\noom_kill 3\noom_group_kill 0\n")
    assert oom.has_unseen_kill(tally)


def test_a_refusal_names_what_sets_the_limit():
    host.check_memory(3 * MIB, memory.Room(3 * MIB, None))
    with pytest.raises(RestoreError, match="needs 4 MiB of memory, and this worker has 3 MiB"):
        host.check_memory(4 * MIB, memory.Room(3 * MIB, None))
    with pytest.raises(RestoreError, match="the cgroup /pod leaves 3 MiB"):
        host.check_memory(4 * MIB, memory.Room(3 * MIB, "/pod"))
