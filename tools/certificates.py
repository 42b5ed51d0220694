"""A throwaway certificate authority, and a certificate that it has issued for 127.0.0.1."""

import os
import subprocess
from pathlib import Path
from typing import NamedTuple


class Certificates(NamedTuple):
    authority: Path  # What a client has to trust.
    certificate: Path
    key: Path


def issue(folder: Path) -> Certificates:
    """Write the certificates and their keys into a new folder. They have RSA keys, as S3's do."""

    def request(name: str, *extensions: str, issuer: tuple[str, ...] = ()) -> None:
        command = ["openssl", "req", "-x509", "-config", os.devnull, "-days", "2", *issuer]
        command += ["-newkey", "rsa:2048", "-nodes", "-subj", f"/CN=snapfs benchmark {name}"]
        command += ["-keyout", f"{name}.key", "-out", f"{name}.pem"]
        command += [word for extension in extensions for word in ("-addext", extension)]
        env = os.environ | {"OPENSSL_CONF": os.devnull}
        done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(f"openssl could not make a certificate: {done.stderr[-1000:]}")

    folder.mkdir(mode=0o700)
    request("authority", "basicConstraints=critical,CA:TRUE", "keyUsage=critical,keyCertSign")
    issuer = "-CA", "authority.pem", "-CAkey", "authority.key"
    request("server", "subjectAltName=IP:127.0.0.1", issuer=issuer)
    return Certificates(folder / "authority.pem", folder / "server.pem", folder / "server.key")
