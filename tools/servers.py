"""S3 servers on 127.0.0.1, for tests and benchmarks: MinIO, SeaweedFS, and moto as a last resort.

with servers.minio(folder) as server:
    url = server.bucket()                  # s3://bucket-1a2b/snapfs
    os.environ.update(server.environment())
"""

import os
import shutil
import signal
import socket
import subprocess
import sys
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import boto3
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

# Where tools/setup puts the programs that PATH lacks.
PROGRAMS = Path(__file__).resolve().parent.parent / ".tools" / "servers" / "bin"
KEY, SECRET, REGION = "snapfs-test", "snapfs-test-secret", "us-east-1"
# SeaweedFS needs about five seconds for its leader election, and many more on a busy machine.
START_SECONDS = 120
REMOVAL_TRIES = 50


class Server:
    def __init__(self, port: int) -> None:
        self.port = port
        self.endpoint = f"http://127.0.0.1:{port}"
        self.client = boto3.Session(KEY, SECRET, region_name=REGION).client(
            "s3",
            endpoint_url=self.endpoint,
            config=Config(retries={"total_max_attempts": 1}, proxies={}),
        )

    def environment(self, endpoint: str | None = None) -> dict[str, str]:
        """Return the AWS settings that reach this server, directly or through `endpoint`."""
        return environment(endpoint or self.endpoint)

    def bucket(self) -> str:
        """Create a new bucket, and return the URL of a store in it."""
        name = f"bucket-{uuid.uuid4().hex[:12]}"
        self.client.create_bucket(Bucket=name)
        return f"s3://{name}/snapfs"

    def remove(self, url: str) -> None:
        """Delete a bucket that `bucket` made, with all that is in it.

        The process that notes a start can outlive its replica, so an object may arrive after the
        bucket has been emptied. The bucket is then emptied again.
        """
        name = url.split("/")[2]
        for tries_left in reversed(range(REMOVAL_TRIES)):
            self._empty(name)
            try:
                self.client.delete_bucket(Bucket=name)
                return
            except ClientError as error:
                if error.response["Error"]["Code"] != "BucketNotEmpty" or not tries_left:
                    raise
            time.sleep(0.1)  # An upload that is under way is not listed yet.

    def _empty(self, name: str) -> None:
        for listing in self.client.get_paginator("list_objects_v2").paginate(Bucket=name):
            if objects := [{"Key": item["Key"]} for item in listing.get("Contents", ())]:
                self.client.delete_objects(Bucket=name, Delete={"Objects": objects})


def environment(endpoint: str) -> dict[str, str]:
    """Return the AWS settings that reach an endpoint with the keys that these servers take."""
    return {
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": REGION,
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_EC2_METADATA_DISABLED": "true",
    }


def find(program: str) -> str | None:
    return shutil.which(program) or shutil.which(program, path=PROGRAMS)


def free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [listener.getsockname()[1] for listener in sockets]


def minio(folder: Path, **settings: str):
    port, console = free_ports(2)
    return _running(
        [
            _require("minio"),
            "server",
            "--quiet",
            "--address",
            f"127.0.0.1:{port}",
            "--console-address",
            f"127.0.0.1:{console}",
            "--certs-dir",
            "certs",
            "data",
        ],
        folder,
        port,
        MINIO_ROOT_USER=KEY,
        MINIO_ROOT_PASSWORD=SECRET,
        MINIO_UPDATE="off",
        MINIO_BROWSER="off",
        **settings,
    )


def seaweedfs(folder: Path):
    names = [
        f"{part}.port{kind}"
        for part in ("s3", "master", "volume", "filer")
        for kind in ("", ".grpc")
    ]
    ports = free_ports(len(names))
    return _running(
        [_require("weed"), "server", "-s3", "-dir=.", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"]
        + ["-volume.max=200", "-master.volumeSizeLimitMB=256", "-volume.minFreeSpace=0"]
        + ["-s3.port.iceberg=0", "-master.telemetry=false"]
        + [f"-{name}={port}" for name, port in zip(names, ports, strict=True)],
        folder,
        ports[0],
        AWS_ACCESS_KEY_ID=KEY,
        AWS_SECRET_ACCESS_KEY=SECRET,
    )


def moto(folder: Path):
    (port,) = free_ports(1)
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    return _running(command, folder, port)


def _require(program: str) -> str:
    if path := find(program):
        return path
    raise FileNotFoundError(
        f"{program} is not on PATH. Install it, or install micromamba or conda and run tools/setup."
    )


@contextmanager
def _running(command: list[str], folder: Path, port: int, **settings: str) -> Iterator[Server]:
    folder.mkdir(parents=True, exist_ok=True)
    log = folder / "server.log"
    variables = {"PATH": os.environ["PATH"], "HOME": str(folder), **settings}
    with log.open("wb") as output:
        # The parent-death signal ends the server even if this process is killed.
        process = subprocess.Popen(
            ["setpriv", "--pdeathsig", "KILL", *command],
            cwd=folder,
            env=variables | {"AWS_EC2_METADATA_DISABLED": "true"},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
        )
    server = Server(port)
    try:
        deadline = time.monotonic() + START_SECONDS
        while not _takes_writes(server):
            if process.poll() is not None or time.monotonic() > deadline:
                tail = log.read_text(errors="replace")[-2000:]
                raise RuntimeError(f"{command[0]} did not start. Its log ends:\n{tail}")
            time.sleep(0.1)
        yield server
    finally:
        server.client.close()
        process.send_signal(signal.SIGKILL)
        process.wait()
        shutil.rmtree(folder, ignore_errors=True)


def _takes_writes(server: Server) -> bool:
    with suppress(BotoCoreError, ClientError):
        with suppress(ClientError):
            server.client.create_bucket(Bucket="ready")
        server.client.put_object(Bucket="ready", Key="ready", Body=b"ready")
        return True
    return False
