"""The credentials that `docker login` or `podman login` has stored for a registry.

No message here quotes a file's values or a helper's output, because either may be a secret.
"""

import base64
import json
import os
import re
import subprocess
from dataclasses import dataclass, field
from typing import Any

from snapfs.errors import SnapfsError, UsageError
from snapfs.oci.registry.reference import HUB, ImageReference, canonical_host
from snapfs.text import printable

# A cloud's helper may have to fetch a token first, which takes a few seconds.
HELPER_SECONDS = 30.0
MAX_FILE_BYTES = 4 << 20

_HUB_KEY = "https://index.docker.io/v1/"  # The name under which Docker stores its own registry.
_IDENTITY_USER = "<token>"  # With this user name, a helper's secret is an identity token.


class HelperError(SnapfsError):
    """A credential helper is missing or has failed. A public image can be pulled without it."""


@dataclass(frozen=True)
class Login:
    source: str  # The file or the helper that it came from.
    user: str = field(default="", repr=False)
    password: str = field(default="", repr=False)
    identity_token: str = field(default="", repr=False)  # A token server exchanges it for a token.
    registry_token: str = field(default="", repr=False)  # The registry takes it as it is.


def files() -> list[str]:
    """Return the files that may hold credentials. The first that has some for a registry wins."""
    get, home = os.environ.get, os.path.expanduser("~")
    paths = [os.path.join(get("DOCKER_CONFIG") or f"{home}/.docker", "config.json")]
    if chosen := get("REGISTRY_AUTH_FILE"):
        return [chosen, *paths]
    folders = get("XDG_RUNTIME_DIR"), get("XDG_CONFIG_HOME") or f"{home}/.config"
    return paths + [f"{folder}/containers/auth.json" for folder in folders if folder]


def find_login(image: ImageReference) -> Login | None:
    failure = None
    for path in files():
        config = _read(path)
        helper = _entry(config, "credHelpers", image, path)
        if helper := config.get("credsstore") if helper is None else helper:
            try:
                if login := _ask_helper(helper, image.host, path):
                    return login
            except HelperError as error:
                failure = failure or error
        if login := _stored(_entry(config, "auths", image, path) or {}, image.host, path):
            return login
    if failure:
        raise failure
    return None


def _read(path: str) -> dict[str, Any]:
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
        if len(data) > MAX_FILE_BYTES:
            raise _unusable(path, f"it is over the limit of {MAX_FILE_BYTES >> 20} MiB")
        config = _decode(data) if data.strip() else {}
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except OSError as error:
        raise _unusable(path, str(error.strerror)) from None
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, column {error.colno}"
        raise _unusable(path, f"it is not valid JSON ({error.msg}: {place})") from None
    except (ValueError, RecursionError):
        raise _unusable(path, "it is not JSON in UTF-8") from None
    if not isinstance(config, dict):
        raise _unusable(path, "it is not a JSON object")
    return config


def _decode(data: bytes) -> Any:
    """Parse JSON and put its keys in lower case, since Docker and podman ignore their case."""
    return json.loads(data, object_pairs_hook=lambda pairs: {k.lower(): v for k, v in pairs})


def _entry(config: dict[str, Any], section: str, image: ImageReference, path: str) -> Any:
    """Return a section's entry for an image. Podman's keys may name a part of a registry."""
    entries = config.get(section.lower()) or {}
    if not isinstance(entries, dict):
        raise _unusable(path, f'"{section}" is not an object')
    best, found = "", None
    for key, entry in entries.items():
        _, is_url, rest = key.strip().rpartition("://")
        host, _, below = rest.partition("/")
        # The path of a URL, such as /v1/, is that of the API and not of a repository.
        below = "" if is_url or below in ("v1/", "v2/") else below
        prefix = f"{canonical_host(host)}/{below}".rstrip("/") + "/"
        is_better = len(prefix) > len(best) or (prefix == best and not found)
        if is_better and f"{image.host}/{image.name}/".startswith(prefix):
            best, found = prefix, entry
    return found


def _stored(entry: Any, host: str, path: str) -> Login | None:
    names = "auth", "username", "password", "identitytoken", "registrytoken"
    values = [entry.get(name) or "" for name in names] if isinstance(entry, dict) else [None]
    if not all(isinstance(value, str) for value in values):
        raise _unusable(path, f"its entry for {host} is not an object of strings")
    auth, user, password, identity, token = map(str, values)
    if auth:
        try:
            pair = base64.b64decode("".join(auth.split()) + "==").decode(errors="surrogateescape")
            # `echo USER:PASSWORD | base64` adds a line break, which no password ends in.
            user, password = pair.rstrip("\0\r\n").split(":", 1)
        except ValueError:
            raise _unusable(path, f'"auth" for {host} is not USER:PASSWORD in base64') from None
    if not (user or password or identity or token):
        return None
    return Login(printable(path), user, password, identity, token)


def _ask_helper(helper: object, host: str, path: str) -> Login | None:
    if not (isinstance(helper, str) and re.fullmatch(r"[\w.+-]+", helper)):
        raise _unusable(path, f"its credential helper for {host} is not the name of a program")
    program, server = f"docker-credential-{helper}", _HUB_KEY if host == HUB else host
    named = f"{program}, which {printable(path)} names,"
    advice = f"To see why, run `echo {server} | {program} get`."
    try:
        done = subprocess.run(
            [program, "get"], input=server.encode(), capture_output=True, timeout=HELPER_SECONDS
        )
    except OSError as error:
        raise HelperError(f"{named} can't be run: {error.strerror}. Put it on PATH.") from None
    except subprocess.TimeoutExpired:
        raise HelperError(f"{named} gave no answer in {HELPER_SECONDS:g} s. {advice}") from None
    if done.returncode:
        if b"credentials not found" in done.stdout.lower() + done.stderr.lower():
            return None
        raise HelperError(f"{named} failed with status {done.returncode}. {advice}")
    try:
        answer = _decode(done.stdout)
        user, secret = answer.get("username") or "", answer.get("secret") or ""
    except (AttributeError, ValueError, RecursionError):
        user = secret = None
    if not (isinstance(user, str) and isinstance(secret, str)):
        raise HelperError(f"{named} printed no Username and Secret in JSON. {advice}")
    if user == _IDENTITY_USER:
        return Login(program, identity_token=secret)
    return Login(program, user, secret) if secret else None


def _unusable(path: str, cause: str) -> UsageError:
    return UsageError(
        f"can't read registry credentials from {printable(path)}: {cause}. "
        "Fix the file, or remove it and log in again."
    )
