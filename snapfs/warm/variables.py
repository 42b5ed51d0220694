"""Noticing the caller's variables that a replica ignores, since it has the snapshot's values."""

import logging
import re
from collections.abc import Collection, Mapping

from snapfs.warm.fingerprint.code import identify

log = logging.getLogger(__name__)

MAX_NAMED = 8
# These describe a shell, a terminal or a service manager, or are snapfs's own settings. They differ
# at nearly every start.
_INCIDENTAL = re.compile(
    r"_|(OLD)?PWD|SHLVL|SHELL|PS\d|HOSTNAME|MAIL|LINES|COLUMNS|STY|WINDOW(ID)?|DISPLAY|COLORTERM"
    r"|LS_COLORS|INVOCATION_ID|JOURNAL_STREAM|NOTIFY_SOCKET|TERM|TERMINFO|TERM_PROGRAM\w*"
    r"|(SNAPFS|SSH|SUDO|XDG|DBUS|TMUX|SYSTEMD|VSCODE|MEMORY_PRESSURE)(_\w*)?"
)


def digests(inherited: Mapping[str, str], given: Collection[str]) -> dict[str, str]:
    """Return a hash of each inherited value. The `given` names get their values another way."""
    return {
        name: identify([name, value])[:8]
        for name, value in inherited.items()
        if name not in given and not _INCIDENTAL.fullmatch(name)
    }


def warn_of_ignored(
    stored: Mapping[str, str], inherited: Mapping[str, str], given: Collection[str]
) -> None:
    """Name the variables that differ from a snapshot's, but never show a value."""
    differences = digests(inherited, given).items() ^ stored.items()
    if names := sorted({name for name, _ in differences} - set(given)):
        more = f" and {len(names) - MAX_NAMED} more" if len(names) > MAX_NAMED else ""
        log.warning(
            "the replica has the snapshot's environment, so this one's %s%s had no effect. For a "
            "snapshot of each value, give it with --setup-env.",
            ", ".join(name if name.isprintable() else ascii(name) for name in names[:MAX_NAMED]),
            more,
        )
