"""Answering a registry's challenge, with a password or with a token from its token server.

Credentials are looked up only once the registry asks for them, and again for each new token,
because those of a cloud's helper expire too.
"""

import base64
import logging
import math
import re
import threading
import time
from contextlib import closing
from urllib.parse import urlencode

from snapfs.oci.registry import credentials
from snapfs.oci.registry.credentials import HelperError, Login
from snapfs.oci.registry.errors import RegistryError
from snapfs.oci.registry.reference import ImageReference
from snapfs.oci.registry.transport import Transport
from snapfs.oci.registry.tries import raise_if_transient
from snapfs.text import printable

log = logging.getLogger(__name__)

# A token lasts at least this long if its server doesn't say. It is replaced a little early, so
# that it doesn't expire on its way to the registry.
DEFAULT_TOKEN_SECONDS = 60
TOKEN_USE = 0.9

_WORD = r"[\w!#$%&'*+.^`|~-]+"
_PART = re.compile(rf'({_WORD})(?:\s*=\s*(?:"((?:[^"\\]|\\.)*)"|([^\s,]*)))?')


def parse_challenges(header: str) -> dict[str, dict[str, str]]:
    """Return the parameters of each scheme in WWW-Authenticate. All names are in lower case."""
    schemes: dict[str, dict[str, str]] = {}
    parameters: dict[str, str] = {}
    for part in _PART.finditer(header):
        name, quoted, plain = part.groups()
        if quoted is None and plain is None:
            parameters = schemes.setdefault(name.lower(), {})
        else:
            parameters.setdefault(name.lower(), plain or re.sub(r"\\(.)", r"\1", quoted or ""))
    return schemes


class Authenticator:
    """Keeps the Authorization header for one repository. Safe to use from many threads."""

    def __init__(self, image: ImageReference, transport: Transport) -> None:
        self._image, self._transport = image, transport
        self._lock = threading.Lock()
        self._schemes: dict[str, dict[str, str]] = {}
        self._header: str | None = None
        self._expiry = math.inf
        self._login: Login | None = None
        self._helper_failure: HelperError | None = None
        self._secrets: set[str] = set()

    def header(self, timeout: float) -> str | None:
        with self._lock:
            if time.monotonic() > self._expiry:
                self._renew(timeout)
            return self._header

    def challenged(self, challenge: str, refused: str | None, timeout: float) -> None:
        """Replace the header that the registry has refused, unless another thread already has."""
        with self._lock:
            if self._header == refused:
                self._schemes = parse_challenges(challenge)
                self._renew(timeout)

    def refusal(self, detail: str = "") -> RegistryError:
        """Return the error for a request that was denied even with the best header."""
        host, name = self._image.host, self._image.name
        if self._login:
            return RegistryError(
                f"{host} denied access to {name} with the credentials from {self._login.source}"
                f"{detail}. The password may be wrong or expired, or the repository may be missing "
                f"or closed to that account. Check the name, and run `docker login {host}`."
            )
        start = f"{host} denied access to {name} without a login{detail}"
        if self._helper_failure:
            return RegistryError(f"{start}, and {self._helper_failure}")
        return RegistryError(
            f"{start}. The repository may be private or missing. Check the name, and run "
            f"`docker login {host}`. There are no credentials for it in "
            f"{printable(' or '.join(credentials.files()))}."
        )

    def redact(self, text: str) -> str:
        """Hide the secrets that were sent, in case a server's message repeats one."""
        with self._lock:
            secrets = sorted(filter(None, self._secrets), key=len, reverse=True)
        for secret in secrets:
            text = text.replace(secret, "***")
        return text

    def _renew(self, timeout: float) -> None:
        if not self._schemes.keys() & {"bearer", "basic"}:
            raise RegistryError(
                f"{self._image.host} asks for a login, but offers neither basic nor token "
                "authentication. Check that it is an image registry."
            )
        self._login = login = self._find_login()
        basic = None
        if login:
            pair = f"{login.user}:{login.password}".encode(errors="replace")
            basic = f"Basic {(encoded := base64.b64encode(pair).decode())}"
            self._secrets |= {encoded, login.password, login.identity_token}
        if "bearer" not in self._schemes:
            self._header, self._expiry = basic, math.inf
            return
        began = time.monotonic()
        if login and login.registry_token:
            token, seconds = login.registry_token, math.inf
        else:
            token, seconds = self._fetch_token(login, basic, timeout)
        if not re.fullmatch(r"[!-~]+", token):
            raise RegistryError(
                f"the login to {self._image.host} gave no usable token. Check the registry's "
                "token server, or log in again."
            )
        self._secrets.add(token)
        self._header, self._expiry = f"Bearer {token}", began + seconds * TOKEN_USE

    def _find_login(self) -> Login | None:
        try:
            return credentials.find_login(self._image)
        except HelperError as error:
            if not self._helper_failure:
                log.warning("trying %s without a login: %s", self._image.host, error)
            self._helper_failure = error
            return None

    def _fetch_token(
        self, login: Login | None, basic: str | None, timeout: float
    ) -> tuple[str, float]:
        challenge = self._schemes["bearer"]
        url, body = challenge.get("realm", ""), None
        scopes = challenge.get("scope", "").split() or [f"repository:{self._image.name}:pull"]
        fields = {"service": challenge["service"]} if "service" in challenge else {}
        if login and login.identity_token:
            fields |= {"grant_type": "refresh_token", "refresh_token": login.identity_token}
            fields |= {"client_id": "snapfs", "scope": " ".join(scopes)}
            body = urlencode(fields, errors="replace").encode()
            headers = {"Content-Type": "application/x-www-form-urlencoded"}
        else:
            url += ("&" if "?" in url else "?") + urlencode(fields | {"scope": scopes}, doseq=True)
            headers = {"Authorization": basic} if basic else {}
        with closing(self._transport.send(url, headers, timeout, body)) as reply:
            raise_if_transient(reply)
            if reply.status != 200:
                raise self.refusal(f" (HTTP {reply.status} from its token server)")
            answer = reply.fields()
        token, seconds = answer.get("token") or answer.get("access_token"), answer.get("expires_in")
        is_known = isinstance(seconds, int | float) and 0 < seconds < 1 << 32
        return (
            token if isinstance(token, str) else "",
            seconds if seconds and is_known else DEFAULT_TOKEN_SECONDS,
        )
