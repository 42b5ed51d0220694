"""The node's copies of the store's key, the signing key and the allowed signers.

The values alone decide which of these the settings name. So a Secret that loses its item can't turn
encryption or signatures off, and a file is only ever replaced by one that snapfs can use.
"""

import logging
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from snapfs.crypto import key
from snapfs.crypto.signatures import SigningKey
from snapfs.crypto.signers import AllowedSigners
from snapfs.errors import SnapfsError, UsageError
from snapfs.node.install import files
from snapfs.node.install.values import InstallValues

log = logging.getLogger(__name__)

# A key that was refused is tried again after this long, since the store may have gained it.
RETRY_SECONDS = 30.0

# For each setting, the name of its file on the node. That is also the item's name in a Secret.
_NAMES = {"key_file": "key", "signing_key": "signing-key", "allowed_signers": "allowed-signers"}
_SOURCES = {
    "key_file": "the item `key` of encryption.secret",
    "signing_key": "the item `signing-key` of signing.secret",
    "allowed_signers": "the value signing.allowedSigners",
}


class NodeKeys:
    def __init__(self, values: InstallValues, pod_root: Path) -> None:
        self._values = values
        self._paths = {setting: Path(values.root, "etc", name) for setting, name in _NAMES.items()}
        mounted = {"key_file": values.key_secret, "signing_key": values.signing_secret}
        self._secrets = {name: pod_root / at.lstrip("/") for name, at in mounted.items() if at}
        self._used = [*self._secrets, *(["allowed_signers"] if values.allowed_signers else [])]
        self._refused: dict[str, tuple[bytes | None, float]] = {}  # With the time of the next try.

    def settings(self) -> dict[str, str]:
        command = {"key_command": self._values.key_command} if self._values.key_command else {}
        return command | {setting: str(self._paths[setting]) for setting in self._used}

    def write(self) -> None:
        """Copy all the files to the node. If one of them is unfit, raise and copy none."""
        found = {setting: self._read(setting) for setting in self._used}
        for setting, data in found.items():
            with self._checked(setting, data):
                pass
        for setting, data in found.items():
            self._replace(setting, data)
        # This is no reason to refuse the values, which may be revoking that very key.
        if "signing_key" in found and (why := self._unlisted(self._paths["signing_key"])):
            log.warning("%s", why)

    def remove_unused(self) -> None:
        """Delete the files that the values no longer ask for, once no setting names them."""
        for setting, path in self._paths.items():
            path.with_suffix(".new").unlink(missing_ok=True)  # A pod that was killed leaves it.
            if setting not in self._used and path.exists():
                path.unlink()
                log.warning("removed %s, since the values no longer set it", path)

    def follow(self, locked: Callable[[Path], str]) -> None:
        """Copy each key that has changed in its Secret, unless that would stop the node's work.

        A Secret changes on all nodes at once, with no rollout to stop. `locked` says why the key in
        a file doesn't open the store.
        """
        for setting in self._secrets:
            data = None
            try:
                data = self._read(setting)
                if self._is_current(setting, data) or self._is_waiting(setting, data):
                    continue
                with self._checked(setting, data) as draft:
                    if why := (locked if setting == "key_file" else self._unlisted)(draft):
                        raise SnapfsError(why)
                self._replace(setting, data)
            except (OSError, SnapfsError) as error:
                if not self._is_waiting(setting, data):
                    log.warning("keeping the old %s: %s", _NAMES[setting], error)
                    self._refused[setting] = data, time.monotonic() + RETRY_SECONDS

    def _is_current(self, setting: str, data: bytes) -> bool:
        return self._paths[setting].exists() and self._paths[setting].read_bytes() == data

    def _is_waiting(self, setting: str, data: bytes | None) -> bool:
        refused, next_try = self._refused.get(setting, (None, 0))
        return data == refused and time.monotonic() < next_try

    def _read(self, setting: str) -> bytes:
        if setting == "allowed_signers":
            return self._values.allowed_signers.encode()
        secret = self._secrets[setting]
        try:
            return (secret / _NAMES[setting]).read_bytes()
        except FileNotFoundError:
            items = sorted(path.name for path in secret.glob("*") if not path.name.startswith(".."))
            raise UsageError(
                f"{_SOURCES[setting]} is missing. That Secret has: {', '.join(items) or 'nothing'}."
            ) from None

    @contextmanager
    def _checked(self, setting: str, data: bytes) -> Iterator[Path]:
        """Yield a file with this data, which snapfs has read as it will read the real one."""
        if not data.strip():
            raise UsageError(f"{_SOURCES[setting]} is empty.")
        draft = self._paths[setting].with_suffix(".new")
        try:
            files.write(draft, data)
            try:
                _load(setting, str(draft))
            except UsageError as error:
                cause = str(error).replace(f"{setting} {draft}", _SOURCES[setting])
                raise UsageError(cause) from None
            yield draft
        finally:
            draft.unlink(missing_ok=True)

    def _replace(self, setting: str, data: bytes) -> None:
        path = self._paths[setting]
        with suppress(FileNotFoundError):
            os.chmod(path, 0o600)  # A file that is replaced keeps its mode.
        if files.write(path, data):
            log.info("wrote %s from %s", path, _SOURCES[setting])

    def _unlisted(self, signing_key: Path) -> str:
        if "allowed_signers" not in self._used:
            return ""
        allowed = AllowedSigners(str(self._paths["allowed_signers"]))
        if not allowed.objection(SigningKey(str(signing_key)).public):
            return ""
        return (
            "signing.allowedSigners doesn't allow the key of signing.secret, so the nodes refuse "
            "what they sign with it. Add its public key there."
        )


def _load(setting: str, path: str) -> None:
    if setting == "key_file":
        key.from_file(path)
    elif setting == "signing_key":
        SigningKey(path)
    elif not AllowedSigners(path).signers:
        raise UsageError(f"{_SOURCES[setting]} allows no Ed25519 key for the namespace snapfs.")
