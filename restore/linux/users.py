"""Resolving `USER[:GROUP]` in the worker's accounts or an image's, and becoming that user."""

import os
from collections.abc import Callable
from typing import NamedTuple

from snapfs.restore.errors import OptionError, RestoreError


class Account(NamedTuple):
    uid: int
    gid: int
    groups: list[int]  # The supplementary ones. As in Docker, a GROUP leaves them out.
    name: str  # For a user without an entry, this is the number.
    home: str

    def variables(self) -> dict[str, str]:
        return {"HOME": self.home, "USER": self.name, "LOGNAME": self.name}

    def ids(self) -> list[int]:
        return [self.uid, self.gid, *sorted(self.groups)]

    def assume(self) -> None:
        """Make this process the user's, which ends its capabilities. It is safe after a fork."""
        os.setgroups(self.groups)
        os.setresgid(self.gid, self.gid, self.gid)
        os.setresuid(self.uid, self.uid, self.uid)

    def launcher(self) -> list[str]:
        """Return the command through which another one runs as this user."""
        groups = ",".join(map(str, self.groups))
        choice = f"--groups={groups}" if groups else "--clear-groups"
        return ["setpriv", f"--reuid={self.uid}", f"--regid={self.gid}", choice, "--"]


class UnknownNameError(RestoreError):
    def __init__(self, kind: str, name: str) -> None:
        super().__init__(
            f"the image runs as the {kind} {name!r}, but has no such {kind}. "
            "Add it to the image, or give a number in the image's USER."
        )
        self.kind, self.name = kind, name

    def of_option(self, place: str) -> OptionError:
        return OptionError(
            f"--user names the {self.kind} {self.name!r}, and {place} has no such {self.kind}. "
            "Add it there, or give a number."
        )


def on_worker(text: str) -> Account:
    """Resolve the value of --user as the worker's own programs do, through its name services."""
    import grp  # A start without --user needs neither.
    import pwd

    name, _, group = text.partition(":")
    try:
        entry = pwd.getpwuid(int(name)) if _is_id(name) else pwd.getpwnam(name)
    except KeyError:
        if not _is_id(name):
            raise UnknownNameError("user", name).of_option("this worker") from None
        # Docker would choose root's group, which can read too much on a worker.
        account = Account(int(name), int(name), [], name, "/")
    else:
        groups = os.getgrouplist(entry.pw_name, entry.pw_gid)
        account = Account(entry.pw_uid, entry.pw_gid, groups, entry.pw_name, entry.pw_dir or "/")
    if not group:
        return account
    try:
        gid = int(group) if _is_id(group) else grp.getgrnam(group).gr_gid
    except KeyError:
        raise UnknownNameError("group", group).of_option("this worker") from None
    return account._replace(gid=gid, groups=[])


def in_image(text: str, read: Callable[[str], bytes]) -> Account:
    """Resolve a user as Docker does. `read` returns a file of the image, or empty bytes."""
    name, _, group = text.partition(":")
    name = name or "0"
    entry = _look_up(name, _table(read("/etc/passwd"), 6), "user")
    account = Account(int(name), 0, [], name, "/") if entry is None else _account(entry)
    groups = _table(read("/etc/group"), 4)
    if group:
        found = _look_up(group, groups, "group")
        return account._replace(gid=int(found[2] if found else group))
    members = [int(row[2]) for row in groups if entry and entry[0] in row[3].split(",")]
    return account._replace(groups=members)


def _account(row: list[str]) -> Account:
    return Account(int(row[2]), int(row[3]), [], row[0], row[5] or "/")


def _table(data: bytes, columns: int) -> list[list[str]]:
    rows = (line.strip().split(":") for line in data.decode("utf-8-sig", "replace").splitlines())
    numbers = slice(2, 4 if columns > 4 else 3)
    return [row for row in rows if len(row) >= columns and all(map(_is_id, row[numbers]))]


def _is_id(text: str) -> bool:
    return text.isdecimal() and len(text) <= 10


def _look_up(key: str, rows: list[list[str]], kind: str) -> list[str] | None:
    found = next((row for row in rows if row[2 if _is_id(key) else 0] == key), None)
    if found is None and not _is_id(key):
        raise UnknownNameError(kind, key)
    return found
