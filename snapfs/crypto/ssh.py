"""How OpenSSH writes public keys. This needs no `cryptography`, which is slow to load."""

import hashlib
from binascii import b2a_base64

NAMESPACE = "snapfs"
KEY_TYPE = "ssh-ed25519"


def encoded(public: bytes) -> str:
    """Return a public key as it stands in a .pub file, after its type."""
    return b2a_base64(strings(KEY_TYPE.encode(), public), newline=False).decode()


def fingerprint(public: bytes) -> str:
    """Return what `ssh-keygen -l` shows for a public key."""
    digest = hashlib.sha256(strings(KEY_TYPE.encode(), public)).digest()
    return "SHA256:" + b2a_base64(digest).decode().rstrip("=\n")


def strings(*values: bytes) -> bytes:
    """Encode values as the SSH protocol does."""
    return b"".join(len(value).to_bytes(4, "big") + value for value in values)
