"""Operations on a store's keys and on signatures: init, key and sign."""

from typing import TypedDict

from snapfs import settings, text
from snapfs.api.base import StrPath, Verbs
from snapfs.errors import UsageError


class Initialized(TypedDict):
    store: str
    encrypted: bool
    key: str | None  # The id of the key that opens it.


class NewKey(TypedDict):
    id: str
    file: str


class AddedKey(TypedDict):
    id: str
    added: bool  # False if the key already opened the store.


class ListedKey(TypedDict):
    id: str
    created: str | None  # When it was added, in UTC, as RFC 3339. None if its slot is damaged.
    current: bool  # Whether this client uses it.


class RemovedKey(TypedDict):
    id: str


class Signed(TypedDict):
    ref: str
    id: str
    signer: str  # The key's fingerprint, as `ssh-keygen -l` shows it.


class KeyVerbs(Verbs):
    def init(self) -> Initialized:
        """Make a new store encrypted, if `key_file` or `key_command` is set.

        Without either, this only checks that the store is new, since a plain one needs no set-up.
        """
        from snapfs.repository import Repository

        with Repository.open(self._settings, writable=True) as repository:
            key = repository.slots().init()
        return Initialized(store=repository.url, encrypted=bool(key), key=key.id if key else None)

    def key_new(self, file: StrPath) -> NewKey:
        """Make a key and save it in a new file. No store is touched."""
        from snapfs.crypto import key

        path = settings.parse("key_file", file, "FILE")
        return NewKey(id=key.create(path).id, file=path)

    def key_add(self, file: StrPath) -> AddedKey:
        """Let the key in `file` open the store too."""
        from snapfs.crypto import key
        from snapfs.repository import Repository

        new = key.from_file(settings.parse("key_file", file, "FILE"), "the file")
        with Repository.open(self._settings, writable=True) as repository:
            return AddedKey(id=new.id, added=repository.slots().add(new))

    def key_list(self) -> list[ListedKey]:
        """List the keys that open the store."""
        from snapfs.crypto import key
        from snapfs.repository import Repository

        with Repository.open(chosen := self._settings, writable=True) as repository:
            slots = repository.slots().every()
        own = key.of(chosen).id
        return [
            ListedKey(
                id=id, created=text.timestamp(slot.created) if slot else None, current=id == own
            )
            for id, slot in slots.items()
        ]

    def key_remove(self, id: str) -> RemovedKey:
        """Keep a key from opening the store, unless it is the last.

        Whoever has used the key may have kept the store's master key. So after a leak, `copy` the
        snapshots to a new store.
        """
        from snapfs.repository import Repository
        from snapfs.repository.slots import is_id

        if not is_id(id := id.strip().lower()):
            raise UsageError(
                "that is not a key's id. Give its 16 hex digits from `snapfs key list`."
            )
        with Repository.open(self._settings, writable=True) as repository:
            repository.slots().remove(id)
        return RemovedKey(id=id)

    def sign(self, ref: str) -> Signed:
        """Sign what a ref names now. As `name:tag@id`, it is signed only if it names that id."""
        from snapfs.crypto.ssh import fingerprint
        from snapfs.format.ref import Ref
        from snapfs.maintenance import names
        from snapfs.repository import Repository

        name = Ref.parse(ref)
        with Repository.open(chosen := self._settings, writable=True) as repository:
            if not (chosen.signing_key and (key := repository.refs.trust.signing_key())):
                raise UsageError(
                    "no signing_key is set. Set it to the file of an OpenSSH Ed25519 private key."
                )
            id = names.sign(repository, name)
        return Signed(ref=str(name._replace(id=None)), id=id, signer=fingerprint(key.public))
