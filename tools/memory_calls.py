"""Drives `workloads/memory_calls.c`, for the tests and for the soak."""

import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

SOURCE = Path(__file__).with_name("workloads") / "memory_calls.c"
STYLES = ("moves", "forks", "growth", "untouched", "hostile")
# The styles in which the pager may have to end the replica.
UNDECIDABLE = ("untouched", "hostile")
# The words in the pager's error when it can't determine the order of two calls.
UNKNOWN_ORDER = "the kernel doesn't say in which order"
TIMEOUT = 150


def is_right(style, outcome):
    """Return whether a run verified all its pages, or was ended for a reason its style allows."""
    return outcome.startswith("ok ") or (style in UNDECIDABLE and UNKNOWN_ORDER in outcome)


class MemoryCalls:
    def __init__(self, folder):
        self._folder = folder
        self.program = folder / "memory_calls"
        subprocess.run(["gcc", "-O2", "-pthread", SOURCE, "-o", self.program], check=True)

    @contextmanager
    def ready(self):
        """Yield the pid of a process that has filled its memory, and waits for `begin`."""
        quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
        with subprocess.Popen([self.program, self._folder], start_new_session=True, **quiet) as it:
            try:
                self._wait(lambda: (self._folder / "ready").exists())
                yield it.pid
            finally:
                it.kill()

    def begin(self, seed, style):
        """Have the next replica make calls from its first moment."""
        for name in ("stop", "result", *(path.name for path in self._folder.glob("draft-*"))):
            (self._folder / name).unlink(missing_ok=True)
        (order := self._folder / "order").write_text(f"{seed} {style}")
        order.rename(self._folder / "go")

    def outcome(self, client, replica):
        """End the calls, and return the program's verdict, or else why its replica has ended."""
        result = self._folder / "result"

        def look():
            (row,) = (row for row in client.ps() if row["replica"] == replica)
            if result.exists():
                return result.read_text()
            return row["state"] != "running" and (row["reason"] or f"status {row['status']}")

        (self._folder / "stop").touch()
        return self._wait(look)

    def _wait(self, condition):
        deadline = time.monotonic() + TIMEOUT
        while not (answer := condition()):
            if time.monotonic() > deadline:
                raise TimeoutError(f"memory_calls did not respond in {TIMEOUT} s")
            time.sleep(0.02)
        return answer
