"""The entry point of `create`. It needs only the standard library to fall back to plain runc."""

import gc
import os
import shutil
import signal
import sys
from contextlib import suppress
from typing import NoReturn


def main() -> NoReturn:
    gc.disable()  # This process is short-lived, and a collection would only delay the start.
    name = os.environ.get("SNAPFS_RUNC") or "runc"
    if not (runc := shutil.which(name)):
        sys.exit(f"snapfs: there is no {name} on PATH. Install it, or name one in SNAPFS_RUNC.")
    command = [os.path.abspath(runc), *sys.argv[1:]]
    try:
        from snapfs.node.wrapper.create import create

        create(command)
    except Exception as error:
        with suppress(OSError):
            print(f"snapfs: starting cold: snapfs failed: {error!r}.", file=sys.stderr, flush=True)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and runc would too.
        signal.signal(number, signal.SIG_DFL)
    with suppress(OSError):
        os.execv(command[0], command)
    sys.exit(f"snapfs: can't start {command[0]}. Check that it is runc.")
