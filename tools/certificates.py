"""A throwaway certificate authority, and a certificate that it has issued for 127.0.0.1."""

import os
import subprocess
from pathlib import Path
from typing import NamedTuple

SYSTEM_AUTHORITIES = Path("/etc/ssl/certs/ca-certificates.crt")


class Certificates(NamedTuple):
    # The system's authorities and the throwaway one. A real client has to load the system's too,
    # and that takes longer than its handshake.
    authorities: Path
    certificate: Path
    key: Path

    def trust(self, env: dict[str, str]) -> None:
        """Change an environment so that its programs trust `authorities` and nothing else."""
        for name in ("AWS_CA_BUNDLE", "REQUESTS_CA_BUNDLE", "SSL_CERT_DIR"):
            env.pop(name, None)
        env["SSL_CERT_FILE"] = str(self.authorities)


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
    system = SYSTEM_AUTHORITIES.read_bytes() if SYSTEM_AUTHORITIES.exists() else b""
    (folder / "trusted.pem").write_bytes((folder / "authority.pem").read_bytes() + system)
    return Certificates(folder / "trusted.pem", folder / "server.pem", folder / "server.key")
