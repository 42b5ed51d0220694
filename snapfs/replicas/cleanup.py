"""Cleaning up after a replica: in its supervisor, or in `snapfs stop` if that has died."""

import logging
from collections.abc import Callable, Sequence
from functools import partial

from snapfs.restore.registry import RegistryEntry
from snapfs.restore.runtime import Runtime
from snapfs.restore.step import Step

log = logging.getLogger(__name__)


def clean(entry: RegistryEntry, runtime: Runtime, steps: Sequence[Step]) -> None:
    """Let the runtime and every step clean up after a replica whose processes are gone."""
    logging_failure(partial(runtime.clean, entry))
    for step in reversed(steps):
        logging_failure(partial(step.stopped, entry))
    entry.cleaned = True


def logging_failure(action: Callable[[], object]) -> None:
    """Run one part of a clean-up, whose failure must not keep the other parts from running."""
    try:
        action()
    except Exception as error:
        log.warning("while cleaning up: %s", error)
