"""Stores by URL: a directory, `s3://bucket/prefix`, or read-only `http(s)://`.

Opening a store touches neither disk nor network, and imports only the kind that the URL names.
"""

import os

from snapfs.errors import ReadOnlyError, UsageError
from snapfs.store.base import ReadableStore, Store


def open_store(
    url: str, retry_deadline: float | None = None, profile: str = "", kms_key: str = ""
) -> ReadableStore:
    """Open a store for reading. The result is a `Store` wherever the kind allows writes."""
    scheme, separator, rest = url.partition("://")
    if "\0" in url:
        raise UsageError("the store URL holds a NUL character. Check --store or SNAPFS_STORE.")
    match scheme.lower() if separator else None:
        case None:
            return _directory(url)
        case "file" if rest.startswith("/"):
            from urllib.parse import unquote

            return _directory(unquote(rest, errors="surrogateescape"))
        case "s3":
            from snapfs.store.s3 import S3Store

            return S3Store(url, retry_deadline, profile, kms_key)
        case "http" | "https":
            from snapfs.store.web import WebStore

            return WebStore(url, retry_deadline)
    raise UsageError(
        f"a store URL can't start with {scheme[:20]}:// like that. "
        "Give a directory, s3://bucket/prefix or http(s)://host/path."
    )


def open_writable(
    url: str, retry_deadline: float | None = None, profile: str = "", kms_key: str = ""
) -> Store:
    return require_writable(open_store(url, retry_deadline, profile, kms_key))


def require_writable(store: ReadableStore) -> Store:
    if not isinstance(store, Store):
        raise ReadOnlyError(
            f"{store.url} can't be written or listed: HTTP stores are read-only. "
            "Give --store the directory or the s3:// URL behind it."
        )
    return store


def _directory(path: str) -> Store:
    from snapfs.store.directory import DirectoryStore

    return DirectoryStore(os.path.abspath(path))
