"""A real image registry on 127.0.0.1, for tests and benchmarks: Debian's `docker-registry`.

with registry.running(folder) as server:
    server.push(layout, "team/app:v1")     # 127.0.0.1:PORT/team/app:v1
"""

import json
import os
import shutil
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from tools.certificates import Certificates
from tools.servers import free_ports

# Where tools/setup unpacks the registry. Installing its package would start a daemon.
PROGRAMS = Path(__file__).resolve().parent.parent / ".tools" / "registry"
USER, PASSWORD = "snapfs-test", "snapfs-test-password"
# The registry takes only bcrypt, which Python lacks. This is PASSWORD at the lowest cost.
_HASH = "$2a$04$snapfssnapfssnapfssnaevNj1tJ7l8ya./VbAIQqKDd1OcW2dIKS"
START_SECONDS = 60


class Registry:
    def __init__(self, folder: Path, port: int, prefix: Sequence[str], auth: bool) -> None:
        self.port = port
        self.host = f"127.0.0.1:{port}"
        self._folder, self._prefix, self._auth = folder, prefix, auth

    def push(self, layout: Path | str, name: str, *options: str) -> str:
        """Push an OCI layout, DIR[:TAG], as NAME[:TAG], and return the image's full name.

        Every platform is pushed. The blobs and manifests stay as they are, unless `options` for
        `skopeo copy` ask for a change.
        """
        command = [*self._prefix, _require("skopeo"), "--insecure-policy", "copy", "--quiet"]
        command += ["--all", "--dest-tls-verify=false", *(options or ["--preserve-digests"])]
        command += [f"--dest-creds={USER}:{PASSWORD}" if self._auth else "--dest-no-creds"]
        command += [f"oci:{layout}", f"docker://{self.host}/{name}"]
        done = subprocess.run(command, env=_environment(self._folder), capture_output=True)
        if done.returncode:
            raise RuntimeError(f"skopeo could not push {name}: {done.stderr.decode()[-2000:]}")
        return f"{self.host}/{name}"


@contextmanager
def running(
    folder: Path,
    *,
    port: int | None = None,
    basic_auth: bool = False,
    token_auth: dict[str, str] | None = None,
    tls: Certificates | None = None,
    storage: Path | None = None,
    prefix: Sequence[str] = (),
) -> Iterator[Registry]:
    """Run a registry in `folder`, which is removed afterwards.

    With `basic_auth` it takes USER and PASSWORD. `token_auth` is the `auth.token` section of its
    configuration. The images are kept in `storage` if that is given, so that several registries
    can share them. `prefix` is a command, such as `nsenter --net=FILE`, that must exec the rest of
    its arguments. It comes before the registry and every push.
    """
    port = port or free_ports(1)[0]
    folder.mkdir(parents=True, exist_ok=True)
    http: dict[str, object] = {"addr": f"127.0.0.1:{port}", "secret": "snapfs-test"}
    config = {
        "version": "0.1",
        "storage": {"filesystem": {"rootdirectory": str(storage or folder / "data")}},
        "http": http,
    }
    if tls:
        http["tls"] = {"certificate": str(tls.certificate), "key": str(tls.key)}
    if basic_auth:
        (folder / "htpasswd").write_text(f"{USER}:{_HASH}\n")
        config["auth"] = {"htpasswd": {"realm": "snapfs-test", "path": str(folder / "htpasswd")}}
    if token_auth:
        config["auth"] = {"token": token_auth}
    (folder / "config.yml").write_text(json.dumps(config))
    # The parent-death signal ends the server even if this process is killed.
    command = [*prefix, "setpriv", "--pdeathsig", "KILL", _require("docker-registry")]
    log = folder / "server.log"
    with log.open("wb") as output:
        process = subprocess.Popen(
            [*command, "serve", str(folder / "config.yml")],
            env=_environment(folder),
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
        )
    try:
        # Its port may be in another network namespace, so only its log can say that it is up.
        deadline = time.monotonic() + START_SECONDS
        while b"listening on" not in log.read_bytes():
            if process.poll() is not None or time.monotonic() > deadline:
                tail = log.read_text(errors="replace")[-2000:]
                raise RuntimeError(f"docker-registry did not start. Its log ends:\n{tail}")
            time.sleep(0.02)
        yield Registry(folder, port, prefix, "auth" in config)
    finally:
        process.kill()
        process.wait()
        shutil.rmtree(folder, ignore_errors=True)


def _environment(folder: Path) -> dict[str, str]:
    return {"PATH": os.environ["PATH"], "HOME": str(folder)}


def _require(program: str) -> str:
    if path := shutil.which(program) or shutil.which(program, path=PROGRAMS):
        return path
    raise FileNotFoundError(f"{program} is missing. Run tools/setup to install it.")
