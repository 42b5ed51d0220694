"""Which hooks a program has, and how one is called.

A decorator in a class body sees a function, never an instance. Wrapping the class's constructor to
catch instances would break dataclasses, pickling and signatures. So the class is left alone, and
its live instances are looked up in the garbage collector's lists, once, before the snapshot.
"""

import gc
import inspect
import os
import queue
import sys
import threading
import traceback
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from functools import partial
from types import FrameType
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

SERVED = "__snapfs_method__"  # The attribute that `app.method` sets.
# One day is far longer than any real hook takes, and within the range of the system's timers.
MAX_DEADLINE = 86_400
# The longest time for which `Jobs.work` on the main thread delays a signal handler.
SIGNAL_INTERVAL = 0.5

Job = Callable[[], None]
Thread = Callable[[Job], object]  # Submits a job to some thread, without waiting for it.


class Hook(NamedTuple):
    event: str
    function: Callable[..., object]
    deadline: float | None = None

    @property
    def name(self) -> str:
        return str(getattr(self.function, "__qualname__", self.function))


class OverdueError(Exception):
    """A hook is past its deadline. The message is the hook's current stack trace."""


functions: list[Hook] = []


def register(event: str, function: Any, deadline: float | None) -> Any:
    if deadline is not None and not 0 < deadline <= MAX_DEADLINE:
        raise ValueError(f"a hook's deadline is in seconds, above 0 and up to {MAX_DEADLINE}")
    if function is None:
        return partial(register, event, deadline=deadline)
    plain = function.__func__ if isinstance(function, classmethod | staticmethod) else function
    if not callable(plain):
        raise TypeError(f"app.{event} takes a function. For a deadline, write deadline=SECONDS.")
    if _required(plain) > bool(_owner(plain)):
        raise TypeError(f"the hook {Hook(event, plain).name} must take no arguments but self")
    if inspect.isgeneratorfunction(plain) or inspect.isasyncgenfunction(plain):
        raise TypeError(f"the hook {Hook(event, plain).name} would never run: remove its `yield`")
    functions.append(Hook(event, plain, deadline))
    return function


def bound() -> list[Hook]:
    """Return the hooks in the order of their definition, a method once for each live instance."""
    methods = {hook.function for hook in functions if _required(hook.function)}
    owners = {(method.__module__, _owner(method)) for method in methods}
    instances = _live(lambda kind: not owners.isdisjoint(_lineage(kind))) if owners else []
    hooks: list[Hook] = []
    seen: set[tuple[str, int, str]] = set()
    for hook in functions:
        if hook.function not in methods:
            hooks.append(hook)
            continue
        name, owner = hook.function.__name__, (hook.function.__module__, _owner(hook.function))
        # Python mangles a private name with the name of its class.
        if name.startswith("__") and not name.endswith("__"):
            name = f"_{owner[1].rpartition('.')[2].lstrip('_')}{name}"
        for instance in instances:
            # Look the method up by name, so that a subclass's override runs, and runs only once.
            if owner in _lineage(type(instance)) and (hook.event, id(instance), name) not in seen:
                seen.add((hook.event, id(instance), name))
                function = getattr(instance, name, None) or hook.function.__get__(instance)
                hooks.append(hook._replace(function=function))
    return hooks


def running_loop() -> "AbstractEventLoop | None":
    """Return the program's running event loop, preferring the one on the main thread.

    Async hooks run there, because a connection works only on the loop that created it.
    """
    if "asyncio" not in sys.modules or not functions:
        return None
    import asyncio

    loops = _live(lambda kind: issubclass(kind, asyncio.AbstractEventLoop))
    running: list[AbstractEventLoop] = [loop for loop in loops if loop.is_running()]
    main = threading.main_thread().ident
    return max(running, key=lambda loop: getattr(loop, "_thread_id", main) == main, default=None)


def new_thread(job: Job) -> None:
    threading.Thread(target=job, name="snapfs hook", daemon=True).start()


class Jobs:
    """A queue of jobs, which run on the thread that calls `work`.

    It lets hooks run on the thread that created the objects which they use.
    """

    def __init__(self) -> None:
        self._queue: queue.SimpleQueue[Job | None] = queue.SimpleQueue()

    def __call__(self, job: Job) -> None:
        self._queue.put(job)

    def work(self) -> None:
        while True:
            try:
                # Python runs signal handlers on the main thread, but a signal that is delivered to
                # another thread doesn't interrupt this wait. Hence the timeout.
                job = self._queue.get(timeout=SIGNAL_INTERVAL)
            except queue.Empty:
                continue
            if job is None:
                return
            job()

    def finish(self) -> None:
        self._queue.put(None)


