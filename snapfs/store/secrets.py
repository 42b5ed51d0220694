"""The secrets with which snapfs reaches stores, so that a dump can be searched for them."""

import os
from collections.abc import Iterator
from contextlib import suppress
from urllib.parse import unquote, urlsplit

from snapfs.errors import StoreError
from snapfs.settings import Settings
from snapfs.store import profile
from snapfs.store.base import ReadableStore
from snapfs.store.retry import Transient
from snapfs.store.s3 import S3Store

_KEY_VARIABLES = "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "AWS_SECURITY_TOKEN"
_CONTAINER_TOKEN = "AWS_CONTAINER_AUTHORIZATION_TOKEN"
_URL_VARIABLES = "SNAPFS_STORE", "http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY"
# A token has a few kilobytes. If its file is larger, searching for its start is enough.
_MAX_TOKEN = 16 << 10


def own_secrets(settings: Settings, store: ReadableStore) -> dict[str, str]:
    """Map each secret to where it comes from, in words that are safe to print.

    AWS credentials count even if the store is a directory, because `copy` could take a snapshot
    from there to the bucket that they give access to.
    """
    found: dict[str, str] = {}
    for secret, source in (*_of_aws(settings.aws_profile), *_of_urls(), *_in_use(store)):
        if secret:
            found.setdefault(secret, source)
    return found


def _of_aws(own_profile: str) -> Iterator[tuple[str | None, str]]:
    """Yield the keys that sign requests, and the tokens that can be exchanged for such keys."""
    environ = os.environ
    name = own_profile or environ.get("AWS_DEFAULT_PROFILE") or environ.get("AWS_PROFILE")
    name = name or "default"
    if not own_profile and environ.get("AWS_ACCESS_KEY_ID"):
        name = ""  # Keys in the environment win over the environment's profile.
    seen = set()
    last: dict[str, str] = {}
    while name and name not in seen:  # A role is assumed with its source profile's keys.
        seen.add(name)
        last = profile.read(name)
        for key in profile.KEYS[1:]:
            yield last.get(key), f"{key} of the AWS profile {name}"
        yield _token(last.get("web_identity_token_file")), f"the token of the AWS profile {name}"
        name = last.get("source_profile", "")
    if not own_profile or last.get("credential_source", "").lower() == "environment":
        yield from ((environ.get(variable), variable) for variable in _KEY_VARIABLES)
    if not own_profile:
        yield _token(environ.get(file := "AWS_WEB_IDENTITY_TOKEN_FILE")), f"the token in {file}"
    if not (own_profile and profile.KEYS[0] in last):  # Without keys, boto3 may use a role.
        yield environ.get(_CONTAINER_TOKEN), _CONTAINER_TOKEN
        yield _token(environ.get(file := f"{_CONTAINER_TOKEN}_FILE")), f"the token in {file}"


def _token(path: str | None) -> str | None:
    if path and os.path.isfile(path):
        with suppress(OSError), open(path, "rb") as file:
            return os.fsdecode(file.read(_MAX_TOKEN).strip())
    return None


def _of_urls() -> Iterator[tuple[str | None, str]]:
    for variable in _URL_VARIABLES:
        url = os.environ.get(variable, "")
        if "://" not in url and variable == "SNAPFS_STORE":
            continue
        with suppress(ValueError):
            parts = urlsplit(url if "://" in url else f"http://{url}")
            yield parts.query, f"the query of {variable}"
            if parts.password:
                # Joined to its user name, even a short password won't match by chance.
                for secret in (f"{parts.username}:{parts.password}@", unquote(parts.password)):
                    yield secret, f"the password of {variable}"


def _in_use(store: ReadableStore) -> Iterator[tuple[str | None, str]]:
    """Yield the keys that sign requests now. They may come from a program or the machine's role."""
    if not isinstance(store, S3Store):
        return
    # If the source of the keys fails, the next request to the store reports that.
    with suppress(StoreError, Transient):
        _, secret, token = store._access.keys()
        yield secret, "the store's secret key"
        yield token, "the store's session token"
