"""Finds a bucket's address and the keys that sign its requests, from the standard AWS settings.

boto3 knows every source of these settings, but importing it takes several times longer than all the
round trips of a restore. So reads do without it when the environment or snapfs's own profile gives
the address directly, and either the keys or one of the common roles. In any other case, such as a
program that gives the keys or an unusual bucket name, boto3 decides.

When `aws_profile` is set, the keys in the environment belong to the workload and are never used.
The environment's region and endpoint then apply only if the profile names none.
"""

import os
import re
import threading
import time
from typing import TYPE_CHECKING
from urllib.parse import quote

from snapfs.errors import StoreError, UsageError
from snapfs.store import profile as profiles
from snapfs.store import role as roles
from snapfs.store import tls
from snapfs.store.address import Address, Request
from snapfs.store.connection import Pool, split
from snapfs.store.loan import BucketLoan
from snapfs.store.signature import Keys

if TYPE_CHECKING:
    from snapfs.store.boto import Boto
    from snapfs.store.program import CredentialProcess

# If any of these variables is set, only boto3 can work out the keys (the first group) or the
# address (the second).
_OTHER_KEYS = (
    "AWS_CREDENTIAL_EXPIRATION",
    "AWS_DEFAULT_PROFILE",
    "AWS_PROFILE",
    "AWS_SECURITY_TOKEN",
)
_OTHER_ADDRESS = (
    "AWS_IGNORE_CONFIGURED_ENDPOINT_URLS",
    "AWS_S3_US_EAST_1_REGIONAL_ENDPOINT",
    "AWS_USE_DUALSTACK_ENDPOINT",
    "AWS_USE_FIPS_ENDPOINT",
)
# The settings of a profile that this module understands. A profile with others is left to boto3.
_PLAIN_PROFILE = {*profiles.KEYS, "region", "endpoint_url", "ca_bundle", "output"}
# The same keys are lent for this long. botocore fetches keys anew at each use in their last quarter
# of an hour, which for short-lived keys would be once for every job.
LOAN_SECONDS = 1.0


class Access:
    """The current address and keys of a bucket. The store makes a new one if they stop working."""

    def __init__(
        self,
        bucket: str,
        region: str | None = None,
        profile: str = "",
        retry_deadline: float | None = None,
        pool: Pool | None = None,
    ) -> None:
        """A role's keys are fetched through `pool`, so that the CA bundle is loaded only once."""
        own = profiles.read(profile) if profile else {}
        self.bucket, self._profile, self._ca_bundle = bucket, profile, own.get("ca_bundle")
        self.region = (
            region or own.get("region") or _setting("AWS_REGION") or _setting("AWS_DEFAULT_REGION")
        )
        self._lock = threading.Lock()
        self._retry_deadline = retry_deadline
        self._program: CredentialProcess | None = None
        self._boto: Boto | None = None
        self._address: Address | None = None
        self._needs_boto = False  # Whether only boto3 can sign this bucket's requests.
        self._loan: BucketLoan | None = None
        self._loan_until = 0.0
        self._keys = _profile_keys(own) if profile else _environment_keys(self.region)
        self._role: roles.Role | None = None
        if not self._keys and (settings := roles.plain_settings(profile, os.environ)) is not None:
            self.region = self.region or settings.get("region")
            if issuer := roles.choose(profile, settings, self.region, os.environ):
                pool = pool or Pool()
                pool.ca_bundle = self._ca_bundle
                self._role = roles.Role(issuer, pool)
        endpoint = own.get("endpoint_url")
        if (self._keys or self._role) and (url := _plain_url(bucket, self.region, endpoint)):
            what = f"endpoint_url in the AWS profile {profile}" if endpoint else "AWS_ENDPOINT_URL"
            origin, parts = split(url, what)
            self._address = Address(origin, parts.path, self.region or "us-east-1")
        else:
            self._keys = self._role = None
        if self._address is None or self._address.origin.tls:
            tls.preload()

    @property
    def boto(self) -> "Boto":
        with self._lock:
            if self._boto is None:
                from snapfs.store.boto import Boto
                from snapfs.store.program import CredentialProcess

                self._program = self._program or CredentialProcess(self._retry_deadline)
                keys = self.keys if self._role else None
                self._boto = Boto(self._profile, self.region, self._program, keys)
            return self._boto

    def keys(self) -> Keys:
        if role := self._role:
            if keys := role.keys():
                return keys
            self._leave_role_to_boto()
        return self._keys or self.boto.keys()

    def ca_bundle(self) -> str | None:
        """Return the certificate file that a profile names, if there is one."""
        return self._ca_bundle if self._keys or self._role else self.boto.ca_bundle

    def request(self, key: str) -> Request:
        if self._address is None:
            url, headers = self.boto.prepare_get(self.bucket, key)
            origin, parts = split(url, "the S3 endpoint")
            scope = re.search(r"/\d{8}/([^/]+)/s3/aws4_request", headers.get("Authorization", ""))
            # boto3 signed in a way that we can't repeat, as it does for a directory bucket.
            if scope is None:
                self._needs_boto = True
                return origin, parts.path, headers
            self._address = Address(origin, parts.path.removesuffix(f"/{quote(key)}"), scope[1])
        return self._address.request(key, self.keys())

    def lend(self) -> BucketLoan:
        """Return what another process needs to sign requests, after resolving it if need be."""
        if self._loan and time.monotonic() < self._loan_until:
            return self._loan
        if self._address is None and not self._needs_boto:
            self.request("key")
        if self._address is None:
            raise StoreError(f"only boto3 can sign requests to the bucket {self.bucket}.")
        self._loan = BucketLoan(self._address, self.ca_bundle(), self.keys())
        self._loan_until = time.monotonic() + LOAN_SECONDS
        return self._loan

    def close(self) -> None:
        if boto := self._boto:
            boto.close()

    def _leave_role_to_boto(self) -> None:
        with self._lock:
            if self._role:
                self.close()
                # The present `Boto` takes its keys from the role. The next one finds its own.
                self._role = self._boto = None


