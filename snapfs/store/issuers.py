"""Requests for a role's keys, to the three services that issue them to workers.

Each function makes one try and explains no failure. It raises one of `FAILURES`, and boto3 then
asks the same service again and reports what is wrong.
"""

import json
import re
from datetime import datetime
from typing import Any, NamedTuple
from urllib.parse import quote, urlencode

from snapfs.errors import SnapfsError
from snapfs.store.connection import Pool, split
from snapfs.store.retry import Transient
from snapfs.store.signature import Keys

FAILURES = Transient, SnapfsError, OSError, ValueError, LookupError, TypeError
# A failure costs this long before boto3 starts on its own tries, which wait longer.
TIMEOUT = 2.0
# The instance metadata service answers within milliseconds. Where there is none, or a container is
# too many hops away from it, a request gets no answer at all.
INSTANCE_TIMEOUT = 0.25
# A reply holds a session token of a few kilobytes, and little else.
MAX_REPLY = 64 << 10


class Issued(NamedTuple):
    keys: Keys
    expiry: float  # Seconds since 1970.


def web_identity(pool: Pool, *, url: str, role: str, session: str, token_file: str) -> Issued:
    """Exchange a token for keys at STS, as a pod with an IAM role for its service account does."""
    with open(token_file) as file:
        form = {
            "Action": "AssumeRoleWithWebIdentity",
            "Version": "2011-06-15",
            "RoleArn": role,
            "RoleSessionName": session,
            "WebIdentityToken": file.read(),
        }
    headers = {"Content-Type": "application/x-www-form-urlencoded; charset=utf-8"}
    reply = _ask(pool, "POST", url, headers, TIMEOUT, urlencode(form).encode())
    # A value with an XML escape doesn't match, and so is left to boto3.
    return _issued(dict(re.findall(r"<(\w+)>([^<&]*)</", reply)), "SessionToken")


def container(pool: Pool, *, url: str, token: str | None, token_file: str | None) -> Issued:
    """Ask the credentials endpoint of ECS or of EKS Pod Identity."""
    if token_file:
        with open(token_file) as file:
            token = file.read()
    headers = {"Accept": "application/json"} | ({"Authorization": token} if token else {})
    return _issued(json.loads(_ask(pool, "GET", url, headers, TIMEOUT)), "Token")


def instance(pool: Pool, *, url: str) -> Issued:
    """Ask EC2's instance metadata service, in version 2 of its protocol."""
    lifetime = {"x-aws-ec2-metadata-token-ttl-seconds": "60"}
    token = _ask(pool, "PUT", f"{url}/latest/api/token", lifetime, INSTANCE_TIMEOUT)
    headers = {"x-aws-ec2-metadata-token": token}
    roles = f"{url}/latest/meta-data/iam/security-credentials/"
    role = quote(_ask(pool, "GET", roles, headers, TIMEOUT), safe="+=,@")
    return _issued(json.loads(_ask(pool, "GET", roles + role, headers, TIMEOUT)), "Token")


def _ask(
    pool: Pool, method: str, url: str, headers: dict[str, str], timeout: float, body: bytes = b""
) -> str:
    origin, parts = split(url, "the source of the credentials")
    target = (parts.path or "/") + (parts.query and f"?{parts.query}")
    if method != "GET":
        headers = headers | {"Content-Length": str(len(body))}
    with pool.request(origin, target, headers, timeout, method, body) as response:
        if response.status != 200:
            raise Transient(f"HTTP {response.status}")
        return response.read_up_to(MAX_REPLY).decode()


def _issued(fields: Any, token_field: str) -> Issued:
    keys = Keys(fields["AccessKeyId"], fields["SecretAccessKey"], fields[token_field])
    expiry = datetime.fromisoformat(fields["Expiration"])
    if expiry.tzinfo is None or not all(key and isinstance(key, str) for key in keys):
        raise ValueError("the reply is unusual")
    return Issued(keys, expiry.timestamp())
