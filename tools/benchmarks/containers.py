"""A Debian image with torch and GPT-2: time to its first answer, and the bytes of a rebuild."""

import json
import os
import subprocess
import tarfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from snapfs.restore.criu import program as criu
from snapfs.restore.description import ImageSettings
from snapfs.restore.runtimes.container import spec
from tools.benchmarks import peers
from tools.benchmarks.lab import WORKLOADS, Comparison, LinkLab, Result, Target, Trial, expect
from tools.benchmarks.restores import RECORDED
from tools.benchmarks.workload import Workload
from tools.nodes.images import chain_id

COLD, RESTORED = "download, unpack, cold start", "download, unpack, `runc restore`"
CHANGE, CHANGED_FOLDERS = "jinja2==3.1.4", "opt/packages/jinja2"

# Each layer is unpacked while it arrives, all at once, and an overlay joins them.
_UNPACK = "sh", "-c", 'to=$1; shift; "$@" | tar -xz --numeric-owner -C "$to"', "sh"


class BuiltImage:
    def __init__(self, *flags: str) -> None:
        self.spec = subprocess.check_output([WORKLOADS / "build-image", *flags], text=True).strip()
        layout, _, tag = self.spec.removeprefix("oci:").rpartition(":")
        self._layout = Path(layout)
        listed = json.loads((self._layout / "index.json").read_text())["manifests"]
        (item,) = (item for item in listed if tag in item["annotations"].values())
        manifest = json.loads(self._blob(item).read_text())
        self.layers = [self._blob(layer) for layer in manifest["layers"]]
        config = json.loads(self._blob(manifest["config"]).read_text())
        self.settings, self.chain = config["config"], chain_id(config["rootfs"]["diff_ids"])

    def _blob(self, item: dict) -> Path:
        return self._layout / "blobs" / item["digest"].replace(":", "/")


class StockRunc:
    """runc alone, with the layers and the dump in the bucket as plain objects."""

    def __init__(self, server: Workload, image: BuiltImage, command: list[str]) -> None:
        self._server, self._lab, self._image = server, server.lab, image
        settings = ImageSettings(env=image.settings["Env"], workdir=image.settings["WorkingDir"])
        self._config = spec.from_image(settings, command, lambda _: b"") | {
            "root": {"path": "root"}
        }
        for layer in image.layers:
            peers.upload(self._lab, layer, "layers")
        self._unpacked = self._unpack(self._lab)
        with self._lab.trial() as trial:
            self._start(trial, self._unpacked, "run")
            expect(server.ask("/answer"), server.right["/answer"])
            server.ask("/ping")
            images = trial.folder / "images"
            self._runc(trial, "checkpoint", "--image-path", images, "--work-path", trial.folder)
            peers.upload(self._lab, images, "images")

    def cold_start(self, trial: Trial) -> None:
        with trial.timed():
            self._start(trial, self._unpack(trial), "run")
            expect(self._server.ask("/answer"), self._server.right["/answer"])

    def restore(self, has_image: bool):
        def contender(trial: Trial) -> None:
            with trial.timed(), ThreadPoolExecutor() as pool:
                images = pool.submit(peers.download, trial, "images")
                layers = self._unpacked if has_image else self._unpack(trial)
                paths = "--image-path", images.result(), "--work-path", trial.folder
                self._start(trial, layers, "restore", *paths)
                expect(self._server.ask("/answer"), self._server.right["/answer"])

        return contender

    def _unpack(self, where: LinkLab | Trial) -> list[Path]:
        def unpack(layer: Path) -> Path:
            (folder := where.folder / layer.name[:12]).mkdir()
            remote = f":s3:{self._lab.bucket}/layers/{layer.name}"
            where.run(*_UNPACK, folder, *peers.rclone(where, "cat", "--buffer-size=512M", remote))
            return folder

        with ThreadPoolExecutor() as pool:
            return list(pool.map(unpack, self._image.layers))

    def _start(self, trial: Trial, layers: list[Path], *arguments: object) -> None:
        root, upper, work = folders = [trial.folder / name for name in ("root", "upper", "work")]
        for folder in folders:
            folder.mkdir()
        lower = ":".join(map(str, reversed(layers)))
        options = f"lowerdir={lower},upperdir={upper},workdir={work},volatile"
        trial.run("mount", "-t", "overlay", "-o", options, "overlay", root, watch=False)
        trial.cleanup.callback(trial.run, "umount", "--lazy", root)
        (trial.folder / "config.json").write_text(json.dumps(self._config))
        trial.cleanup.callback(self._runc, trial, "delete", "--force")
        self._runc(trial, *arguments, "--detach", "--bundle", trial.folder)

    def _runc(self, trial: Trial, *arguments: object) -> None:
        path = f"{os.path.dirname(criu.find())}:{os.environ['PATH']}"
        log = trial.folder / "runc.log"
        command = (
            "runc",
            "--root",
            trial.folder / "runc",
            "--log",
            log,
            *arguments,
            trial.folder.name,
        )
        silent = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
        if subprocess.run(
            [*map(str, command)], env=trial.env | {"PATH": path}, **silent
        ).returncode:
            raise RuntimeError(log.read_text())


def container(lab: LinkLab):
    image, server = BuiltImage(), Workload(lab, "gpt2_server.py")
    command = [*image.settings["Entrypoint"], str(server.port)]
    flags = "--rootfs", image.spec, "--ready", f"tcp:{server.port}", "--detach"
    started = lab.snapfs("run", "gpt2", *flags, "--", *command)
    try:
        server.right["/answer"] = server.ask("/answer")
    finally:
        lab.snapfs("stop", started["replica"], "--grace=0")
    server.record("gpt2")
    stock = StockRunc(server, image, command)
    contenders = {
        RECORDED: server.restore("gpt2"),
        COLD: stock.cold_start,
        RESTORED: stock.restore(has_image=False),
        "download, `runc restore`, image already unpacked": stock.restore(has_image=True),
    }
    results = lab.race("worker", contenders)
    results["floor"] = server.floor("gpt2")
    ours = results[RECORDED].median
    targets = [
        Target("sooner than a cold start", results[COLD].median / ours, at_least=3),
        Target("sooner than `runc restore`", results[RESTORED].median / ours, at_least=1.5),
    ]
    yield Comparison("GPT-2 in a Debian container, on runc", results, targets, chart=True)


def rebuild(lab: LinkLab):
    before, after = BuiltImage(), BuiltImage("--change", CHANGE)
    first = lab.snapfs("publish", "image", "--rootfs", before.spec)
    second = lab.snapfs("publish", "image", "--rootfs", after.spec)
    (layer,) = set(after.layers) - set(before.layers)
    with tarfile.open(layer, "r|gz") as archive:
        package = sum(entry.size for entry in archive if entry.name.startswith(CHANGED_FOLDERS))
    sizes = {
        "snapfs, the first image": first["uploaded_bytes"],
        "snapfs, the rebuilt image": second["uploaded_bytes"],
        "the package's own files": package,
        "the new layer, which a registry would take": layer.stat().st_size,
    }
    results = {name: Result(name, [size / 2**20]) for name, size in sizes.items()}
    yield Comparison(f"Bytes uploaded for a rebuild with `{CHANGE}`", results, unit="MiB")
