"""What TLS and a role's credentials add to a restore, which is how real workers reach a bucket."""

import json
import secrets
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import boto3
from botocore.config import Config

from tools import certificates, nginx, servers
from tools.benchmarks.lab import Comparison, LinkLab, Target, Trial
from tools.benchmarks.workload import Workload

# The working set is the same 64 MiB as that of a larger heap.
HEAP_MIB = 256
# The keys of an ECS task's role last as long. Clients refresh keys that are close to their end.
KEY_SECONDS = 6 * 3600

# nginx ends TLS in front of the link. It passes on the Host header, which the signature covers.
_SITE = """
access_log off;
upstream link {{ server 127.0.0.1:{link}; keepalive 64; }}
server {{
    listen 127.0.0.1:{port} ssl backlog=1024;
    {tls}
    location / {{
        proxy_pass http://link;
        proxy_http_version 1.1;
        proxy_set_header Host $http_host;
        proxy_set_header Connection "";
        proxy_buffering off;
        proxy_buffer_size 256k;
        proxy_buffers 4 256k;
    }}
}}
"""


def role(lab: LinkLab):
    server = Workload(lab, "heap_server.py", HEAP_MIB)
    with server.running("/answer") as pid:
        server.checkpoint(pid, "heap")
    server.record("heap")
    restore = server.restore("heap")

    (port,) = servers.free_ports(1)
    tls = certificates.issue(lab.folder / "tls")
    site = _SITE.format(link=lab.link.port, port=port, tls=nginx.tls_directives(tls))
    lab.cleanup.enter_context(nginx.running(lab.folder / "nginx", site, port))
    role_settings = lab.cleanup.enter_context(_credentials_endpoint(_temporary_keys(lab.server)))

    def with_tls(trial: Trial) -> None:
        tls.trust(trial.env)
        trial.env["AWS_ENDPOINT_URL"] = f"https://127.0.0.1:{port}"
        restore(trial)

    def with_role(trial: Trial) -> None:
        del trial.env["AWS_ACCESS_KEY_ID"], trial.env["AWS_SECRET_ACCESS_KEY"]
        trial.env |= role_settings
        with_tls(trial)

    results = lab.race(
        "worker",
        {
            "snapfs, plain HTTP and keys": restore,
            "snapfs, TLS and keys": with_tls,
            "snapfs, TLS and a role": with_role,
        },
    )
    plain, _, real = results.values()
    later = real.median - plain.median
    target = Target("added by TLS and a role", later, at_most=0.25, unit=" s")
    yield Comparison("First answer of a recorded heap, with TLS and a role", results, [target])


def _temporary_keys(server: servers.Server) -> dict[str, str]:
    """Return keys from MinIO's own STS, in the form that a container's endpoint gives them."""
    session = boto3.Session(servers.KEY, servers.SECRET, region_name=servers.REGION)
    sts = session.client("sts", endpoint_url=server.endpoint, config=Config(proxies={}))
    with closing(sts):
        keys = sts.assume_role(
            RoleArn="arn:aws:iam::000000000000:role/worker",
            RoleSessionName="benchmark",
            DurationSeconds=KEY_SECONDS,
        )["Credentials"]
    return {
        "AccessKeyId": keys["AccessKeyId"],
        "SecretAccessKey": keys["SecretAccessKey"],
        "Token": keys["SessionToken"],
        "Expiration": keys["Expiration"].strftime("%Y-%m-%dT%H:%M:%SZ"),
    }


@contextmanager
def _credentials_endpoint(keys: dict[str, str]) -> Iterator[dict[str, str]]:
    """Serve the keys on 127.0.0.1, and yield the settings that lead a client there."""
    token = secrets.token_hex()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            is_allowed = self.headers["Authorization"] == token
            body = json.dumps(keys if is_allowed else {}).encode()
            self.send_response(200 if is_allowed else 403)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_: object) -> None:
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as endpoint:
        threading.Thread(target=endpoint.serve_forever, daemon=True).start()
        try:
            yield {
                "AWS_CONTAINER_CREDENTIALS_FULL_URI": f"http://127.0.0.1:{endpoint.server_port}/",
                "AWS_CONTAINER_AUTHORIZATION_TOKEN": token,
            }
        finally:
            endpoint.shutdown()
