"""Whether a ref can be trusted to name what runs as root.

Over plain HTTP, anyone on the network path can answer for a name. Nobody can forge an id, or a
signature that the worker checks.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from snapfs.errors import UsageError
from snapfs.format.ref import Ref
from snapfs.repository import Repository
from snapfs.settings import Settings
from snapfs.store.loopback import is_loopback

log = logging.getLogger(__name__)


def require_trust(settings: Settings, ref: Ref) -> None:
    """Refuse a ref without an id or a checked signature in an http:// store on another host."""
    store = settings.store
    if ref.id or settings.allowed_signers or not store.lower().startswith("http://"):
        return
    from urllib.parse import urlsplit  # It is slow to load, and other stores don't need it.

    if not is_loopback(host := urlsplit(store).hostname or ""):
        raise UsageError(
            f"a replica runs as root, and plain http:// can't prove what {ref} names on {host}. "
            f"Pin it as {ref.name}@ID with the full id from `snapfs ls`, set allowed_signers, or "
            "use https://."
        )


@contextmanager
def warning_of_plain_http(repository: Repository, ref: Ref) -> Iterator[None]:
    """Warn if the block looks an unpinned ref up on another host without TLS.

    S3 signs requests but not replies, so the danger is the same as with http://. The endpoint can
    come from many settings, and is known for certain only once a request has been sent.
    """
    try:
        yield
    finally:
        hosts = sorted(host for host in repository.plain_hosts if not is_loopback(host))
        if hosts and not (ref.id or repository.settings.allowed_signers):
            log.warning(
                "a replica runs as root, and plain HTTP can't prove what %s names on %s. Pin it "
                "as %s@ID with the full id from `snapfs ls`, set allowed_signers, or use an "
                "https:// endpoint.",
                ref,
                hosts[0],
                ref.name,
            )
