"""Throwaway keys for an encrypted, signed store. A bundle's host may lack ssh-keygen."""

from pathlib import Path
from typing import NamedTuple

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.serialization import (
    Encoding,
    NoEncryption,
    PrivateFormat,
    PublicFormat,
)

from snapfs.crypto import key


class Keys(NamedTuple):
    id: str  # That of the key in `key_file`.
    key_file: Path
    signing_key: Path
    allowed_signers: Path  # It lists only `signing_key`.

    def variables(self) -> dict[str, str]:
        """Return the environment in which snapfs uses the three files."""
        return {f"SNAPFS_{name.upper()}": str(getattr(self, name)) for name in self._fields[1:]}


def make(folder: Path) -> Keys:
    """Make the files in a new folder."""
    folder.mkdir(0o700)
    id = key.create(str(folder / "key")).id
    keys = Keys(id, folder / "key", folder / "signing-key", folder / "allowed-signers")
    signer = Ed25519PrivateKey.generate()
    keys.signing_key.touch(0o600)
    keys.signing_key.write_bytes(
        signer.private_bytes(Encoding.PEM, PrivateFormat.OpenSSH, NoEncryption())
    )
    public = signer.public_key().public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH)
    keys.allowed_signers.write_text(f"{folder.name}@example.test {public.decode()}\n")
    return keys
