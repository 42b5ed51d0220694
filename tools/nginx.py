"""nginx on 127.0.0.1, for tests and benchmarks: the shipped cache, or any other site."""

import json
import os
import shutil
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tools.certificates import Certificates
from tools.servers import START_SECONDS, Server, free_ports

SHIPPED = Path(__file__).with_name("deploy") / "nginx.conf"

_MAIN = """
daemon off;
user root;
pid nginx.pid;
worker_processes auto;
events {{ worker_connections 1024; }}
http {{
    sendfile on;
    {folders}
    include site.conf;
}}
"""


def allow_anonymous_reads(server: Server, store: str) -> None:
    """Give a store's bucket the shipped policy for a cache, with this machine as the cache."""
    _, _, bucket, prefix = store.split("/", 3)
    text = (SHIPPED.parent / "policies" / "cache.json").read_text()
    policy = json.loads(text.replace("BUCKET", bucket).replace("PREFIX", prefix))
    for statement in policy["Statement"]:
        statement["Condition"]["IpAddress"]["aws:SourceIp"] = "127.0.0.1/32"
    server.client.put_bucket_policy(Bucket=bucket, Policy=json.dumps(policy))


@contextmanager
def cache(folder: Path, store_port: int) -> Iterator[str]:
    """Run the shipped cache, empty, in front of a port on this machine, and yield its URL.

    Only the EDIT lines of its configuration change.
    """
    (port,) = free_ports(1)
    text = SHIPPED.read_text().replace("/var/cache/nginx-snapfs", str(folder / "cache"))
    text = text.replace(":9000;", f":{store_port};").replace(":8080;", f":{port};")
    with running(folder, f"access_log access.log;\n{text}", port):
        yield f"http://127.0.0.1:{port}"


def tls_directives(tls: Certificates) -> str:
    """Return a server block's settings for TLS, with the cipher that S3 prefers."""
    return (
        f"ssl_certificate {tls.certificate}; ssl_certificate_key {tls.key}; "
        "ssl_protocols TLSv1.3; ssl_conf_command Ciphersuites TLS_AES_128_GCM_SHA256;"
    )


@contextmanager
def running(folder: Path, site: str, port: int) -> Iterator[None]:
    """Run nginx in a new folder. `site` is the inside of its http block.

    It must listen on `port`, and name its `access_log`.
    """
    if not (program := shutil.which("nginx", path=f"{os.environ['PATH']}:/usr/sbin")):
        raise FileNotFoundError("nginx is missing: tools/setup installs it")
    folder.mkdir()
    (folder / "site.conf").write_text(site)
    kinds = "client_body", "proxy", "fastcgi", "uwsgi", "scgi"
    folders = " ".join(f"{kind}_temp_path {kind};" for kind in kinds)
    (folder / "nginx.conf").write_text(_MAIN.format(folders=folders))
    command = [program, "-p", folder, "-c", "nginx.conf", "-e", "error.log"]
    with subprocess.Popen(["setpriv", "--pdeathsig", "TERM", *command]) as process:
        try:
            deadline = time.monotonic() + START_SECONDS
            while not _listens(port):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"nginx did not start: {(folder / 'error.log').read_text()}")
                time.sleep(0.02)
            yield
        finally:
            process.terminate()


def _listens(port: int) -> bool:
    with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
        return True
    return False
