"""Publishing: its speed, its memory, and the bytes that it stores."""

import sys
from pathlib import Path

from tools.benchmarks import peers
from tools.benchmarks.files import GIB, mount, random_file, read_through, torch_packages
from tools.benchmarks.lab import Comparison, LinkLab, Result, Target, Trial, expect
from tools.benchmarks.workload import Workload

_TO_BF16 = """
import sys, torch, transformers
model = transformers.AutoModelForCausalLM.from_pretrained("openai-community/gpt2")
model.to(torch.bfloat16).save_pretrained(sys.argv[1])
"""


def publish(lab: LinkLab):
    noise = lab.folder / "large"
    random_file(noise / "data", GIB)
    # restic is fastest without compression on noise, and with its default on real files.
    for title, source, compression in (
        ("Publish 1 GiB of noise, *wide*", noise, "off"),
        ("Publish torch's packages, *wide*", torch_packages(lab), "auto"),
    ):
        results = lab.race("wide", _publishers(lab, source, compression))
        ratio = results["restic"].median / results["snapfs"].median
        yield Comparison(title, results, [Target("speed over restic", ratio, at_least=3)])


def _publishers(lab: LinkLab, source: Path, compression: str):
    def snapfs(trial: Trial) -> None:
        trial.env["SNAPFS_STORE"] = store = lab.server.bucket()
        trial.cleanup.callback(lab.server.remove, store)
        with trial.timed():
            done = trial.snapfs("publish", "data", source, *trial.tracing())
        expect(done["bytes"], _bytes(source))

    def restic(trial: Trial) -> None:
        lab.run(*peers.restic(lab, trial.folder.name, "init"))
        trial.cleanup.callback(
            lab.run, *peers.rclone(lab, "purge", f":s3:{lab.bucket}/{trial.folder.name}")
        )
        flags = f"--compression={compression}", "--read-concurrency=4", "--no-extra-verify"
        with trial.timed():
            trial.run(
                *peers.restic(trial, trial.folder.name, "backup", *flags, "--no-scan", source)
            )

    return {"snapfs": snapfs, "restic": restic}


def memory(lab: LinkLab):
    source = lab.folder / "large" / "data"
    right = random_file(source, 10 * GIB)

    def write(trial: Trial) -> None:
        with trial.timed():
            trial.snapfs("publish", "large", source)
        source.unlink()

    def read(trial: Trial) -> None:
        point = mount(trial, "large", "--cache-size=2G")
        with trial.timed():
            expect(read_through(point / "data"), right)

    def extract(trial: Trial) -> None:
        with trial.timed():
            trial.snapfs("extract", "large", trial.folder / "copy", "--cache-size=2G")
        expect(read_through(trial.folder / "copy" / "data"), right)

    contenders = {"snapfs publish": write, "snapfs mount": read, "snapfs extract": extract}
    results = lab.race("wide", contenders, runs=1)
    peak = max(result.peak_memory for result in results.values()) / 2**20
    target = Target("peak resident memory", peak, at_most=512, unit=" MiB")
    yield Comparison("A 10 GiB file, with a 2 GiB cache, *wide*", results, [target])


def stored(lab: LinkLab):
    server = Workload(lab, "gpt2_server.py")
    with server.running("/answer") as pid:
        dumps = [server.dump(pid, "start")]
        for number in range(20):
            server.ask(f"/answer?prompt=Request+number+{number}+says&tokens=16")
        dumps.append(server.dump(pid, "later"))
    with server.running("/answer") as pid:
        dumps.append(server.dump(pid, "second"))
    results = _sizes(lab, dumps)
    best = min(results[name].median for name in ("restic", "desync"))
    target = Target("over the smaller peer", results["snapfs"].median / best, at_most=1)
    title = "Bytes stored for GPT-2: a start, a later dump of it, and a second start"
    yield Comparison(title, results, [target], "MiB")

    lab.run(sys.executable, "-c", _TO_BF16, weights := lab.folder / "bf16")
    results = _sizes(lab, [weights])
    target = Target("smaller", results["as it is"].median / results["snapfs"].median, at_least=1.45)
    yield Comparison("Bytes stored for GPT-2's weights in bf16", results, [target], "MiB")


def _sizes(lab: LinkLab, folders: list[Path]) -> dict[str, Result]:
    """Store the folders with each tool, the peers tuned for size, and measure each store."""
    with lab.trial() as trial:
        stores = {name: trial.folder / name for name in ("snapfs", "restic", "desync")}
        stores["desync"].mkdir()
        lab.run(*peers.restic(lab, stores["restic"], "init"))
        for folder in folders:
            lab.snapfs("publish", folder.name, folder, "--store", stores["snapfs"])
            lab.run(*peers.restic(lab, stores["restic"], "backup", "--compression=max", folder))
            index = stores["desync"] / f"{folder.name}.caidx"
            lab.run(*peers.desync(lab, "tar", stores["desync"], "--index", index, folder))
        places = {name: [store] for name, store in stores.items()} | {"as it is": folders}
        return {
            name: Result(name, [sum(map(_bytes, tops)) / 2**20]) for name, tops in places.items()
        }


def _bytes(folder: Path) -> int:
    return sum(path.lstat().st_size for path in folder.rglob("*") if path.is_file())
