"""Reading files through a mount."""

import json
import math
import os
import py_compile
import random
import shutil
import statistics
import sys
import sysconfig
import time
from pathlib import Path

from blake3 import blake3

from tools.benchmarks import peers
from tools.benchmarks.lab import Comparison, LinkLab, Target, Trial, expect
from tools.link import PROFILES

GIB = 1 << 30
RANDOM_READS = 60
FILES = 60_000

_IMPORT = "import sys; sys.path[0] = sys.argv[1]; import torch; print(torch.ones(7).sum().item())"
_LOADED = "import json, sys, torch; print(json.dumps([getattr(m, '__file__', '') for m in list(sys.modules.values())]))"  # noqa: E501


def mount(where: Trial, ref: str, *flags: object, name: str = "snapfs") -> Path:
    point = where.folder / name
    point.mkdir()
    mounted = where.snapfs("mount", ref, point, "--detach", *flags, *where.tracing())
    where.cleanup.callback(lambda: os.path.ismount(point) and where.snapfs("unmount", point))
    where.watch(mounted["pid"])
    where.watch(mounted["server_pid"])
    return point


def load_torch(trial: Trial, folder: Path) -> None:
    command = sys.executable, "-S", "-B", "-c", _IMPORT, folder
    expect(trial.run(*command, watch=False), "7.0\n")


def import_torch(lab: LinkLab):
    packages = torch_packages(lab)
    for ref in ("recorded", "plain"):
        # A working set belongs to a snapshot id, so the two snapshots must differ in content.
        (packages / "ref").write_text(ref)
        lab.snapfs("publish", ref, packages)
    peers.upload(lab, packages, "packages")
    lab.run(*peers.restic(lab, "restic", "init"))
    lab.run(*peers.restic(lab, "restic", "backup", packages))

    def cold(attach):
        def contender(trial: Trial) -> None:
            with trial.timed():
                load_torch(trial, attach(trial))

        return contender

    def warm_cache(trial: Trial) -> None:
        trial.snapfs("prefetch", "recorded", "--hot")
        cold(lambda trial: mount(trial, "recorded"))(trial)

    def warm_mount(trial: Trial) -> None:
        point = mount(trial, "recorded")
        load_torch(trial, point)
        cold(lambda _: point)(trial)

    with lab.trial() as trial:
        load_torch(trial, mount(trial, "recorded", "--record"))
    results = lab.race(
        "worker",
        {
            "local disk, in the page cache": cold(lambda _: packages),
            "snapfs, recorded": cold(lambda trial: mount(trial, "recorded")),
            "snapfs, not recorded": cold(lambda trial: mount(trial, "plain")),
            "snapfs, new mount on a warm cache": warm_cache,
            "snapfs, warm mount": warm_mount,
            "rclone mount": cold(lambda t: peers.rclone_mount(t, "packages", peers.CACHING)),
            "restic mount": cold(lambda trial: peers.restic_mount(trial, "restic", packages)),
        },
    )
    local = results["local disk, in the page cache"].median
    recorded, warm = (results[f"snapfs, {n}"].median / local for n in ("recorded", "warm mount"))
    targets = [
        Target("recorded and cold, over local disk", recorded, at_most=1.6),
        Target("warm mount, over local disk", warm, at_most=1.15),
    ]
    yield Comparison("Mount, then `import torch`", results, targets, chart=True)


def torch_packages(lab: LinkLab) -> Path:
    """Copy the whole packages that `import torch` uses, with bytecode that needs no file times."""
    site, copy = Path(sysconfig.get_path("purelib")), lab.folder / "packages"
    loaded = [Path(name) for name in json.loads(lab.run(sys.executable, "-c", _LOADED)) if name]
    loaded = [path.relative_to(site) for path in loaded if path.is_relative_to(site)]
    copy.mkdir()
    tops = {path.parts[0] for path in loaded}
    # Wheels keep shared libraries beside their package, or in a package that is never imported.
    for top in tops | {f"{top}.libs" for top in tops} | {"nvidia"}:
        if (site / top).is_dir():
            shutil.copytree(site / top, copy / top, ignore=shutil.ignore_patterns("__pycache__"))
        elif (site / top).exists():
            shutil.copy(site / top, copy)
    unchecked = py_compile.PycInvalidationMode.UNCHECKED_HASH
    for path in loaded:
        if path.suffix == ".py":
            py_compile.compile(str(copy / path), invalidation_mode=unchecked)
    return copy


def random_file(path: Path, size: int) -> str:
    """Write seeded noise, and return its hash."""
    path.parent.mkdir(exist_ok=True)
    noise, hasher = blake3(b"noise"), blake3()
    with path.open("wb") as file:
        for offset in range(0, size, 4 << 20):
            block = noise.digest(min(4 << 20, size - offset), seek=offset)
            hasher.update(block)
            file.write(block)
    return hasher.hexdigest()


