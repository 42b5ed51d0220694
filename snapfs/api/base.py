"""The base class of every group of operations.

Each method imports what it needs only when it is called, so that a restore doesn't wait for the
publisher's or the mount's libraries to load.
"""

import os
from collections.abc import Mapping, Sequence

from snapfs import settings
from snapfs.errors import UsageError

StrPath = str | os.PathLike[str]


def optional_path(path: StrPath | None) -> str | None:
    return None if path is None else os.fsdecode(path)


def checked_variables(values: Mapping[str, str] | None) -> dict[str, str]:
    variables = dict(values or {})
    for name, value in variables.items():
        if not (name and isinstance(value, str)) or "=" in name or "\0" in name + value:
            raise UsageError(
                f"the variable {name[:100]!r} needs a name without '=' and a string value, "
                "and neither can hold a NUL character."
            )
    return variables


class Verbs:
    """The base of the mixins that make up `Client`. It holds the settings."""

    def __init__(
        self,
        store: StrPath | None = None,
        cache: StrPath | None = None,
        *,
        config: StrPath | None = None,
        **others: StrPath | Sequence[StrPath] | float | None,
    ) -> None:
        """Choose a store, a cache, a settings file, or any other setting by its name.

        A setting that isn't given here comes from the environment, or else from the settings file.
        """
        self._loaded = settings.load(store, cache, config, **others)

    @property
    def _settings(self) -> settings.Settings:
        """The settings with an empty keyring, so that no key outlasts the call that needed it."""
        return self._loaded._replace(keyring=settings.Keyring.empty())
