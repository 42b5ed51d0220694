"""The constructions of an encrypted store: AES-256-GCM, HKDF with SHA-256, and AES-SIV for names.

Each object has a key of its own, derived from the master key and the object's name. So an object
doesn't open under another name, and no key encrypts enough messages for two random nonces to meet.
"""

import os

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM, AESSIV
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDFExpand

from snapfs.chunker.ids import Bytes
from snapfs.format.limits import CIPHER_OVERHEAD

_NONCE = 12


class Cipher:
    """Encrypts the messages of one object. Safe to use from many threads."""

    def __init__(self, secret: bytes, object_key: str) -> None:
        self._aead = AESGCM(derive(secret, f"object {object_key}"))

    def encrypt(self, data: Bytes, context: bytes) -> memoryview:
        """Return the nonce, the ciphertext and the tag. The tag also covers `context`."""
        # The nonce is random, because one chunk id can have several encodings.
        message = memoryview(bytearray(len(data) + CIPHER_OVERHEAD))
        message[:_NONCE] = nonce = os.urandom(_NONCE)
        self._aead.encrypt_into(nonce, data, context, message[_NONCE:])
        return message

    def decrypt(self, message: Bytes, context: bytes) -> bytes | None:
        """Return None if the message is not one that `encrypt` gave for this object and context."""
        view = memoryview(message)
        try:
            return self._aead.decrypt(view[:_NONCE], view[_NONCE:], context)
        except (InvalidTag, ValueError):
            return None


class NameCipher:
    """Hides an id in an object's name. It is reversible, because a listing must give the ids."""

    def __init__(self, master: bytes) -> None:
        self._aead = AESSIV(derive(master, "names", 64))

    def hide(self, prefix: str, name: str) -> str:
        return self._aead.encrypt(bytes.fromhex(name), [prefix.encode()]).hex()

    def reveal(self, prefix: str, hidden: str) -> str | None:
        try:
            return self._aead.decrypt(bytes.fromhex(hidden), [prefix.encode()]).hex()
        except (InvalidTag, ValueError):
            return None


def derive(secret: bytes, purpose: str, size: int = 32) -> bytes:
    return HKDFExpand(SHA256(), size, os.fsencode(f"snapfs {purpose}")).derive(secret)
