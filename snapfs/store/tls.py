"""Which certificate authorities are trusted: the same ones for reads, writes and STS."""

import os
import threading
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from snapfs.errors import StoreError, UsageError

if TYPE_CHECKING:
    import ssl

_IN_PROFILE = "the profile's ca_bundle"
_OPENSSL_VARIABLES = "SSL_CERT_FILE", "SSL_CERT_DIR"


class Trust:
    """The TLS context of one pool of connections, which is made when it is first needed.

    Parsing a system's whole bundle costs as much as dozens of handshakes, and a store needs only
    one authority from it. So a worker process starts with the authorities that its lender has used,
    and loads the bundle only if they don't vouch for a server.
    """

    def __init__(self) -> None:
        self.used: frozenset[str] = frozenset()  # The authorities that have vouched, in PEM.
        self.lent: frozenset[str] = frozenset()
        self._lock = threading.Lock()
        self._of_bundle: ssl.SSLContext | None = None
        self._of_lent: ssl.SSLContext | None = None

    def context(self, bundle: str | None) -> "ssl.SSLContext":
        with self._lock:
            if self.lent and not self._of_bundle:
                self._of_lent = self._of_lent or _trusting(cadata="".join(self.lent))
                return self._of_lent
            self._of_bundle = self._of_bundle or context(bundle)
            return self._of_bundle

    def widen(self, refusing: "ssl.SSLContext | None", bundle: str | None) -> bool:
        """After a context has refused a server, return whether the next one may accept it."""
        with self._lock:
            self._of_bundle = self._of_bundle or context(bundle)
            return refusing is not self._of_bundle

    def note(self, connected: Any) -> None:
        """Remember the authority that has vouched for the server of a TLS socket."""
        # The chain has no public name before Python 3.13. Without it, workers load the bundle.
        with suppress(AttributeError, LookupError, TypeError), self._lock:
            self.used |= {connected._sslobj.get_verified_chain()[-1].public_bytes()}


def preload() -> None:
    """Import `ssl` as a store is opened, so that workers which are forked later inherit it."""
    import ssl  # noqa: F401


def context(bundle: str | None) -> "ssl.SSLContext":
    """Return a TLS context that trusts `bundle`, or else the bundle that the environment names.

    A bundle is a PEM file or a folder of hashed certificates.

    With neither, OpenSSL chooses: SSL_CERT_FILE and SSL_CERT_DIR, or the system's authorities.
    """
    named = (setting for setting in _settings(bundle) if setting[0] not in _OPENSSL_VARIABLES)
    name, bundle = next(named, ("SSL_CERT_FILE", None))
    where = "capath" if bundle and os.path.isdir(bundle) else "cafile"
    try:
        return _trusting(**{where: bundle})
    except OSError as error:
        raise UsageError(
            f"can't load certificates from {bundle}: {error.strerror}. Set {name} to a PEM file."
        ) from None


def _trusting(**source: Any) -> "ssl.SSLContext":
    import ssl

    trusted = ssl.create_default_context(**source)
    # Python 3.13 sets this flag by default, and so refuses private CAs that other S3 clients
    # accept.
    trusted.verify_flags &= ~ssl.VERIFY_X509_STRICT
    return trusted


def untrusted(server: object, bundle: str | None, reason: str = "") -> StoreError:
    """Return the error for a certificate that `context(bundle)` has refused."""
    settings = _settings(bundle)
    if settings and settings[0][0] not in _OPENSSL_VARIABLES:
        trusted = _describe(*settings[0])
        if overridden := settings[1:]:
            trusted += f", which overrides {' and '.join(other for other, _ in overridden)}"
    else:
        sources = [_describe(*setting) for setting in settings]
        trusted = " and ".join(sources) or "the system's authorities"
    name = _IN_PROFILE if _IN_PROFILE in dict(settings) else "AWS_CA_BUNDLE"
    return StoreError(
        f"the certificate of {server} is not trusted{reason and ': '}{reason.rstrip('.')}. "
        f"It was checked against {trusted}. Name its authority's PEM file in {name}."
    )


def _settings(bundle: str | None) -> list[tuple[str, str]]:
    """Return the name and path of each CA setting that has a value, in order of precedence."""
    names = "AWS_CA_BUNDLE", "REQUESTS_CA_BUNDLE", *_OPENSSL_VARIABLES
    settings = [(name, path) for name in names if (path := os.environ.get(name))]
    if bundle and bundle != os.environ.get("AWS_CA_BUNDLE"):
        settings.insert(0, (_IN_PROFILE, bundle))
    return settings


def _describe(name: str, path: str) -> str:
    paths = path.split(os.pathsep) if name == "SSL_CERT_DIR" else [path]
    return f"{name} ({path}{'' if any(map(os.path.exists, paths)) else ', which does not exist'})"
