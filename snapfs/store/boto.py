"""A wrapper around boto3 that turns off its retries and translates its errors into ours.

boto3 is slow to import. Only this module and `session` import it, and they are themselves imported
only when a request needs them.
"""

import base64
import hashlib
import io
import threading
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import urllib3.exceptions
from botocore import exceptions
from botocore.config import Config
from botocore.parsers import ResponseParserError

from snapfs.errors import SnapfsError, StoreError
from snapfs.store import connection, tls
from snapfs.store.credentials import CredentialsUnavailable, missing, refused
from snapfs.store.profile import files
from snapfs.store.program import CredentialProcess
from snapfs.store.refusal import Refusal
from snapfs.store.response import number
from snapfs.store.retry import FIRST_TIMEOUT, Transient
from snapfs.store.session import Session
from snapfs.store.signature import Keys

# boto3's requests get this multiple of a GET's timeout. A write is answered only once it is
# durable, and a listing may have to scan, so both take longer than a GET.
TIMEOUT_FACTOR = 3

# The sources of credentials that can fail: botocore's name for each, and its name in our messages.
_SOURCES = {
    "assume-role": "STS",
    "assume-role-with-web-identity": "STS",
    "container-role": "the container's credentials endpoint",
    "custom-process": "the profile's credential_process",
    "iam-role": "the instance metadata service",
    "sso": "SSO",
}


class _Prepared(Exception):
    """Raised in a boto3 event handler to capture a signed request before it is sent."""


class Boto:
    def __init__(
        self,
        profile: str,
        region: str | None,
        program: CredentialProcess,
        keys: Callable[[], Keys] | None = None,
    ) -> None:
        """If `keys` is given, it supplies the keys of each request, and no source is asked."""
        self._lock = threading.Lock()
        self._endpoint: str | None = None
        self._addressing = Config()
        self._clients: dict[float, Any] = {}
        self._pooled_since = time.monotonic()
        with _credential_errors("their source"):
            self._session = Session(profile, region, program)
        self.ca_bundle = self._session.ca_bundle
        if keys:
            self._session.sign_with(keys)
        with _credential_errors("their source", self.ca_bundle):
            credentials: Any = self._session.get_credentials()
        if credentials is None:
            raise missing(profile)
        # botocore renews credentials while it signs a request to the bucket. Wrapping this method
        # is the only way to distinguish a failed renewal from a failure of that request.
        translate = _credential_errors(
            _SOURCES.get(credentials.method, "their source"), self.ca_bundle
        )
        credentials.get_frozen_credentials = translate(credentials.get_frozen_credentials)
        self._credentials = credentials

    def send_to(self, endpoint: str, style: Any, ca_bundle: str | None) -> None:
        """Before the first request, replace the address and the CA bundle of the AWS settings."""
        self._endpoint = endpoint
        self.ca_bundle = self._session.ca_bundle = ca_bundle
        # botocore refuses these variants beside an endpoint, which already reflects them.
        self._addressing = Config(
            use_fips_endpoint=False,
            use_dualstack_endpoint=False,
            s3={
                "addressing_style": style,
                "use_accelerate_endpoint": False,
                "payload_signing_enabled": False,
            },
        )

    def keys(self) -> Keys:
        """Return the current keys. Those that expire are renewed ahead of time."""
        frozen = self._credentials.get_frozen_credentials()
        return Keys(frozen.access_key or "", frozen.secret_key or "", frozen.token)

    def call(self, operation: str, timeout: float, **parameters: object) -> Any:
        # urllib3 doesn't track how long each connection has been idle, so the whole pool is dropped
        # once it is older than the limit for an idle connection.
        if time.monotonic() - self._pooled_since >= connection.MAX_IDLE_SECONDS:
            self.close()
        try:
            with _translated(self.ca_bundle):
                client = self._client(timeout)
                try:
                    return getattr(client, operation)(**parameters)
                except ValueError:  # The XML is well formed, but holds an invalid number or date.
                    raise Transient("the reply was damaged") from None
        except Transient:
            # After a stall or a reset the other pooled connections are probably dead too, and each
            # of them would waste one attempt.
            self.close()
            raise

    def prepare_get(self, bucket: str, key: str) -> tuple[str, dict[str, str]]:
        """Return the URL and the authorizing headers that boto3 would send."""
        try:
            self.call("get_object", FIRST_TIMEOUT, Bucket=bucket, Key=key)
        except _Prepared as prepared:
            (request,) = prepared.args
        headers = {
            name: value.decode() if isinstance(value, bytes) else value
            for name, value in request.headers.items()
            if name.lower().startswith(("x-amz-", "authorization"))
        }
        return request.url, headers

    def close(self) -> None:
        """Drop the pooled connections. Requests under way go on, and later ones connect anew."""
        with self._lock:
            self._pooled_since = time.monotonic()
            for client in self._clients.values():
                client.close()

    def _client(self, timeout: float) -> Any:
        # A client's timeouts can't be changed. So the timeout is rounded to one value for each
        # power of two, and each value gets a client of its own.
        rounded = 2.0 ** int(timeout).bit_length() * 0.75
        with self._lock:
            if rounded not in self._clients:
                config = Config(
                    connect_timeout=rounded * TIMEOUT_FACTOR,  # It also limits each send.
                    read_timeout=rounded * TIMEOUT_FACTOR,
                    max_pool_connections=connection.MAX_IDLE,
                    # Turn off boto3's own checksums. An upload carries just one, which `Body`
                    # computes and which is sent in a form that every store can parse.
                    request_checksum_calculation="when_required",
                    response_checksum_validation="when_required",
                    s3={"payload_signing_enabled": False},
                )
                client = self._session.create_client(
                    "s3", endpoint_url=self._endpoint, config=config.merge(self._addressing)
                )
                client.meta.events.register("before-send.s3.GetObject", _capture_request)
                client.meta.events.register("before-sign.s3.PutObject", _skip_expect_header)
                self._clients[rounded] = client
            return self._clients[rounded]


