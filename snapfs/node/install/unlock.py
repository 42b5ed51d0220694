"""Checking that the node's key fits its store.

That takes a process of its own, because the store's client reads the launchers' variables.
"""

import subprocess
import sys

from snapfs import settings
from snapfs.errors import LockedError, SnapfsError
from snapfs.repository import Repository

# `key_command` and the store have deadlines of their own, unless a setting has lifted them.
SECONDS = 120


def obstacle(env: dict[str, str]) -> str:
    """Say why a process with these variables can't open the store, or return "" if it can."""
    command = [sys.executable, "-P", "-m", __name__]
    try:
        done = subprocess.run(
            command,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            errors="replace",
            timeout=SECONDS,
        )
    except subprocess.TimeoutExpired:
        return f"the store didn't open in {SECONDS} s."
    if not done.returncode:
        return ""
    return done.stdout.strip() or f"the check of the key has ended with status {done.returncode}."


def _main() -> int:
    has_key = True
    try:
        chosen = settings.load()
        has_key = chosen.has_key
        with Repository.open(chosen) as repository:
            repository.encryption.check()
    except SnapfsError as error:
        # A node without a key needn't wait for a store that is down. It has nothing to get wrong.
        if has_key or isinstance(error, LockedError):
            print(error)
            return 1
    return 0


if __name__ == "__main__":
    sys.exit(_main())
