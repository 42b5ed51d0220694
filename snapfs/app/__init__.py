"""Lets a workload separate its set-up from the work that each replica must do again.

    from snapfs import app

    model = load()          # Runs in a cold start. Replicas skip it.

    @app.after_restore
    def connect(): ...      # Runs once in every replica, before any request.

    app.ready()             # Under `snapfs run`, the snapshot is taken here.

This package runs inside workloads, so it imports only the standard library. Importing it starts one
idle thread, through which snapfs reaches the hooks, even in a program that snapfs didn't start.
"""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, TypeVar, overload

from snapfs.app import _hooks, _listener

__all__ = [
    "after_restore",
    "before_snapshot",
    "keep_random_state",
    "method",
    "ready",
    "replica_id",
    "scratch",
    "weights",
]

_F = TypeVar("_F", bound=Callable[..., Any])


@overload
def before_snapshot(function: _F, /) -> _F: ...
@overload
def before_snapshot(*, deadline: float) -> Callable[[_F], _F]: ...
def before_snapshot(function: Any = None, /, *, deadline: float | None = None) -> Any:
    """Run a function or method, sync or async, before each snapshot.

    This is the place to close connections and drop secrets.

    If it raises, or takes more than `deadline` seconds, nothing is published. The default deadline
    is the worker's `hook_deadline` setting.
    """
    return _hooks.register("before_snapshot", function, deadline)


@overload
def after_restore(function: _F, /) -> _F: ...
@overload
def after_restore(*, deadline: float) -> Callable[[_F], _F]: ...
def after_restore(function: Any = None, /, *, deadline: float | None = None) -> Any:
    """Run a function or method, sync or async, once in every replica, before any request.

    It also runs in a process that carries on after its own snapshot. If it raises, or takes more
    than `deadline` seconds, the replica is ended.
    """
    return _hooks.register("after_restore", function, deadline)


def method(function: _F, /) -> _F:
    """Have `snapfs serve` answer `POST /name` with this method."""
    setattr(getattr(function, "__func__", function), _hooks.SERVED, True)
    return function


def ready() -> None:
    """Take the snapshot here, under `snapfs run`. The call returns once in each replica.

    In a program that runs without snapfs, both kinds of hook run and the program carries on. Only
    the first call does anything. From a coroutine, write `await asyncio.to_thread(app.ready)`.

    Under `snapfs run`, it raises RuntimeError if this process could not set up its hooks.
    """
    _listener.current.ready()


def replica_id() -> str | None:
    """Return this replica's id, as `snapfs ps` shows it. None during set-up and without snapfs."""
    return os.environ.get(_listener.REPLICA)


def keep_random_state() -> None:
    """Don't reseed `random`, numpy and torch in replicas: all of them draw the same numbers."""
    _listener.current.reseeds = False


def weights(*, shared: bool = False) -> AbstractContextManager[None]:
    """Store the CUDA tensors that are made in this block, and stream them straight to the GPU.

    With `shared`, they are read-only once a checkpoint has begun, and the snapshot's replicas on
    one GPU map a single copy. A write to them then fails with CUDA's "illegal memory access".

    The block covers torch's current device, on every thread. Without a GPU it has no effect.
    """
    from snapfs.app import _blocks

    return _blocks.block("shared" if shared else "weights")


def scratch() -> AbstractContextManager[None]:
    """Never store the CUDA tensors that are made in this block. In a replica they hold zeros.

    The block covers torch's current device, on this thread. Without a GPU it has no effect.
    """
    from snapfs.app import _blocks

    return _blocks.block("scratch")