class Body(io.RawIOBase):
    """Presents an object's parts as one file. Reads return views of the parts, without copying."""

    def __init__(self, parts: Sequence[bytes | memoryview]) -> None:
        self._parts = [memoryview(part).cast("B") for part in parts if len(part)]
        self.size = sum(map(len, self._parts))
        self.sent_before = False
        self.seek(0)

    def crc32(self) -> str:
        value = 0
        for part in self._parts:
            value = zlib.crc32(part, value)
        return base64.b64encode(value.to_bytes(4)).decode()

    def md5(self) -> str:
        digest = hashlib.md5(usedforsecurity=False)
        for part in self._parts:
            digest.update(part)
        return base64.b64encode(digest.digest()).decode()

    def read(self, size: int = -1) -> Any:
        if size < 0:
            return b"".join(iter(lambda: self.read(self.size), b""))
        while self._index < len(self._parts) and self._inside >= len(self._parts[self._index]):
            self._inside -= len(self._parts[self._index])
            self._index += 1
        if self._index == len(self._parts):
            return b""
        view = self._parts[self._index][self._inside : self._inside + size]
        self._inside += len(view)
        self._position += len(view)
        return view

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if whence != io.SEEK_SET:
            offset += self.size if whence == io.SEEK_END else self._position
        self._index, self._inside = 0, offset
        self._position: int = offset
        return offset

    def seekable(self) -> bool:
        return True


def _capture_request(request: Any, **_: object) -> None:
    raise _Prepared(request)


def _skip_expect_header(request: Any, **_: object) -> None:
    # `Expect: 100-continue` costs a round trip, so the first attempt leaves it out. A retry keeps
    # it: a store that refuses a large body part-way resets the connection, and its reason can be
    # read only if it gets the chance to refuse before the body is sent.
    if not getattr(request.data, "sent_before", False):
        del request.headers["Expect"]


def _address(error: exceptions.BotoCoreError) -> str | None:
    return urllib3.util.parse_url(error.kwargs["endpoint_url"]).netloc


@contextmanager
def _credential_errors(source: str, ca_bundle: str | None = None) -> Iterator[None]:
    """Translate the errors of a request for credentials into ours, and name `source` in them."""
    try:
        with _translated(ca_bundle):
            yield
    except Refusal as refusal:
        raise refused(source, refusal) from None
    except CredentialsUnavailable:
        raise
    except Transient as failure:
        raise CredentialsUnavailable(f"{source} failed: {failure}") from None
    except (KeyError, TypeError, AttributeError):  # botocore doesn't check the shape of a reply.
        raise CredentialsUnavailable(f"the reply of {source} holds none") from None


@contextmanager
def _translated(ca_bundle: str | None) -> Iterator[None]:
    """Translate boto3's errors into ours, without chaining: they can quote URLs and secrets."""
    try:
        yield
    except exceptions.ClientError as error:
        meta, details = error.response.get("ResponseMetadata", {}), error.response.get("Error", {})
        headers = meta.get("HTTPHeaders", {})
        region = headers.get("x-amz-bucket-region") or details.get("Region")
        pause = number(headers.get("retry-after", "")) or 0
        status, code = meta.get("HTTPStatusCode", 0), details.get("Code") or ""
        message = str(details.get("Message"))
        raise Refusal(status, code, str(region) if region else None, pause, message) from None
    except (exceptions.ConnectTimeoutError, exceptions.ReadTimeoutError):
        raise Transient("no answer", stalled=True) from None
    except exceptions.SSLError as error:
        if "CERTIFICATE_VERIFY_FAILED" in str(error):
            raise tls.untrusted(_address(error), ca_bundle) from None
        raise Transient("TLS failed") from None
    except exceptions.EndpointConnectionError as error:
        raise Transient(f"can't connect to {_address(error)}") from None
    except (
        exceptions.ConnectionError,
        exceptions.HTTPClientError,
        urllib3.exceptions.HTTPError,
    ) as error:
        if isinstance(cause := getattr(error, "kwargs", {}).get("error"), SnapfsError):
            raise cause from None  # This is our own error: the CA bundle could not be loaded.
        raise Transient("the connection broke", stalled="timed out" in str(error)) from None
    except (exceptions.IncompleteReadError, ResponseParserError):
        raise Transient("the reply was damaged") from None
    except (exceptions.CredentialRetrievalError, exceptions.MetadataRetrievalError) as error:
        source = _SOURCES.get(str(error.kwargs.get("provider")), "their source")
        raise CredentialsUnavailable(f"{source} failed") from None
    except exceptions.ProfileNotFound as error:
        raise StoreError(
            f"there is no AWS profile {error.kwargs['profile']!r} in {' or '.join(files())}. "
            "Add it, or correct the setting aws_profile or AWS_PROFILE."
        ) from None
    except exceptions.ConfigParseError as error:
        raise StoreError(
            f"can't parse {error.kwargs['path']}. It must be an INI file in UTF-8 with no BOM."
        ) from None
    except exceptions.BotoCoreError as error:
        cause = str(error).rstrip(".")
        raise StoreError(f"the AWS settings don't work: {cause}. Correct them.") from None
    except (ValueError, OSError, RuntimeError) as error:
        # These come from an invalid endpoint, a missing credential program, or renewed credentials
        # that have already expired.
        raise StoreError(
            f"the AWS settings don't work ({type(error).__name__}). "
            "Check AWS_ENDPOINT_URL and the source of the credentials."
        ) from None
