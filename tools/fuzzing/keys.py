"""Keys, lists of signers, and what an encrypted or signed store holds.

No mutation can forge a tag or a signature. So each target also checks that whatever it accepts is
what was encrypted or signed.
"""

import os
from contextlib import contextmanager
from types import SimpleNamespace

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from snapfs.chunker.ids import chunk_id
from snapfs.crypto import key, signatures, ssh
from snapfs.crypto.cipher import Cipher, NameCipher
from snapfs.crypto.signers import AllowedSigners
from snapfs.errors import LockedError, UsageError
from snapfs.format import keys, record
from snapfs.format.ref import Ref
from snapfs.format.ref import Target as RefTarget
from snapfs.format.slot import KeySlot
from snapfs.repository.unlock import MasterKey
from snapfs.restore.linux import syscalls
from snapfs.settings import Settings
from tools.fuzzing import Target
from tools.fuzzing.stored import CUT, REFUSALS, body_of, serialize

KEY, MASTER = key.Key(b"k" * key.SIZE), b"m" * key.SIZE
SLOT, PIN = keys.SLOTS + KEY.id, record.serialize("pin", ["packs/a"])
PIN_CIPHER, NAMES = Cipher(MASTER, "pins/a"), NameCipher(MASTER)
ID = "ab" * 32
PRIVATE_KEY = Ed25519PrivateKey.from_private_bytes(b"s" * 32).private_bytes(
    Encoding.PEM, PrivateFormat.OpenSSH, NoEncryption()
)


@contextmanager
def private_file(data):
    with open(syscalls.memfd_create("key"), "wb", buffering=0) as file:
        os.fchmod(file.fileno(), 0o600)
        file.write(data)
        yield f"/proc/self/fd/{file.fileno()}"


def key_line(data):
    with private_file(data) as path:
        assert key.from_file(path).line in data.decode(errors="replace").lower()


def signing_key(data):
    with private_file(data) as path:
        return signatures.SigningKey(path)


def allowed_signers(data):
    with private_file(data) as path:
        if AllowedSigners(path).objection(SIGNER.public) is None:
            assert PUBLIC in data


def key_slot(data):
    store = SimpleNamespace(url="store", local=True, get=lambda *_, **__: serialize("key", data))
    with private_file(KEY.line.encode()) as path:
        assert MasterKey(store, Settings("store", "", 0, "", key_file=path)).get() == MASTER


def encrypted_record(data):
    assert record.decrypt(data + chunk_id(data), PIN_CIPHER, "it") == PIN


def hidden_name(data):
    assert NAMES.reveal(keys.SNAPSHOTS, os.fsdecode(data)) in (None, ID)


def signature(data):
    name, _, body = data.partition(CUT)
    ref = Ref.parse(name.decode(errors="replace"))._replace(id=None)
    target = RefTarget.parse(serialize("ref", body), "it")
    if signatures.signer_of(ref, target) == SIGNER.public:
        assert (ref, target.id, target.created) == (Ref("a", "b"), ID, 1)


SIGNER = signing_key(PRIVATE_KEY)
PUBLIC = ssh.encoded(SIGNER.public).encode()
_SIGNED = SIGNER.sign(Ref("a", "b"), RefTarget(bytes.fromhex(ID), 1))
_WRAPPED = bytes(Cipher(KEY.secret, SLOT).encrypt(MASTER, b""))
_SLOT = KeySlot(_WRAPPED, 1, bytes(Cipher(MASTER, SLOT).encrypt(b"", _WRAPPED)))

TARGETS = {
    "key-line": Target(key_line, (UsageError,), [f"# A comment\n{KEY.line}\n".encode()]),
    "signing-key": Target(signing_key, (UsageError,), [PRIVATE_KEY]),
    "allowed-signers": Target(
        allowed_signers,
        (UsageError,),
        [
            b"# A comment\na@b,*@c ssh-ed25519 %b a comment\nd cert-authority ssh-rsa AAAA\n"
            % PUBLIC,
            b'"a b" namespaces="git,snap*,!x",valid-after="20200101",'
            b'valid-before="29990101120000Z" ssh-ed25519 %b\n' % PUBLIC,
        ],
    ),
    "key-slot": Target(key_slot, (LockedError,), [body_of(_SLOT.serialize())]),
    "encrypted-record": Target(encrypted_record, REFUSALS, [record.encrypt(PIN, PIN_CIPHER)[:-32]]),
    "hidden-name": Target(hidden_name, (), [NAMES.hide(keys.SNAPSHOTS, ID).encode()]),
    "signature": Target(
        signature, (*REFUSALS, UsageError), [b"a:b" + CUT + body_of(_SIGNED.serialize())]
    ),
}
