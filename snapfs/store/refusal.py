"""What an S3 error means: wait and try again, fetch new credentials, or stop and tell the user.

The store's own message is never repeated, since it can quote a key or a signature.
"""

import re

from snapfs.errors import NotFoundError, ReadOnlyError, StoreError
from snapfs.store.retry import Transient, is_transient

EXPIRED = {"ExpiredToken", "ExpiredTokenException", "RequestExpired", "TokenRefreshRequired"}
# These codes mean wrong keys. They are also sent for keys that were rotated, and by MinIO for a
# session that has ended.
REJECTED = {"InvalidAccessKeyId", "InvalidToken", "InvalidTokenId", "SignatureDoesNotMatch"}
# These codes are worth a retry even if their status is 400 or 409. Either the upload was damaged in
# transit, or the store is throttling requests, or KMS or STS is throttling the store.
_RETRYABLE = {
    "BadDigest",
    "ConditionalRequestConflict",
    "IncompleteBody",
    "KMS.ThrottlingException",
    "OperationAborted",
    "PriorRequestNotComplete",
    "RequestLimitExceeded",
    "RequestThrottled",
    "RequestTimeout",
    "RequestTimeoutException",
    "SlowDown",
    "Throttling",
    "ThrottlingException",
    "TooManyRequestsException",
    "XAmzContentChecksumMismatch",
}
_FULL = {"QuotaExceeded", "XMinioAdminBucketQuotaExceeded", "XMinioStorageFull"}
# AWS names the action in a denial, such as kms:Decrypt. This matches no name of a bucket or a role.
_KMS_ACTION = r"not authorized to perform: kms:|customer master key"
# S3 says this if a request for an object with a KMS key is not signed, or is sent without TLS.
KMS_NEEDS = "Server Side Encryption with AWS KMS"


class Refusal(Exception):
    def __init__(
        self, status: int, code: str, region: str | None, pause: float = 0, message: str = ""
    ) -> None:
        self.status, self.pause, self._message = status, pause, message
        self.code = code if re.fullmatch(r"[A-Za-z][A-Za-z0-9.:]{0,63}", code) else ""
        # The bucket's region according to the store. It is checked, since it goes into a host name.
        self.region = region if region and re.fullmatch(r"[a-z0-9-]{1,40}", region) else None
        super().__init__(f"{self.code}, HTTP {status}" if self.code else f"HTTP {status}")

    @classmethod
    def parse(cls, status: int, headers: dict[str, str], body: bytes, pause: float) -> "Refusal":
        fields = dict(re.findall(r"<(Code|Message|Region)>([^<]*)<", body.decode("latin-1")))
        region = headers.get("x-amz-bucket-region") or fields.get("Region")
        return cls(status, fields.get("Code", ""), region, pause, fields.get("Message", ""))

    @property
    def is_retryable(self) -> bool:
        return self.code in _RETRYABLE or is_transient(self.status)

    def meaning(self, url: str, method: str, key: str) -> Exception:
        """Return the exception to raise for this refusal of a request."""
        status, code = self.status, self.code
        cause = f"the store {url} refused to {method} {key} ({self})."
        if code in _FULL or status == 507:
            return StoreError(f"{cause} It is full: free some space, or raise its quota.")
        if self.is_retryable:
            return Transient(str(self), pause=self.pause)
        if code == "NoSuchBucket":
            return StoreError(f"the bucket of {url} does not exist. Create it, or check --store.")
        # This comes before the 404, with which MinIO answers for an object whose KMS key is gone.
        if advice := self._policy_advice(method):
            kind = ReadOnlyError if status == 403 and method != "GET" else StoreError
            return kind(f"{cause} {advice}")
        if status == 404 and method in ("GET", "DELETE"):
            return NotFoundError(f"the store {url} has no {key}.")
        if code in EXPIRED:
            return StoreError(f"{cause} The AWS credentials have expired: renew them.")
        if code in REJECTED:
            return StoreError(
                f"{cause} The credentials are wrong: check the AWS profile, or without the "
                "setting aws_profile, AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
            )
        if code == "RequestTimeTooSkewed":
            return StoreError(f"{cause} This machine's clock is wrong: set it.")
        if code == "InvalidObjectState":
            return StoreError(f"{cause} The object is archived: change its storage class.")
        if status == 403 and method == "GET":
            return StoreError(
                f"{cause} These credentials may not read it, or it is missing and they lack "
                "s3:ListBucket. Check the name, the bucket's policy and that of its KMS key."
            )
        if status == 403:
            advice = "Use credentials that allow it, or change the bucket's policy."
            if method == "PUT":
                advice += " If that demands a KMS key in each upload, set kms_key."
            return ReadOnlyError(f"{cause} {advice}")
        return StoreError(f"{cause} Check --store, the region and AWS_ENDPOINT_URL.")

    def _policy_advice(self, method: str) -> str | None:
        """Return what to do if a KMS key or a VPC endpoint is the cause."""
        if re.search(_KMS_ACTION, self._message) or self.code == "KMS.AccessDeniedException":
            action = "kms:Decrypt" if method == "GET" else "kms:GenerateDataKey"
            return (
                f"These credentials may not use its KMS key. Allow them {action}, in their own "
                "policy and in that of the key."
            )
        if self.code.lower().startswith(("kms.", "kms:")):
            where = "that the object was written with" if method == "GET" else "for new objects"
            return f"The KMS key {where} is missing, disabled or unusable. Check that key."
        if KMS_NEEDS in self._message:
            return "It has a KMS key, which S3 uses only over TLS. Give an https:// endpoint."
        if "VPC endpoint policy" in self._message:
            return "The policy of the VPC endpoint forbids it. Allow the store's bucket there."
        return None
