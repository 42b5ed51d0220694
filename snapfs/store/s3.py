"""A store in an S3 bucket, or in anything that speaks the protocol.

Reads use the small HTTP client in `remote`. Writes and listings go through boto3, and use only what
every compatible store supports: single PUTs and DELETEs, and no conditional requests.
"""

import re
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, TypeVar, cast

from snapfs.errors import NotFoundError, StoreError, UsageError
from snapfs.store.aws import Access
from snapfs.store.base import Listed, Store
from snapfs.store.credentials import CredentialsRefused, CredentialsUnavailable
from snapfs.store.loan import BucketLoan, LentAccess
from snapfs.store.refusal import EXPIRED, REJECTED, Refusal
from snapfs.store.remote import FOUND, MAX_ERROR_BODY, RemoteStore, retry_after
from snapfs.store.response import Response
from snapfs.store.retry import Transient
from snapfs.telemetry import trace

T = TypeVar("T")

# S3 limits a key to 1,024 bytes. This limit on the prefix leaves room for the longest ref.
MAX_PREFIX = 512
# The error codes with which stores refuse a CRC32 header that they don't support.
_UNKNOWN_CHECKSUM = {"InvalidArgument", "InvalidRequest", "NotImplemented", "BadRequest", ""}


class S3Store(RemoteStore, Store):
    def __init__(
        self, url: str, retry_deadline: float | None = None, profile: str = "", kms_key: str = ""
    ) -> None:
        bucket, _, prefix = url.partition("://")[2].partition("/")
        folders = [folder for folder in prefix.split("/") if folder]
        if not re.fullmatch(r"[A-Za-z0-9._-]{3,255}", bucket):
            raise UsageError(
                "the store URL has no valid bucket name. Write it as s3://bucket/prefix, and give "
                "a server or keys in AWS_ENDPOINT_URL, AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
            )
        if (
            not prefix.isprintable()
            or len(prefix.encode()) > MAX_PREFIX
            or {".", ".."} & {*folders}
        ):
            raise UsageError(
                f"the store's prefix must be plain text of at most {MAX_PREFIX} bytes, "
                "with no . or .. in its path. Choose another."
            )
        super().__init__("/".join([f"s3://{bucket}", *folders]), retry_deadline)
        self._bucket, self._prefix = bucket, "".join(f"{folder}/" for folder in folders)
        self._profile = profile
        self._encryption = (
            {"ServerSideEncryption": "aws:kms", "SSEKMSKeyId": kms_key} if kms_key else {}
        )
        self._access: Access | LentAccess = Access(
            bucket, None, profile, retry_deadline, self._pool
        )
        self._renewing = threading.Lock()
        self._accepted = False  # Whether any credentials have worked yet.
        self._checks_crc32 = True

    @contextmanager
    def _open(self, key: str, headers: dict[str, str], timeout: float) -> Iterator[Response]:
        with self._retry_stale_credentials(), self._handle_refusals("GET", key) as access:
            origin, target, signed = access.request(self._prefix + key)
            self._pool.ca_bundle = access.ca_bundle()
            with self._send(key, origin, target, headers | signed, timeout) as response:
                if response.status not in FOUND:
                    body = response.read_up_to(MAX_ERROR_BODY)
                    raise Refusal.parse(
                        response.status, response.headers, body, retry_after(response)
                    )
                self._accepted = True
                yield response

    def put(self, key: str, parts: Sequence[bytes | memoryview], *, mutable: bool = False) -> None:
        from snapfs.store.boto import Body

        body = Body(parts)
        caching = "no-cache" if mutable else "max-age=31536000, immutable"

        def send(call: Callable[..., Any], **checksum: str) -> Any:
            body.seek(0)
            try:
                reply = call(
                    "put_object",
                    Key=self._prefix + key,
                    Body=body,
                    CacheControl=caching,
                    **self._encryption,
                    **checksum,
                )
            except Transient:
                body.sent_before = True
                raise
            trace.count("uploaded_bytes", body.size)
            return reply

        def attempt(call: Callable[..., Any]) -> None:
            # CRC32 costs a fraction of MD5, but some stores refuse it and others ignore it. A store
            # that has checked it echoes it in the reply. With any other store, fall back to MD5.
            if self._checks_crc32:
                try:
                    crc32 = body.crc32()
                    if send(call, ChecksumCRC32=crc32).get("ChecksumCRC32") == crc32:
                        return
                except Refusal as refusal:
                    if refusal.status not in (400, 501) or refusal.code not in _UNKNOWN_CHECKSUM:
                        raise
                self._checks_crc32 = False
            send(call, ContentMD5=body.md5())

        self._run("PUT", key, attempt)

    def delete(self, key: str) -> None:
        with suppress(NotFoundError):
            self._run("DELETE", key, lambda call: call("delete_object", Key=self._prefix + key))

    def list(self, prefix: str) -> Iterator[Listed]:
        where = {"Prefix": self._prefix + prefix}

        def list_batch(call: Callable[..., Any]) -> tuple[tuple[Listed, ...], str | None]:
            # Garbage collection relies on a listing being complete, so a reply that may be
            # incomplete is an error.
            reply = call("list_objects_v2", **where)
            try:
                items = reply.get("Contents", ())
                found = tuple(
                    Listed(
                        item["Key"][len(self._prefix) :],
                        item["Size"],
                        item["LastModified"].timestamp(),
                    )
                    for item in items
                    if not item["Key"].endswith("/")  # Web consoles create such keys for folders.
                )
                token = reply["NextContinuationToken"] if reply["IsTruncated"] else None
            except KeyError:
                raise Transient("the listing was damaged") from None
            if not all(item["Key"].startswith(where["Prefix"]) for item in items):
                raise Transient("the listing was damaged")
            if token is not None and token in ("", where.get("ContinuationToken")):
                raise StoreError(f"the store {self.url} can't continue a long listing. Upgrade it.")
            return found, token

        while True:
            found, token = self._run("LIST", prefix, list_batch)
            yield from found
            if token is None:
                return
            where["ContinuationToken"] = token

    def clear_unfinished(self, before: float, *, dry_run: bool = False) -> int:
        """Do nothing: each object is one PUT, and S3 keeps nothing of an interrupted PUT."""
        return 0

    def grant(self) -> object:
        try:
            return super().grant(), self._access.lend()
        except (Transient, Refusal) as failure:
            # The caller then makes the request itself, which retries and reports this in full.
            raise StoreError(f"can't get access to the store {self.url}: {failure}.") from None

    def adopt(self, grant: object) -> None:
        remote, loan = cast("tuple[object, BucketLoan]", grant)
        super().adopt(remote)
        with self._renewing:
            access = self._access
            if isinstance(access, LentAccess) and access.loan.address == loan.address:
                access.loan = loan
            else:
                self._access = LentAccess(self._bucket, self._profile, loan)
                access.close()

    def close(self) -> None:
        super().close()
        self._access.close()

    def _run(self, method: str, key: str, action: Callable[[Callable[..., Any]], T]) -> T:
        """Retry `action`, which makes its requests with the function that it is given."""

        def attempt(timeout: float) -> T:
            def call(operation: str, **parameters: object) -> Any:
                boto = access.boto
                trace.count("requests")
                with trace.span("request", method, key=key):
                    reply = boto.call(operation, timeout, Bucket=self._bucket, **parameters)
                self._policy.answered = self._accepted = True
                return reply

            with self._retry_stale_credentials(), self._handle_refusals(method, key) as access:
                return action(call)

        return self._policy.run(attempt)

    @contextmanager
    def _handle_refusals(self, method: str, key: str) -> Iterator[Access | LentAccess]:
        """Yield the current `Access` for one try, and translate a refusal into our errors.

        If the region or the credentials caused the refusal, later tries get a new `Access`.
        """
        access = self._access
        try:
            yield access
        except Refusal as refusal:
            self._policy.answered = True
            if isinstance(access, LentAccess):  # Only the lender can renew it.
                raise refusal.meaning(self.url, method, key) from None
            if refusal.status in (301, 307, 400) and refusal.region not in (None, access.region):
                self._renew(access, refusal.region)
                raise Transient(f"the bucket is in {refusal.region}") from None
            if refusal.code in EXPIRED | REJECTED:
                # Credentials that worked and then expired are usually about to be replaced.
                expected = self._accepted and refusal.code in EXPIRED
                if self._renew(access, access.region).keys() != access.keys() or expected:
                    raise Transient(f"the AWS credentials no longer work ({refusal})") from None
            raise refusal.meaning(self.url, method, key) from None

    @contextmanager
    def _retry_stale_credentials(self) -> Iterator[None]:
        """Retry if a role's source keys worked before and are now refused as outdated.

        Such keys are usually being rotated, so the next try reads them again.
        """
        try:
            yield
        except CredentialsRefused as error:
            access = self._access
            if not (error.stale and self._accepted and isinstance(access, Access)):
                raise StoreError(str(error)) from None
            self._renew(access, access.region)
            raise CredentialsUnavailable(error.stale) from None

    def _renew(self, stale: Access, region: str | None) -> Access | LentAccess:
        with self._renewing:
            if self._access is stale:
                deadline = self._policy.chosen_deadline
                self._access = Access(self._bucket, region, self._profile, deadline, self._pool)
                stale.close()
            return self._access
