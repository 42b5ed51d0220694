"""What every group of verbs shares.

Verbs import what they need when they are called: a restore must not wait for the publisher's
or the mount's libraries to load.
"""

import os

from snapfs import settings

StrPath = str | os.PathLike[str]


class Verbs:
    def __init__(
        self,
        store: StrPath | None = None,
        cache: StrPath | None = None,
        *,
        config: StrPath | None = None,
        **others: StrPath | float | None,
    ) -> None:
        """Choose a store, a cache, a settings file, or any other setting by its name.

        What is left out comes from the environment, then from the settings file.
        """
        self._settings = settings.load(store, cache, config, **others)
