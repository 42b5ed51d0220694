"""What this node remembers of the earlier containers of one workload, name and image.

It only explains cold starts and avoids repeating failures, so it is safe to delete.
"""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import msgspec

from snapfs.node import notes
from snapfs.node.wrapper.container import Container, Reason
from snapfs.node.wrapper.key import Fit
from snapfs.restore.linux import processes
from snapfs.settings import Settings
from snapfs.warm import failures
from snapfs.warm.fingerprint.code import identify

# If one part of the key differs in this many containers in a row, it is most likely a per-pod
# value. A snapshot of each such container would only fill the store.
MAX_CHANGES = 5
KEPT_KEYS = 16


class FailedSnapshot(msgspec.Struct, kw_only=True):
    id: str
    text: str
    reason: Reason
    # Whether it failed after its container had started. The next container then starts cold.
    is_late: bool = False


class History(msgspec.Struct, kw_only=True):
    parts: dict[str, str] = {}  # Those of the last container's key.
    changes: dict[str, int] = {}  # For each part, in how many containers in a row it has differed.
    keys: list[str] = []
    failed: FailedSnapshot | None = None
    # Whether a container has exited under the seccomp filter before it was ready.
    is_unfiltered: bool = False

    def add(self, fit: Fit) -> None:
        is_new = bool(self.parts) and fit.ref.tag not in self.keys
        names = {name for name, _ in self.parts.items() ^ fit.parts.items()} if is_new else set()
        self.changes = {name: self.changes.get(name, 0) + 1 for name in sorted(names)}
        self.parts = fit.parts
        self.keys = [*(key for key in self.keys if key != fit.ref.tag), fit.ref.tag][-KEPT_KEYS:]

    def always_differs(self) -> list[str]:
        return [name for name, count in self.changes.items() if count >= MAX_CHANGES]


def path_of(settings: Settings, container: Container, fit: Fit) -> str:
    whose = [settings.store, container.namespace, fit.workload, container.name, fit.overlay.image]
    return os.path.join(_folder(settings), identify(whose))


@contextmanager
def edited(path: str) -> Iterator[History]:
    with notes.edited(path) as fields:
        history = History()
        with suppress(msgspec.ValidationError):
            history = msgspec.convert(fields, History)
        yield history
        fields.update(msgspec.to_builtins(history))


def forget_old(settings: Settings) -> None:
    for name in processes.listing(folder := _folder(settings)):
        with suppress(OSError):
            if (
                time.time() - os.stat(path := os.path.join(folder, name)).st_mtime
                > failures.REMEMBERED_SECONDS
            ):
                os.unlink(path)


def _folder(settings: Settings) -> str:
    return os.path.join(settings.state, "containers", "history")
