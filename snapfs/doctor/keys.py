"""Checks the store's encryption, and the keys with which refs are signed and checked."""

from collections.abc import Callable, Iterator
from contextlib import suppress

from snapfs.crypto import key as store_key
from snapfs.crypto.signers import AllowedSigners
from snapfs.crypto.ssh import fingerprint
from snapfs.doctor.finding import Finding, failure, finding
from snapfs.errors import CorruptError, NotFoundError, SnapfsError, UnsupportedError
from snapfs.format.ref import Ref
from snapfs.repository import Repository

# The signatures of this many refs are checked, at one request each.
MAX_REFS = 20


def encryption(repository: Repository) -> Finding:
    try:
        repository.encryption.check()
    except SnapfsError as error:
        return failure("encryption", error)
    if not repository.settings.has_key:
        fix = "To encrypt snapshots, run `snapfs init` on a new store with key_file set."
        return finding("encryption", "absent", "the store is plain", fix)
    id = store_key.of(repository.settings).id
    return finding("encryption", "ok", f"the key {id} opens the store")


def signatures(repository: Repository, ref: Ref | None) -> Iterator[Finding]:
    checks: dict[str, Callable[[], Finding]] = {
        "signing": lambda: _signing(repository),
        "signers": lambda: _signers(repository, ref),
    }
    for name, check in checks.items():
        try:
            yield check()
        except SnapfsError as error:
            yield failure(name, error)


def _signing(repository: Repository) -> Finding:
    settings = repository.settings
    if not (settings.signing_key and (key := repository.refs.trust.signing_key())):
        effect = "moves no ref" if settings.allowed_signers else "doesn't sign refs"
        return finding("signing", "absent", f"this worker {effect}", "To sign, set signing_key.")
    detail = f"refs are signed by {fingerprint(key.public)}"
    if why := repository.refs.trust.objection_to_own(key):
        fix = "This worker will refuse its own snapshots, unless allowed_signers allows the key."
        return finding("signing", "warning", f"{detail}, which {why}", fix)
    return finding("signing", "ok", detail)


def _signers(repository: Repository, ref: Ref | None) -> Finding:
    if not (path := repository.settings.allowed_signers):
        fix = "To use only signed refs, set allowed_signers."
        return finding("signers", "absent", "whoever can write the store chooses what runs", fix)
    if not (count := len(AllowedSigners(path).valid_keys())):
        fix = "Add a line like: ci@example.com ssh-ed25519 AAAAC3Nz..."
        detail = f"{path} allows no Ed25519 key now, so every ref is refused"
        return finding("signers", "problem", detail, fix)
    detail = f"{path} allows {count} key{'s' * (count > 1)}"
    if refused := next(_refused(repository, ref), None):
        fix = "If you trust what it names, sign it with `snapfs sign`."
        return finding("signers", "problem" if ref else "warning", f"{detail}, but {refused}", fix)
    return finding("signers", "ok", detail)


def _refused(repository: Repository, ref: Ref | None) -> Iterator[str]:
    refs = repository.refs
    with suppress(SnapfsError):  # The checks of the store report that.
        for each in [ref] if ref else refs.names()[:MAX_REFS]:
            with suppress(NotFoundError, CorruptError, UnsupportedError):
                if not each.id and (why := refs.trust.objection(each, refs.read(each))):
                    yield f"{each} is refused, because {why}"
