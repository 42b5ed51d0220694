"""Which refs a worker may use and move, by its `allowed_signers` and its `signing_key`.

Both files are read anew for each ref, so that a long-lived mount follows a change to them.
"""

from contextlib import suppress
from typing import TYPE_CHECKING

from snapfs.errors import ReadOnlyError, UsageError
from snapfs.format.ref import Ref, Target
from snapfs.settings import MOVES_NO_REF, Settings

if TYPE_CHECKING:
    from snapfs.crypto.signatures import SigningKey


class RefTrust:
    def __init__(self, settings: Settings) -> None:
        self._allowed, self._signing = settings.allowed_signers, settings.signing_key
        self._may_move_refs = settings.may_move_refs

    def signing_key(self) -> "SigningKey | None":
        """Return the key for moving a ref, if one is set. Raise if no ref may be moved."""
        if not self._may_move_refs:
            raise ReadOnlyError(MOVES_NO_REF)
        if not self._signing:
            return None
        from snapfs.crypto.signatures import SigningKey

        return SigningKey(self._signing)

    def signer(self, ref: Ref, target: Target) -> str | None:
        """Return the fingerprint of the key that signed a ref, whether or not it is allowed."""
        if not target.signature:
            return None
        from snapfs.crypto import signatures, ssh

        public = signatures.signer_of(ref, target)
        return ssh.fingerprint(public) if public else None

    def objection(self, ref: Ref, target: Target) -> str | None:
        """Say why this worker refuses a ref, or return None if it doesn't."""
        if not self._allowed:
            return None
        from snapfs.crypto import signatures, ssh
        from snapfs.crypto.signers import AllowedSigners

        allowed = AllowedSigners(self._allowed)
        if not target.signature:
            return "it is not signed"
        if not (public := signatures.signer_of(ref, target)):
            return "its signature was made for another name, snapshot or time"
        why = allowed.objection(public)
        return why and f"it is signed by the key {ssh.fingerprint(public)}, which {why}"

    def objection_to_own(self, key: "SigningKey") -> str | None:
        """Say why this worker refuses the refs that it signs itself, if it does."""
        from snapfs.crypto.signers import AllowedSigners

        with suppress(UsageError):  # The first use of a ref reports that.
            if self._allowed:
                return AllowedSigners(self._allowed).objection(key.public)
        return None

    def may_sign_unasked(self, ref: Ref, target: Target) -> bool:
        """Say whether snapfs may sign what a ref names anew, though no user has asked for that."""
        if self._allowed or not (key := self.signing_key()):
            return not self.objection(ref, target)
        from snapfs.crypto import signatures

        return signatures.signer_of(ref, target) == key.public
