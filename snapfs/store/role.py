"""The keys of a worker's role, fetched and renewed without boto3.

Importing even the credential providers of botocore takes longer than the round trips of a restore.
So snapfs asks for the keys itself, but only where the settings leave no doubt of which source boto3
would choose. Any other setting, and any failure, leaves the matter to boto3.
"""

import logging
import os
import re
import threading
import time
from collections.abc import Callable, Mapping
from functools import partial

from snapfs.errors import UsageError
from snapfs.store import issuers
from snapfs.store.connection import Pool, proxy_for, split
from snapfs.store.profile import parse
from snapfs.store.signature import Keys

log = logging.getLogger(__name__)
Issuer = Callable[[Pool], issuers.Issued]

# Keys with less time left than this are not used: a request or a loan could outlast them.
MARGIN_SECONDS = 60.0
# The regions whose host names all follow one pattern.
PLAIN_REGION = r"(af|ap|ca|eu|il|me|mx|sa|us)-[a-z]+-\d"

# The settings of a web identity: their names in a profile, and in the environment.
_WEB_IDENTITY = {
    "web_identity_token_file": "AWS_WEB_IDENTITY_TOKEN_FILE",
    "role_arn": "AWS_ROLE_ARN",
    "role_session_name": "AWS_ROLE_SESSION_NAME",
}
# These variables and files select a source that comes before the roles in boto3's order, or change
# how a role is asked for. The first group doesn't apply if snapfs has a profile of its own.
_WORKLOAD_VARIABLES = "AWS_ACCESS_KEY_ID", "AWS_DEFAULT_PROFILE", "AWS_PROFILE"
_OTHER_VARIABLES = "AWS_CREDENTIAL_FILE", "AWS_EC2_METADATA_SERVICE_ENDPOINT_MODE", "BOTO_CONFIG"
_OTHER_FILES = "/etc/boto.cfg", "~/.boto"
# The hosts to which boto3 sends a container's token without TLS.
_CONTAINER_HOSTS = "169.254.170.2", "169.254.170.23", "fd00:ec2::23", "127.0.0.1", "localhost"


class Role:
    def __init__(self, issuer: Issuer, pool: Pool) -> None:
        self._issuer, self._pool = issuer, pool
        self._lock = threading.Lock()
        self._issued: issuers.Issued | None = None
        self._renew_at = 0.0

    def keys(self) -> Keys | None:
        """Return the current keys, or None for good once the issuer has failed to replace them."""
        # While one thread renews keys that still work, the others go on with the old ones.
        if time.time() >= self._renew_at and self._lock.acquire(blocking=not self._usable()):
            try:
                if time.time() >= self._renew_at:
                    self._renew()
            finally:
                self._lock.release()
        return self._usable()

    def _usable(self) -> Keys | None:
        issued = self._issued
        return issued.keys if issued and time.time() < issued.expiry - MARGIN_SECONDS else None

    def _renew(self) -> None:
        try:
            self._issued = self._issuer(self._pool)
        except issuers.FAILURES as failure:
            # Only its type is logged, since the text of a failure can quote a secret.
            log.debug("can't get the role's keys without boto3: %s", type(failure).__name__)
        if self._issued and self._usable():
            # Halving the time that is left gives an issuer that is down many more tries, and suits
            # keys of any lifetime.
            self._renew_at = (time.time() + self._issued.expiry - MARGIN_SECONDS) / 2
        else:
            self._renew_at = float("inf")


def plain_settings(profile: str, environ: Mapping[str, str]) -> dict[str, str] | None:
    """Return the settings of the profile in force, if no other source comes before a role.

    `profile` is the setting aws_profile.
    """
    others = _OTHER_VARIABLES if profile else _OTHER_VARIABLES + _WORKLOAD_VARIABLES
    if (
        any(name in environ for name in others)
        or any(name.startswith("AWS_") and not value for name, value in environ.items())
        or any(os.path.exists(os.path.expanduser(path)) for path in _OTHER_FILES)
    ):
        return None
    settings = parse(profile or "default")
    if settings is None or (profile and not settings):
        return None
    known = {"region", "output", *(("endpoint_url", "ca_bundle") if profile else ())}
    if "web_identity_token_file" in settings:
        known |= _WEB_IDENTITY.keys()
    return settings if settings.keys() <= known else None


def choose(
    profile: str, settings: dict[str, str], region: str | None, environ: Mapping[str, str]
) -> Issuer | None:
    """Return the first issuer in boto3's order that is configured, unless it is an unusual one."""
    token_file, role, session = (
        (None if profile else environ.get(variable)) or settings.get(name)
        for name, variable in _WEB_IDENTITY.items()
    )
    if token_file is not None:
        if not (role and (url := _sts_url(settings, region, environ))):
            return None
        # A trust policy may expect the name that botocore gives a session.
        session = session or f"botocore-session-{int(time.time())}"
        return partial(
            issuers.web_identity, url=url, role=role, session=session, token_file=token_file
        )
    path = environ.get("AWS_CONTAINER_CREDENTIALS_RELATIVE_URI")
    url = (
        f"http://169.254.170.2{path}" if path else environ.get("AWS_CONTAINER_CREDENTIALS_FULL_URI")
    )
    if url:
        token = environ.get("AWS_CONTAINER_AUTHORIZATION_TOKEN")
        token_file = environ.get("AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE")
        issuer = partial(issuers.container, url=url, token=token, token_file=token_file)
        return issuer if _is_container_endpoint(url) else None
    if environ.get("AWS_EC2_METADATA_DISABLED", "").lower() == "true":
        return None
    url = environ.get("AWS_EC2_METADATA_SERVICE_ENDPOINT", "http://169.254.169.254")
    return partial(issuers.instance, url=url.rstrip("/"))


def _sts_url(
    settings: dict[str, str], region: str | None, environ: Mapping[str, str]
) -> str | None:
    named = environ.get("AWS_ENDPOINT_URL_STS") or environ.get("AWS_ENDPOINT_URL")
    if url := settings.get("endpoint_url") or named:
        return url
    if environ.get("AWS_STS_REGIONAL_ENDPOINTS", "regional") != "regional":
        return None
    if region is None:
        return "https://sts.amazonaws.com"
    return f"https://sts.{region}.amazonaws.com" if re.fullmatch(PLAIN_REGION, region) else None


def _is_container_endpoint(url: str) -> bool:
    try:
        origin, _ = split(url, "the container's credentials endpoint")
        # boto3 reaches this endpoint without a proxy, whatever the environment says.
        return not origin.tls and origin.host in _CONTAINER_HOSTS and not proxy_for(origin)[0]
    except UsageError:
        return False
