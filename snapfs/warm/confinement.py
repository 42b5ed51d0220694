"""Checking --user, --workdir, --memory and --cpus, before anything is started.

Only their form is checked here. Whether a user or a folder exists depends on whether the ref is a
container, so the runtime decides that.
"""

import os
import re
from typing import TYPE_CHECKING

from snapfs.errors import UsageError

if TYPE_CHECKING:
    from snapfs.warm.recipe import Recipe

# runc itself needs a few MiB in the container's cgroup. Docker has the same lower bound.
LEAST_MEMORY, MOST_MEMORY = 6 << 20, 1 << 50
# The kernel's shortest quota is a hundredth of its period, and it supports no more cores than this.
LEAST_CPUS, MOST_CPUS = 0.01, 8192
# runc refuses a higher id. The kernel takes 2^32 - 1 for "unchanged", which would mean root.
HIGHEST_ID = (1 << 31) - 1
MAX_PATH = 4095

_NAME = r"[^\s:\0/-][^\s:\0/]{0,255}"


def confined(
    recipe: "Recipe",
    *,
    user: str | None,
    workdir: str | os.PathLike[str] | None,
    memory: int | None,
    cpus: float | None,
) -> "Recipe":
    return recipe._replace(
        user=None if user is None else checked_user(user),
        workdir=None if workdir is None else _workdir(workdir),
        memory=None if memory is None else _memory(memory),
        cpus=None if cpus is None else _cpus(cpus),
    )


def checked_user(value: object) -> str:
    if not (
        isinstance(value, str)
        and value.isprintable()
        and re.fullmatch(f"{_NAME}(:{_NAME})?", value)
    ):
        raise UsageError(
            f"--user can't be {_shown(value)}. Give USER or USER:GROUP as text, each a name or a "
            "number, as in nobody or 1000:1000."
        )
    if any(part.isdecimal() and int(part) > HIGHEST_ID for part in value.split(":")):
        raise UsageError(f"--user can't be {_shown(value)}. Give numbers up to {HIGHEST_ID}.")
    return value


def _workdir(value: object) -> str:
    path = os.fsdecode(value) if isinstance(value, str | os.PathLike) else ""
    if not 0 < len(path) <= MAX_PATH or "\0" in path:
        raise UsageError(f"--workdir can't be {_shown(value)}. Give the path of a folder.")
    return path


def _memory(value: object) -> int:
    if not isinstance(value, int) or not LEAST_MEMORY <= value <= MOST_MEMORY:
        raise UsageError(
            f"--memory can't be {_shown(value)}. Give a size from {LEAST_MEMORY >> 20} MiB to "
            "1 PiB, such as 512M. A plain number counts bytes, and must be a whole one."
        )
    return value


def _cpus(value: object) -> float:
    if (
        isinstance(value, bool)
        or not isinstance(value, int | float)
        or not LEAST_CPUS <= value <= MOST_CPUS
    ):
        raise UsageError(
            f"--cpus can't be {_shown(value)}. Give a number of cores from {LEAST_CPUS} to "
            f"{MOST_CPUS}, such as 1.5."
        )
    return float(value)


def _shown(value: object) -> str:
    return repr(value)[:80]
