"""`create`, the one command that `snapfs-runc` doesn't pass on to runc."""

import os
import sys


def main() -> None:
    runc = os.environ.get("SNAPFS_RUNC") or "runc"
    os.execvp(runc, [runc, *sys.argv[1:]])