def _profile_keys(own: dict[str, str]) -> Keys | None:
    access, secret, token = map(own.get, profiles.KEYS)
    is_plain = own.keys() <= _PLAIN_PROFILE
    return Keys(access, secret, token or None) if access and secret and is_plain else None


def _environment_keys(region: str | None) -> Keys | None:
    names = "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"
    for name in names:
        if not (_setting(name) or "").isprintable():
            raise UsageError(
                f"{name} holds a control character, as when a file of settings has Windows line "
                "ends. Remove it."
            )
    access, secret, token = map(_setting, names)
    words = [b"endpoint", b"ca_bundle", b"s3", b"services", *([] if region else [b"region"])]
    if not (access and secret) or any(map(_setting, _OTHER_KEYS)) or _files_mention(words):
        return None
    return Keys(access, secret, token)


def _plain_url(bucket: str, region: str | None, endpoint: str | None) -> str | None:
    """Return the bucket's URL, if the settings leave no doubt of what boto3 would choose."""
    endpoint = endpoint or _setting("AWS_ENDPOINT_URL_S3") or _setting("AWS_ENDPOINT_URL")
    if any(map(_setting, _OTHER_ADDRESS)) or "--" in bucket:
        return None
    if endpoint:
        endpoint = endpoint.rstrip("/")
        is_plain = "amazonaws" not in endpoint or endpoint.endswith(".vpce.amazonaws.com")
        return f"{endpoint}/{bucket}" if is_plain else None
    if not re.fullmatch(r"[a-z0-9][a-z0-9-]{1,61}[a-z0-9]", bucket):
        return None
    if region in (None, "us-east-1"):
        return f"https://{bucket}.s3.amazonaws.com"
    if re.fullmatch(roles.PLAIN_REGION, region or ""):
        return f"https://{bucket}.s3.{region}.amazonaws.com"
    return None


def _files_mention(words: list[bytes]) -> bool:
    """Return whether the name of any setting in the AWS files contains one of `words`."""
    for path in profiles.files():
        try:
            with open(path, "rb") as file:
                names = b" ".join(line.partition(b"=")[0] for line in file).lower()
        except OSError:
            continue
        if any(word in names for word in words):
            return True
    return False


def _setting(name: str) -> str | None:
    return os.environ.get(name) or None
