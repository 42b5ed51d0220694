"""The other tools, each with the settings that make it fastest on these links."""

import os
import shlex
import shutil
import subprocess
from pathlib import Path

from tools.benchmarks.lab import Lab, Trial, wait_until

_FOLDERS = f"{Path(__file__).resolve().parents[2]}/.tools/peers/bin:/usr/local/lib/snapfs/bin"

# Download sixteen ranges at once, straight into the target file, without checksums or unnecessary
# requests.
DOWNLOAD = shlex.split(
    "--transfers=16 --checkers=16 --multi-thread-streams=16 --multi-thread-cutoff=8M "
    "--multi-thread-chunk-size=8M --ignore-checksum --inplace --no-check-dest --use-server-modtime "
    "--s3-no-head-object --local-no-preallocate --fast-list"
)

_MOUNT = shlex.split(
    "--read-only --no-checksum --use-server-modtime --dir-cache-time=1h --attr-timeout=1h "
    "--vfs-fast-fingerprint --poll-interval=0"
)
# Sequential reads are fastest with parallel ranges. Scattered reads and `mmap` are fastest with a
# cache of small ranges.
STREAMING = ["--vfs-read-chunk-streams=16", "--vfs-read-chunk-size=4M", "--buffer-size=64M"]
CACHING = ["--vfs-cache-mode=full", "--vfs-read-chunk-size=1M", "--buffer-size=4M"]
CACHED_STREAMING = ["--vfs-cache-mode=full", "--vfs-read-ahead=256M", *STREAMING]
SEEKING = ["--vfs-read-chunk-size=64k", "--buffer-size=0", "--vfs-read-wait=0"]

# On the fast profile, the best backend and settings depend on the machine, so several are raced.
# Direct I/O lets the kernel pass on large reads whole. The HTTP backend takes less CPU in a mount.
_DIRECT = ["--direct-io", "--buffer-size=64M"]
FAST_MOUNTS = {
    "16 streams": ("http", STREAMING),
    "8 streams, direct I/O": (
        "http",
        ["--vfs-read-chunk-streams=8", "--vfs-read-chunk-size=8M", *_DIRECT],
    ),
    "1 stream, direct I/O": ("http", ["--vfs-read-chunk-size=0", *_DIRECT]),
}
_LARGE = [*DOWNLOAD, "--multi-thread-chunk-size=32M", "--multi-thread-write-buffer-size=1M"]
FAST_DOWNLOADS = {
    "S3, 16 streams": ("s3", _LARGE),
    "HTTP, 4 streams": ("http", [*_LARGE, "--multi-thread-streams=4"]),
}


def program(name: str) -> str:
    found = shutil.which(name, path=_FOLDERS) or shutil.which(name)
    if not found:
        raise FileNotFoundError(f"{name} is missing: `tools/setup bench` installs it")
    return found


def rclone(where: Lab | Trial, *arguments: object) -> list[object]:
    remote = "--s3-provider=Minio", "--s3-env-auth", "--s3-no-check-bucket"
    url = where.env["AWS_ENDPOINT_URL"]
    remote += f"--s3-endpoint={url}", f"--http-url={url}"
    if authority := where.env.get("SSL_CERT_FILE"):
        remote += (f"--ca-cert={authority}",)
    return [program("rclone"), f"--config={os.devnull}", *remote, *arguments]


def upload(lab: Lab, source: Path, name: str) -> None:
    """Put a folder's files into the lab's bucket as they are, under `name`."""
    flags = "--transfers=8", "--no-check-dest", "--s3-no-head", "--s3-disable-checksum", "-L"
    lab.run(*rclone(lab, "copy", *flags, source, f":s3:{lab.bucket}/{name}"))


def download(trial: Trial, name: str, settings: list[str] = DOWNLOAD, backend: str = "s3") -> Path:
    target = trial.folder / name
    trial.run(*rclone(trial, "copy", *settings, f":{backend}:{trial.lab.bucket}/{name}/", target))
    return target


def rclone_mount(trial: Trial, name: str, settings: list[str], backend: str = "s3") -> Path:
    point = trial.folder / "rclone"
    cache = f"--cache-dir={trial.folder / 'rclone-cache'}"
    remote = f":{backend}:{trial.lab.bucket}/{name}/"
    return _mount(trial, point, rclone(trial, "mount", *_MOUNT, *settings, cache, remote, point))


def restic(where: Lab | Trial, repository: str | Path, *arguments: object) -> list[object]:
    """A restic command on a folder, or on the repository with that name in the lab's bucket."""
    if isinstance(repository, str):
        bucket = where.bucket if isinstance(where, Lab) else where.lab.bucket
        repository = f"s3:{where.env['AWS_ENDPOINT_URL']}/{bucket}/{repository}"
    access = f"--repo={repository}", "--password-command=echo benchmark", "--quiet"
    tuning = "--option=s3.connections=32", f"--cache-dir={where.folder / 'restic-cache'}"
    return [program("restic"), *access, *tuning, *arguments]


def restic_mount(trial: Trial, repository: str, source: Path) -> Path:
    point = trial.folder / "restic"
    _mount(trial, point, restic(trial, repository, "mount", "--no-lock", point))
    return point / "snapshots" / "latest" / source.relative_to("/")


def desync(where: Lab | Trial, verb: str, store: str | Path, *arguments: object) -> list[object]:
    """A desync command on a folder, or on the store with that name in the lab's bucket."""
    if isinstance(store, str):
        bucket = where.bucket if isinstance(where, Lab) else where.lab.bucket
        store = f"s3+{where.env['AWS_ENDPOINT_URL']}/{bucket}/{store}?lookup=path"
    keys = [
        f"S3_ACCESS_KEY={where.env['AWS_ACCESS_KEY_ID']}",
        f"S3_SECRET_KEY={where.env['AWS_SECRET_ACCESS_KEY']}",
        f"S3_REGION={where.env['AWS_DEFAULT_REGION']}",
    ]
    return [
        "env",
        *keys,
        program("desync"),
        verb,
        "--concurrency=32",
        f"--store={store}",
        *arguments,
    ]


def desync_mount(trial: Trial, store: str, index: Path) -> Path:
    point = trial.folder / "desync"
    return _mount(trial, point, desync(trial, "mount-index", store, index, point)) / index.stem


def _mount(trial: Trial, point: Path, command: list[object]) -> Path:
    point.mkdir()
    server = trial.start(*command)
    trial.cleanup.callback(subprocess.run, ["umount", "--lazy", point], capture_output=True)
    wait_until(lambda: os.path.ismount(point) or server.poll() is not None, f"a mount at {point}")
    if server.returncode is not None:
        raise RuntimeError(f"no mount came up at {point}")
    return point
