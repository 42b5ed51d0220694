"""What every test gets: its own store, cache and state, and real servers on request."""

import json
import os
import re
import subprocess
import sys
from contextlib import ExitStack

import pytest
from hypothesis import HealthCheck, settings

# The examples are seeded and have no deadlines, so a run gives the same result on a busy machine.
settings.register_profile(
    "quick",
    derandomize=True,
    max_examples=50,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.register_profile(
    "thorough", settings.get_profile("quick"), derandomize=False, max_examples=2000
)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))


def _on_moto():
    from tools import servers

    return not (servers.find("minio") or os.environ.get("CI"))


def pytest_runtest_setup(item):
    if item.get_closest_marker("minio") and _on_moto():
        pytest.skip("needs MinIO: moto checks no keys, policies or checksums")
    if item.get_closest_marker("gpu") and not os.path.exists("/dev/nvidiactl"):
        pytest.skip("needs an NVIDIA GPU")


def _isolate(patch, folder):
    for name in tuple(os.environ):
        if name.startswith(("SNAPFS_", "AWS_")):
            patch.delenv(name)
    for name in ("store", "cache", "state"):
        patch.setenv(f"SNAPFS_{name.upper()}", str(folder / name))
    patch.setenv("SNAPFS_CONFIG", os.devnull)
    patch.setenv("AWS_CONFIG_FILE", str(folder / "aws-config"))
    patch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(folder / "aws-credentials"))
    patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    # A test that names no server must not reach the real S3.
    patch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:1")
    patch.setenv("MINIO_UPDATE", "off")
    patch.setenv("no_proxy", f"127.0.0.1,localhost,{os.environ.get('no_proxy', '')}")


@pytest.fixture(scope="session", autouse=True)
def _isolated_session(tmp_path_factory):
    """Keep module- and session-scoped fixtures away from the user's own store too."""
    with pytest.MonkeyPatch.context() as patch:
        _isolate(patch, tmp_path_factory.mktemp("session"))
        yield


@pytest.fixture
def last():
    """An ExitStack that closes after a test's other fixtures, because `home` asks for it first."""
    with ExitStack() as stack:
        yield stack


@pytest.fixture(autouse=True)
def home(last, tmp_path_factory, monkeypatch):
    """The folder that holds this test's `store`, `cache` and `state`. It is not in `tmp_path`."""
    folder = tmp_path_factory.mktemp("home")
    _isolate(monkeypatch, folder)
    return folder


def warnings_in(stderr):
    """Return a command's warnings, but none about a mount that a parallel test has stopped."""
    return re.findall(r"warning(?!: the mount at .* doesn't answer\. Check its server\.).*", stderr)


class Cli:
    """Runs `snapfs` in a new process, as a user would."""

    command = (sys.executable, "-m", "snapfs")

    def __call__(self, *arguments, status=0, env=None, timeout=120, **options):
        """Run a command, check its exit status (unless `status` is None), and return it."""
        done = subprocess.run(
            [*self.command, *map(str, arguments)],
            env=os.environ | (env or {}),
            capture_output=True,
            text=True,
            errors="surrogateescape",
            timeout=timeout,
            **options,
        )
        assert "Traceback (most recent call last)" not in done.stderr, done.stderr
        assert status in (None, done.returncode), f"exit status {done.returncode}: {done.stderr}"
        return done

    def json(self, *arguments, **options):
        return json.loads(self("--json", *arguments, **options).stdout)

    def fails(self, *arguments, status=1, **options):
        """Run a command that must fail, and return its message."""
        return self(*arguments, status=status, **options).stderr


@pytest.fixture(scope="session")
def cli():
    return Cli()


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    """One S3 server for the whole run. It is MinIO, or moto if MinIO is missing outside CI."""
    from tools import servers

    start = servers.moto if _on_moto() else servers.minio
    with start(tmp_path_factory.mktemp("minio")) as server:
        yield server


@pytest.fixture
def bucket(home, last, minio, monkeypatch):
    """The URL of a store in a new bucket, which also becomes this test's SNAPFS_STORE."""
    url = minio.bucket()
    # Replicas and mounts write working sets and pins until other fixtures have stopped them.
    last.callback(minio.remove, url)
    for name, value in (minio.environment() | {"SNAPFS_STORE": url}).items():
        monkeypatch.setenv(name, value)
    return url


@pytest.fixture
def link(bucket, minio, monkeypatch):
    """A proxy between this test and its `bucket` that counts, delays and breaks requests."""
    from tools.link import Link

    with Link(minio.port) as shaped:
        monkeypatch.setenv("AWS_ENDPOINT_URL", shaped.endpoint)
        yield shaped
