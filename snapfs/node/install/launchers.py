"""The settings and credentials of the node's processes, and the scripts that point them there.

containerd's shim starts the wrapper, so it gets nothing from the pod. containerd's configuration
names a launcher, whose path stays the same from one release to the next.
"""

import logging
import os
import shlex
from codecs import BOM_UTF8
from pathlib import Path

from snapfs import settings
from snapfs.errors import UsageError
from snapfs.node.install import files
from snapfs.node.install.keys import NodeKeys
from snapfs.node.install.values import InstallValues

log = logging.getLogger(__name__)

PROFILE = "snapfs"
_FILES: tuple[str, ...] = "credentials", "ca.crt"
_KEYS = "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"
# Where Debian and Alpine, Red Hat, and SUSE keep their certificate authorities.
_AUTHORITIES = (
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
)


def write(
    values: InstallValues, release: Path, secret: Path | None, keys: NodeKeys, runc: str
) -> dict[str, str]:
    """Write the settings, and make `release` the one that new containers use.

    Return the variables that the launchers set.
    """
    etc, programs = Path(values.root, "etc"), Path(values.root, "bin")
    for folder in (etc, programs):
        folder.mkdir(0o700, exist_ok=True)
    own = os.fspath(release / "lib/ca-certificates.crt")
    env = {
        "SNAPFS_CONFIG": f"{etc}/config.toml",
        # The image sets these two, and a command that is run through `kubectl exec` inherits them.
        "SNAPFS_STATE": values.state,
        "SNAPFS_CACHE": values.cache,
        "SNAPFS_CRIU": f"{release}/bin/criu",
        "SSL_CERT_FILE": next(filter(os.path.exists, _AUTHORITIES), own),
    }
    chosen = values.settings | keys.settings()
    if runc:
        env["SNAPFS_RUNC"] = runc
    copied = copy_secret(secret, etc)
    if "credentials" in copied:
        env["AWS_SHARED_CREDENTIALS_FILE"] = f"{etc}/credentials"
        chosen = {"aws_profile": PROFILE} | chosen
    if "ca.crt" in copied:
        env["AWS_CA_BUNDLE"] = f"{etc}/ca.crt"
    text = _checked_settings(etc / "config.new", chosen)
    # In this order, the settings never name a file that is missing.
    keys.write()
    files.write(etc / "config.toml", text)
    keys.remove_unused()
    env |= values.env
    lines = [f"export {name}={shlex.quote(value)}" for name, value in env.items()]
    for name in ("snapfs", "snapfs-runc"):
        script = "\n".join(["#!/bin/sh", *lines, f'exec {release}/bin/{name} "$@"', ""])
        files.write(programs / name, script.encode(), 0o700)
    return env


def copy_secret(secret: Path | None, etc: Path) -> set[str]:
    """Bring the node's copy of the Secret up to date, and return the names of its files."""
    found = _read_secret(secret) if secret else {}
    for name in _FILES:
        if name not in found:
            (etc / name).unlink(missing_ok=True)
        elif files.write(etc / name, found[name]):
            log.info("wrote %s from the Secret", etc / name)
    return set(found)


def _read_secret(secret: Path) -> dict[str, bytes]:
    # kubelet swaps this link to change all keys at once. Two keys must not be of two versions.
    if (secret / "..data").is_symlink():
        secret /= os.readlink(secret / "..data")
    data = {name: (secret / name).read_bytes() for name in os.listdir(secret)}
    found = {name: data[name] for name in _FILES if name in data}
    texts = {name.upper(): value.removeprefix(BOM_UTF8).strip() for name, value in data.items()}
    keys = {name: texts[name] for name in _KEYS if name in texts}
    if "credentials" in found:
        found["credentials"] = found["credentials"].removeprefix(BOM_UTF8)
    elif keys or not found:
        if not all(map(keys.get, _KEYS[:2])) or any(len(key.split()) > 1 for key in keys.values()):
            raise UsageError(
                f"the Secret needs {_KEYS[0]} and {_KEYS[1]}, each of one word, or a file "
                f"`credentials` with the profile [{PROFILE}]. It has: {', '.join(sorted(data))}."
            )
        lines = [name.lower().encode() + b" = " + key for name, key in keys.items()]
        found["credentials"] = b"\n".join([f"[{PROFILE}]".encode(), *lines, b""])
    return found


def _checked_settings(draft: Path, chosen: dict[str, object]) -> bytes:
    """Return the text of a settings file. It must load, since running pods depend on it."""
    data = "".join(f"{files.toml_line(*item)}\n" for item in chosen.items()).encode()
    try:
        files.write(draft, data)
        settings.load(config=draft)
    except UsageError as error:
        cause = str(error).removeprefix(f"{draft}: ")
        raise UsageError(f"the chart's values give a wrong setting: {cause}") from None
    finally:
        draft.unlink(missing_ok=True)
    return data
