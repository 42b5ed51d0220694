"""Signing refs with an OpenSSH Ed25519 key, and checking them.

The signed bytes are those of OpenSSH's SSHSIG, in the namespace `snapfs`. So `ssh-keygen -Y verify`
can check a ref, and no signature for another purpose, such as a login or a commit, passes for one.
"""

import hashlib
import re
from contextlib import suppress

from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from msgspec.structs import replace

from snapfs.crypto import files, ssh
from snapfs.errors import UsageError
from snapfs.format.ref import Ref, Target
from snapfs.text import printable

_MAKE_ONE = "`ssh-keygen -t ed25519 -N '' -f FILE` makes one."


class SigningKey:
    def __init__(self, path: str) -> None:
        # It is slow to load, and checking a signature doesn't need it.
        from cryptography.hazmat.primitives.serialization import load_ssh_private_key

        what = f"signing_key {printable(path)}"
        if path.endswith(".pub"):
            raise UsageError(f"{what} is a public key. Give the file without .pub.")
        text = files.read(path, "signing_key", is_secret=True)
        try:
            key = load_ssh_private_key(text.encode(), password=None)
        except (TypeError, ValueError, UnsupportedAlgorithm) as error:
            if re.search("password|bcrypt", str(error)):
                raise UsageError(
                    f"{what} has a passphrase, and snapfs signs without a person present. "
                    f"Give it a key without one: {_MAKE_ONE}"
                ) from None
            raise UsageError(
                f"{what} is damaged, or is not a private key in OpenSSH's format. {_MAKE_ONE}"
            ) from None
        if not isinstance(key, Ed25519PrivateKey):
            raise UsageError(f"{what} is not an Ed25519 key. {_MAKE_ONE}")
        self._key = key
        self.public = key.public_key().public_bytes_raw()

    def sign(self, ref: Ref, target: Target) -> Target:
        return replace(target, signature=self.public + self._key.sign(_signed_bytes(ref, target)))


def signer_of(ref: Ref, target: Target) -> bytes | None:
    """Return the public key that signed this target for this ref, if one did."""
    public, signature = target.signature[:32], target.signature[32:]
    with suppress(InvalidSignature, ValueError):
        Ed25519PublicKey.from_public_bytes(public).verify(signature, _signed_bytes(ref, target))
        return public
    return None


def _signed_bytes(ref: Ref, target: Target) -> bytes:
    message = f"ref {ref.name}:{ref.tag}\nsnapshot {target.id}\ntime {target.created}\n"
    digest = hashlib.sha512(message.encode()).digest()
    return b"SSHSIG" + ssh.strings(ssh.NAMESPACE.encode(), b"", b"sha512", digest)
