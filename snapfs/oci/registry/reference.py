"""The name of an image in a registry, by Docker's rules."""

import re
from contextlib import suppress
from typing import NamedTuple
from urllib.parse import urlsplit

from snapfs.errors import UsageError
from snapfs.oci.stream import is_digest
from snapfs.text import printable

PREFIX = "docker://"
HUB = "docker.io"
_HUB_API = "registry-1.docker.io"
MAX_NAME = 255

_LABEL = r"[a-z0-9](?:[a-z0-9-]{0,61}[a-z0-9])?"
_HOST = rf"(?:{_LABEL}(?:\.{_LABEL})*|\[[0-9a-f:]+\])(?::[0-9]{{1,5}})?"
_COMPONENT = r"[a-z0-9]+(?:(?:[._]|__|-+)[a-z0-9]+)*"
_TAG = r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,127}"


class ImageReference(NamedTuple):
    host: str  # With its port, if it has one.
    name: str
    tag: str | None  # Exactly one of the tag and the digest is set.
    digest: str | None

    def __str__(self) -> str:
        version = f"@{self.digest}" if self.digest else f":{self.tag}"
        return f"{PREFIX}{self.host}/{self.name}{version}"

    @property
    def server(self) -> str:
        """The host that answers requests."""
        return _HUB_API if self.host == HUB else self.host


def canonical_host(host: str) -> str:
    host = host.lower()
    return HUB if host in ("index.docker.io", _HUB_API) else host


def _is_host(host: str) -> bool:
    with suppress(ValueError):  # urlsplit checks an IPv6 address, and the port's range.
        return bool(re.fullmatch(_HOST, host)) and urlsplit(f"//{host}").port != 0
    return False


def parse(spec: str) -> ImageReference:
    """Parse docker://[HOST/]NAME[:TAG][@DIGEST]. A digest overrides a tag."""
    rest, at, digest = spec[len(PREFIX) :].partition("@")
    if at and not re.fullmatch(r"(sha\d+:)?[0-9A-Fa-f]*", digest):
        # What comes before the @ may be a password, so the message doesn't repeat it.
        raise UsageError(
            "the image's name has an @ that no digest follows. Write docker://HOST/NAME@DIGEST. "
            "A user name and a password don't belong there: use `docker login`."
        )

    def refusal(cause: str) -> UsageError:
        return UsageError(
            f"{printable(spec[:400])} is not an image's name: {cause}. "
            "Write docker://HOST/NAME[:TAG|@DIGEST], such as docker://ghcr.io/team/app:v1."
        )

    if at and not is_digest(digest):
        raise refusal("a digest is sha256: and 64 hex digits in lower case")
    if "://" in rest:
        raise refusal("it has a second scheme")
    host, slash, path = rest.partition("/")
    looks_like_host = "." in host.partition(":")[0] or host.partition(":")[0] == "localhost"
    if looks_like_host and not path:
        raise refusal("it has only a host")
    if not (slash and (looks_like_host or ":" in host)):
        host, path = HUB, rest
    host = canonical_host(host)
    if not _is_host(host):
        raise refusal("its host or port is not valid")
    name, colon, tag = path.partition(":")
    if len(name) > MAX_NAME or not re.fullmatch(rf"{_COMPONENT}(?:/{_COMPONENT})*", name):
        raise refusal(
            f"NAME is 1 to {MAX_NAME} lower-case letters and digits, with . _ - or / between them"
        )
    if colon and not re.fullmatch(_TAG, tag):
        raise refusal("TAG is 1 to 128 letters, digits and _ . -, and doesn't start with . or -")
    if host == HUB and "/" not in name:
        name = f"library/{name}"
    return ImageReference(host, name, None if digest else tag or "latest", digest or None)
