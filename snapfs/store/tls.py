"""Which certificate authorities are trusted: the same ones for reads, writes and STS."""

import os
from typing import TYPE_CHECKING

from snapfs.errors import StoreError, UsageError

if TYPE_CHECKING:
    import ssl

_IN_PROFILE = "the profile's ca_bundle"
_OPENSSL_VARIABLES = "SSL_CERT_FILE", "SSL_CERT_DIR"


def context(bundle: str | None) -> "ssl.SSLContext":
    """Return a TLS context that trusts `bundle`, or else the bundle that the environment names.

    A bundle is a PEM file or a folder of hashed certificates.

    With neither, OpenSSL chooses: SSL_CERT_FILE and SSL_CERT_DIR, or the system's authorities.
    """
    import ssl

    named = (setting for setting in _settings(bundle) if setting[0] not in _OPENSSL_VARIABLES)
    name, bundle = next(named, ("SSL_CERT_FILE", None))
    where = "capath" if bundle and os.path.isdir(bundle) else "cafile"
    try:
        trusted = ssl.create_default_context(**{where: bundle})  # type: ignore[arg-type]
    except OSError as error:
        raise UsageError(
            f"can't load certificates from {bundle}: {error.strerror}. Set {name} to a PEM file."
        ) from None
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