def read_through(path: Path) -> str:
    hasher, block = blake3(), memoryview(bytearray(1 << 20))
    with path.open("rb", buffering=0) as file:
        while count := file.readinto(block):
            hasher.update(block[:count])
    return hasher.hexdigest()


def large_file(lab: LinkLab):
    source, index = lab.folder / "large" / "data", lab.folder / "data.caibx"
    right = random_file(source, GIB)
    lab.snapfs("publish", "large", source.parent)
    peers.upload(lab, source.parent, "large")
    lab.run(*peers.restic(lab, "restic", "init"))
    lab.run(*peers.restic(lab, "restic", "backup", "--compression=off", source))
    # desync asks for each chunk on its own, so its default of 64 KiB would be far slower here.
    lab.run(*peers.desync(lab, "make", "desync", "--chunk-size=256:1024:4096", index, source))

    def mounts(rclone_settings: list[str]):
        return {
            "snapfs": lambda trial: mount(trial, "large") / "data",
            "rclone mount": lambda t: peers.rclone_mount(t, "large", rclone_settings) / "data",
            "restic mount": lambda trial: peers.restic_mount(trial, "restic", source),
            "desync mount-index": lambda trial: peers.desync_mount(trial, "desync", index),
        }

    def sequential(attach):
        def contender(trial: Trial) -> None:
            path = attach(trial)
            with trial.timed():
                expect(read_through(path), right)

        return contender

    def scattered(attach):
        def contender(trial: Trial) -> None:
            times = []
            blocks = random.Random(len(trial.result.values)).sample(range(GIB >> 12), RANDOM_READS)
            with attach(trial).open("rb") as file, source.open("rb") as original, trial.timed():
                for block in blocks:
                    start = time.perf_counter()
                    data = os.pread(file.fileno(), 4096, block << 12)
                    times.append(time.perf_counter() - start)
                    expect(data, os.pread(original.fileno(), 4096, block << 12))
            trial.result.values[-1] = statistics.median(times) * 1000

        return contender

    streams = mounts(peers.STREAMING)
    # With these settings rclone caches what it reads on disk, as snapfs does.
    streams["rclone mount, with its disk cache"] = mounts(peers.CACHED_STREAMING)["rclone mount"]
    results = lab.race("wide", {n: sequential(a) for n, a in streams.items()})
    ratio = results["rclone mount"].median / results["snapfs"].median
    target = Target("speed over `rclone mount`", ratio, at_least=1.3)
    yield Comparison("Sequential read of 1 GiB, *wide*", results, [target])

    results = lab.race("worker", {n: scattered(a) for n, a in mounts(peers.SEEKING).items()})
    extra = results["snapfs"].median - PROFILES["worker"]["delay"] * 1000
    target = Target("beyond the link's delay", extra, at_most=6, unit=" ms")
    yield Comparison(f"A cold random 4 KiB read, median of {RANDOM_READS}", results, [target], "ms")


def large_tree(lab: LinkLab):
    root, chance = lab.folder / "tree", random.Random(0)
    for number in range(FILES):
        folder = (
            root / f"package{number // 3000}" / f"part{number // 300 % 10}" / f"{number // 30 % 10}"
        )
        folder.mkdir(parents=True, exist_ok=True)
        path = folder / f"module{number}.py"
        path.write_text(chance.randbytes(chance.randrange(100, 2000)).hex())
        if number == FILES * 11 // 16:
            wanted = path.relative_to(root)
    lab.snapfs("publish", "tree", root)
    lab.run(*peers.restic(lab, "restic", "init"))
    lab.run(*peers.restic(lab, "restic", "backup", root))
    # rclone lists only the folders on the path to the file, so the other top-level folders get one
    # file each. Uploading all of their files would not change its figures.
    for folder in root.iterdir():
        only = [] if folder.name == wanted.parts[0] else [next(folder.rglob("*.py"))]
        for path in only or [folder]:
            peers.upload(lab, path, f"tree/{(path.parent if only else path).relative_to(root)}")

    def one_file(attach):
        def contender(trial: Trial) -> None:
            with trial.timed():
                expect((attach(trial) / wanted).read_bytes(), (root / wanted).read_bytes())

        return contender

    results = lab.race(
        "worker",
        {
            "snapfs": one_file(lambda trial: mount(trial, "tree")),
            "rclone mount": one_file(lambda t: peers.rclone_mount(t, "tree", peers.SEEKING)),
            "restic mount": one_file(lambda trial: peers.restic_mount(trial, "restic", root)),
        },
    )
    ours = results["snapfs"]
    targets = [
        Target("requests", max(ours.requests, default=math.nan), at_most=10, unit=""),
        Target("fetched", max(ours.moved_bytes, default=math.nan) / 2**20, at_most=4, unit=" MiB"),
    ]
    yield Comparison(f"Mount, and read one small file among {FILES:,}", results, targets)