def submit(thread: Thread, function: Callable[[], object]) -> "Future[Any]":
    future: Future[Any] = Future()

    def job() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(function())
            except BaseException as error:
                future.set_exception(error)

    thread(job)
    return future


def call(hook: Hook, thread: Thread, loop: "AbstractEventLoop | None", limit: float | None) -> None:
    """Run a hook on `thread`, or on `loop` if it is async, and raise what it raises."""
    runners: list[int] = []

    def start() -> object:
        runners.append(threading.get_ident())
        return hook.function()

    future = submit(thread, start)
    if not wait([future], limit).done:
        future.cancel()
        frame = sys._current_frames().get(runners[0]) if runners else None
        raise OverdueError(_describe(reversed(list(traceback.walk_stack(frame))) if frame else []))
    if inspect.isawaitable(result := future.result()):
        _await(result, loop, limit)


def explain(error: BaseException) -> str:
    """Return a traceback, from the user's first frame on."""
    frames = error.__traceback__
    while frames and _is_plumbing(frames.tb_frame):
        # Keep the last frame, unless the error is a SyntaxError, which carries its own location.
        if not (frames.tb_next or isinstance(error, SyntaxError)):
            break
        frames = frames.tb_next
    return "".join(traceback.format_exception(type(error), error, frames)).rstrip()


def _await(
    result: Awaitable[object], loop: "AbstractEventLoop | None", limit: float | None
) -> None:
    import asyncio

    async def finish() -> None:
        await result

    if loop and loop.is_running():
        future = asyncio.run_coroutine_threadsafe(finish(), loop)
    else:
        future = submit(new_thread, lambda: asyncio.run(finish()))
    if not wait([future], limit).done:
        frames, step = [], result
        while frame := getattr(step, "cr_frame", None):
            frames.append((frame, frame.f_lineno))
            step = getattr(step, "cr_await")  # noqa: B009 - any awaitable may end the chain
        future.cancel()
        raise OverdueError(_describe(frames))
    future.result()


def _describe(frames: Any) -> str:
    own = [(frame, line) for frame, line in frames if not _is_plumbing(frame)]
    return "".join(traceback.StackSummary.extract(iter(own)).format()).rstrip()


def _is_plumbing(frame: FrameType) -> bool:
    module = frame.f_globals.get("__package__") or frame.f_globals.get("__name__", "")
    return module.partition(".")[0] in ("snapfs", "threading", "concurrent", "asyncio")


def _required(function: Callable[..., object]) -> int:
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # Some built-in functions have no signature.
        return 0
    return sum(
        p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in parameters
    )


def _owner(function: object) -> str:
    """Return the qualified name of the class in whose body a function was written, or ""."""
    owner: str = getattr(function, "__qualname__", "").rpartition(".")[0]
    return "" if owner.endswith("<locals>") or inspect.ismethod(function) else owner


def _lineage(kind: type) -> list[tuple[str, str]]:
    return [(getattr(base, "__module__", ""), base.__qualname__) for base in inspect.getmro(kind)]


def _live(wanted: Callable[[type], bool]) -> list[Any]:
    with _thawed():
        gc.collect()
        objects = gc.get_objects()
    # Use `type` and not `isinstance`, which would make a lazy proxy load its target to find its
    # class.
    kinds = {id(kind): kind for kind in map(type, objects)}
    chosen = {key for key, kind in kinds.items() if wanted(kind)}
    return [item for item in objects if id(type(item)) in chosen]


@contextmanager
def _thawed() -> Iterator[None]:
    """Undo `gc.freeze` for the block, since frozen objects are missing from `gc.get_objects`.

    Servers often call `gc.freeze` once they are warm.
    """
    frozen = gc.get_freeze_count()
    gc.unfreeze()
    try:
        yield
    finally:
        if frozen:
            gc.freeze()


if hasattr(os, "register_at_fork"):
    # A forked child drops the hooks, so that each hook runs once in a replica and not again in
    # every worker of a process pool.
    os.register_at_fork(after_in_child=functions.clear)
