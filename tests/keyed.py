"""Keys for tests, and the settings of a worker that encrypts, signs and checks."""

import subprocess
from pathlib import Path

import snapfs


def new_key(path):
    snapfs.Client().key_new(path)
    return path


def new_signing_key(path, *options):
    """Make a key pair with ssh-keygen, and return the private key's path."""
    command = "ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-C", "", *options, "-f", path
    subprocess.run(command, check=True)
    return path


def signer_line(signing_key, options=""):
    """Return the line of `allowed_signers` for a private key."""
    return f"ci@example.com {options} {Path(f'{signing_key}.pub').read_text().strip()}\n"


def signing_variables(folder):
    signing_key = new_signing_key(folder / "signing-key")
    (folder / "allowed-signers").write_text(signer_line(signing_key))
    return {
        "SNAPFS_SIGNING_KEY": str(signing_key),
        "SNAPFS_ALLOWED_SIGNERS": str(folder / "allowed-signers"),
    }


def protect(monkeypatch, folder, *, encrypt=True, sign=True):
    """Set keys in the environment, and make the environment's store an encrypted one."""
    if sign:
        for name, value in signing_variables(folder).items():
            monkeypatch.setenv(name, value)
    if encrypt:
        monkeypatch.setenv("SNAPFS_KEY_FILE", str(new_key(folder / "key")))
        snapfs.Client().init()
