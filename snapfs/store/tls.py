"""Which certificate authorities are trusted: the same ones for reads, writes and STS."""

import os
from typing import TYPE_CHECKING

from snapfs.errors import StoreError, UsageError

if TYPE_CHECKING:
    import ssl


def context(bundle: str | None) -> "ssl.SSLContext":
    """Trust `bundle`, a PEM file or a hashed folder, or else the one that the environment names.

    With neither, OpenSSL chooses: SSL_CERT_FILE and SSL_CERT_DIR, or the system's authorities.
    """
    import ssl

    bundle = bundle or os.environ.get("AWS_CA_BUNDLE") or os.environ.get("REQUESTS_CA_BUNDLE")
    where = "capath" if bundle and os.path.isdir(bundle) else "cafile"
    try:
        trusted = ssl.create_default_context(**{where: bundle or None})  # type: ignore[arg-type]
    except OSError as error:
        raise UsageError(
            f"can't load certificates from {bundle}: {error.strerror}. "
            "Set AWS_CA_BUNDLE, or the profile's ca_bundle, to a PEM file."
        ) from None
    # Python 3.13 turns this on, and so refuses private CAs that other S3 clients accept.
    trusted.verify_flags &= ~ssl.VERIFY_X509_STRICT
    return trusted


def untrusted(server: object, reason: str = "") -> StoreError:
    return StoreError(
        f"the certificate of {server} is not trusted{reason and ': '}{reason.rstrip('.')}. "
        "Name its authority's PEM file in AWS_CA_BUNDLE."
    )
