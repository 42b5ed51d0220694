"""AWS Signature Version 4, for the one request that snapfs signs itself: a GET of an object."""

import hashlib
import hmac
import time
from functools import lru_cache
from typing import NamedTuple

EMPTY_BODY = hashlib.sha256().hexdigest()


class Keys(NamedTuple):
    access: str
    secret: str
    token: str | None

    def __repr__(self) -> str:
        return "Keys(hidden)"


def sign(keys: Keys, region: str, host: str, path: str, now: float) -> dict[str, str]:
    """Return the headers that authorize a GET of `path`, which is already escaped."""
    stamp = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime(now))
    scope = f"{stamp[:8]}/{region}/s3/aws4_request"
    headers = {"x-amz-content-sha256": EMPTY_BODY, "x-amz-date": stamp}
    if keys.token:
        headers["x-amz-security-token"] = keys.token
    signed = {"host": host} | headers  # The signature requires the names in sorted order.
    names = ";".join(signed)
    lines = "".join(f"{name}:{value}\n" for name, value in signed.items())
    request = hashlib.sha256(f"GET\n{path}\n\n{lines}\n{names}\n{EMPTY_BODY}".encode()).hexdigest()
    text = f"AWS4-HMAC-SHA256\n{stamp}\n{scope}\n{request}"
    signature = hmac.digest(_signing_key(keys.secret, scope), text.encode(), "sha256").hex()
    headers["Authorization"] = (
        f"AWS4-HMAC-SHA256 Credential={keys.access}/{scope}, "
        f"SignedHeaders={names}, Signature={signature}"
    )
    return headers


@lru_cache(maxsize=4)
def _signing_key(secret: str, scope: str) -> bytes:
    key = f"AWS4{secret}".encode(errors="surrogateescape")
    for part in scope.split("/"):
        key = hmac.digest(key, part.encode(), "sha256")
    return key
