"""Reading, moving and removing refs."""

import logging
import time
from contextlib import suppress

from msgspec.structs import replace as replace_fields

from snapfs.errors import (
    CorruptError,
    NotFoundError,
    ReadOnlyError,
    SnapfsError,
    UnsupportedError,
    UntrustedError,
    UsageError,
)
from snapfs.format import history, keys
from snapfs.format.head import Head
from snapfs.format.ref import Ref, Target
from snapfs.format.slot import MARKER
from snapfs.repository.encryption import NoEncryption
from snapfs.repository.packs import Packs
from snapfs.repository.pins import Pins, keys_of
from snapfs.repository.records import CONNECTIONS, Records
from snapfs.repository.trust import RefTrust
from snapfs.store import require_writable
from snapfs.store.base import ReadableStore, Store

log = logging.getLogger(__name__)

# A ref has fewer bytes than this, unless it holds a spare copy of its head. Encryption adds more.
_BARE_REF, _BARE_ENCRYPTED_REF = 235, 320


class Refs:
    def __init__(
        self,
        store: ReadableStore,
        encryption: NoEncryption,
        records: Records,
        packs: Packs,
        pins: Pins,
        trust: RefTrust,
    ) -> None:
        self._encryption, self.trust = encryption, trust
        self._store, self._records, self._packs, self._pins = store, records, packs, pins

    def names(self, name: str | None = None) -> list[Ref]:
        """List all refs, or the tags of one name."""
        if not isinstance(self._store, Store):
            raise ReadOnlyError(
                f"{self._store.url} can't be listed over HTTP. Name a ref, or use s3://."
            )
        listed = self._store.list(f"{keys.REFS}{name}/" if name else keys.REFS)
        found = sorted(ref for item in listed if (ref := Ref.from_key(item.key)))
        return [ref for ref in found if not (self._encryption.is_on and ref == MARKER)]

    def resolve(self, ref: Ref) -> Target:
        """Return what a ref points at, if this worker may use it. An id takes no request."""
        target = self.read(ref)
        if not ref.id and (objection := self.trust.objection(ref, target)):
            raise UntrustedError(
                f"the ref {ref} is refused, because {objection}. If you trust what it names, run "
                f"`snapfs sign {ref}` with an allowed key, or pin the id."
            )
        return target

    def read(self, ref: Ref) -> Target:
        """Return what a ref points at, whoever signed it. That is only for maintenance."""
        if ref.id:
            return Target(bytes.fromhex(ref.id))
        self._refuse_marker(ref)
        try:
            return self._records.read(ref.key, Target.parse)
        except NotFoundError as error:
            raise self._no_ref(ref) from error

    def head(self, target: Target, deadline: float | None = None) -> Head:
        """Return a snapshot's stored head or, if that is missing, the spare copy in a ref."""
        try:
            return self._records.read_head(target.id, deadline)
        except NotFoundError as error:
            if spare := target.spare or self._find_spare(target):
                return Head(spare, target.id)
            self._encryption.check()  # An encrypted store has the head under another name.
            raise NotFoundError(
                f"there is no snapshot {target.id} in {self._store.url}. "
                "`snapfs ls` shows the snapshots."
            ) from error

    def require_movable(self) -> None:
        """Raise now what `point` would raise for this worker's keys, before any work is done."""
        key = self.trust.signing_key()
        self._encryption.check()
        if key and self.trust.objection_to_own(key):
            log.warning(
                "allowed_signers doesn't allow signing_key, so this worker refuses what it signs."
            )

    def point(
        self,
        ref: Ref,
        new: Head,
        *,
        replace: bool = True,
        signed: Target | None = None,
        automatic: bool = False,
    ) -> int:
        """Store a head, then move a ref to it. Return the number of bytes sent.

        The head's packs must be newly written or protected by a pin. The snapshot that the ref
        named before is pinned, so that running replicas keep their data. Without `replace`, a
        stored head with the same id stays as it is. Without a signing key, the ref gets the time
        and the signature of `signed`, which must be the same ref in another store.

        `automatic` says that `run`, `serve` or a pod moves the ref, so that `gc` may remove it once
        it is unused. A ref that a user has moved stays the user's, whoever moves it later.
        """
        self._refuse_marker(ref)
        key = self.trust.signing_key()
        wanted = keys_of(new)
        with suppress(NotFoundError):
            if before := self._read_if_whole(ref):
                wanted |= self._held_by(ref, before)
                automatic &= before.automatic
        # A head's key is always the same, so a collection that has doomed it may delete it even
        # after it is written again. In that case the ref carries a spare copy of the head.
        is_doomed = keys.SNAPSHOTS + new.id in self._pins.protect(wanted, ref)
        spare = new.serialized if is_doomed else b""
        self._require_packs(ref, new)
        sent = 0
        old = None
        with suppress(NotFoundError, CorruptError):
            old = self._records.read_head(new.id)
        if old is None or (replace and old.serialized != new.serialized):
            if old is not None:  # It has the same content in other packs, which may be in use.
                self._pins.pin(keys_of(old))
            sent = self._records.write_head(new)
        target = Target(bytes.fromhex(new.id), int(time.time()), spare)
        if key:
            target = key.sign(ref, target)
        elif signed and signed.signature:
            target = Target(target.digest, signed.created, spare, signed.signature)
        target = replace_fields(target, automatic=automatic)
        return sent + self._records.write(ref.key, target.serialize(), mutable=True)

    def sign(self, ref: Ref, target: Target) -> None:
        """Sign a ref, unless it has moved since it was seen to have this target."""
        key = self.trust.signing_key()
        assert key
        if (now := self.read(ref)).id != target.id:
            raise SnapfsError(f"{ref} has just moved to {now.id}, so it was not signed. Try again.")
        signed = key.sign(ref, Target(now.digest, int(time.time()), now.spare))
        signed = replace_fields(signed, automatic=now.automatic)
        self._records.write(ref.key, signed.serialize(), mutable=True)

    def remove(self, ref: Ref, only_if: Target | None = None) -> bool:
        """Delete a ref, even a damaged one, and pin what it named.

        Return False, and leave it, if `only_if` is given and the ref has another record by now.
        """
        self._refuse_marker(ref)
        try:
            target = self._read_if_whole(ref)
        except NotFoundError as error:
            raise self._no_ref(ref) from error
        if only_if and target != only_if:
            return False
        self._pins.pin(self._held_by(ref, target) if target else (), ref)
        require_writable(self._store).delete(ref.key)
        return True

    def _refuse_marker(self, ref: Ref) -> None:
        if self._encryption.is_on and ref == MARKER:
            raise UsageError(
                f"{ref} marks the store as encrypted, and is permanent. Use another name."
            )

    def _read_if_whole(self, ref: Ref) -> Target | None:
        with suppress(CorruptError):
            return self._records.read(ref.key, Target.parse)
        return None

    def _held_by(self, ref: Ref, target: Target) -> set[str]:
        """Return what to pin so that a ref's snapshot outlives the ref, and is in its history."""
        held = {keys.SNAPSHOTS + target.id, history.entry(ref, target)}
        with suppress(CorruptError):
            held |= keys_of(Head(target.spare)) if target.spare else set()
        return held

    def _require_packs(self, ref: Ref, new: Head) -> None:
        """Fail if a pack is gone, as when `gc` ran with a grace period shorter than the publish."""
        from concurrent.futures import ThreadPoolExecutor  # A restore must not wait for it.

        try:
            with ThreadPoolExecutor(CONNECTIONS) as pool:
                list(pool.map(self._packs.size, new.packs))
        except NotFoundError as error:
            raise CorruptError(
                f"{ref} was left as it was, because {error} If `snapfs gc` removed it, give that a "
                "longer --grace. Then publish the snapshot again."
            ) from error

    def _find_spare(self, target: Target) -> bytes:
        """Search the refs for a head that a collection deleted just as it was published again."""
        bare = _BARE_ENCRYPTED_REF if self._encryption.is_on else _BARE_REF
        with suppress(ReadOnlyError):
            for listed in require_writable(self._store).list(keys.REFS):
                with suppress(NotFoundError, CorruptError, UnsupportedError):
                    if listed.size > bare:
                        other = self._records.read(listed.key, Target.parse)
                        if other.digest == target.digest and other.spare:
                            return other.spare
        return b""

    def _no_ref(self, ref: Ref) -> NotFoundError:
        return NotFoundError(
            f"there is no ref {ref} in {self._store.url}. `snapfs ls` shows the refs, and --store "
            "chooses another store."
        )
