"""The thread that answers snapfs's requests, and runs the hooks before and after a snapshot.

    running --before_snapshot--> paused --after_restore--> running, as a replica
                                        --resume---------> running, as the original

If the worker has a hook of its own to run after the workload's, the replica stays paused after
`after_restore` until an `admit` request arrives.

A paused process resumes by itself if it finds that snapfs has gone. So a checkpoint that is killed
doesn't leave a server without the connections that its hooks closed. A restored copy never resumes
by itself: it waits for the request that gives it its replica id.

The thread has a name that snapfs looks for in /proc. snapfs refuses to snapshot a process that has
such a thread but no channel, so a failure in this module can't be mistaken for a program without
hooks.
"""

import os
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple

from snapfs.app import _hooks, _linux
from snapfs.app._hooks import Hook

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

    from snapfs.app._channel import Channel

REPLICA = "SNAPFS_REPLICA"
WANTED = "SNAPFS_AWAITS_READY"  # Set by `snapfs run` when it is waiting for `ready()`.
THREAD = "snapfs-app"

# How often a paused process checks whether snapfs is still attached. A check is one system call.
LOOK_INTERVAL = 0.5
# How often an idle process checks its channel. `poll` may not wake up when the program closes the
# descriptor that it is waiting on.
IDLE_INTERVAL = 2.0
# How long `ready()` waits for a channel that the program has closed to be opened again.
REOPEN_SECONDS = 5.0
# The timeout of `ready()`. snapfs normally notices the call within a second. If it hasn't after
# this long, it isn't waiting for this process: a program that started after the snapshot has merely
# inherited the variable above.
READY_TIMEOUT = 30.0
DEFAULT_DEADLINE = 60.0  # A hook's deadline, if the request gives none.


class SetupError(RuntimeError):
    """snapfs waits for this process, but can't reach its hooks."""


class _Pause(NamedTuple):
    # The hooks and the loop are found before the snapshot, because searching the heap after a lazy
    # restore would fetch all of it.
    hooks: list[Hook]
    loop: "AbstractEventLoop | None"
    gated: list[int]
    identity: object
    fresh: dict[str, str]


class Listener:
    def __init__(self) -> None:
        self.reseeds = True
        self.past_ready = False
        self.thread: _hooks.Thread = self._new_thread  # Where sync hooks run.
        self.loop: AbstractEventLoop | None = None  # Where async hooks run, if that is known.
        # The hooks of `snapfs serve`. They run first before a snapshot, and last after it.
        self.outermost: list[Hook] = []
        self._channel: Channel | None = None
        self._flags: dict[str, int] = {}
        self._failure: str | None = None  # The last failure that was reported.
        self._usual_name = b""  # The name of the thread that started the listener.
        self._pause: _Pause | None = None
        self._is_held = False
        self._waiting: _hooks.Jobs | None = None
        self._blocked_loop: AbstractEventLoop | None = None
        # The earlier values of the environment variables that were set for this replica.
        self._replaced: dict[str, str | None] = {}

    def start(self) -> None:
        if sys.platform != "linux":
            return
        self._open()
        # A new thread inherits its creator's name. If the thread can't start, the name stays on
        # this one, so that snapfs still finds it and refuses a snapshot.
        self._usual_name = _linux.rename_thread(THREAD.encode())
        try:
            threading.Thread(target=self._listen, name=THREAD, daemon=True).start()
        except RuntimeError as error:
            self._close()
            self._report(error)
        else:
            _linux.rename_thread(self._usual_name)

    def forked(self) -> None:
        """Give a child its own channel: it too must be reseeded, and learn its replica's id."""
        reseeds, replaced, past_ready = self.reseeds, self._replaced, self.past_ready
        self._close()
        Listener.__init__(self)
        self.reseeds, self._replaced, self.past_ready = reseeds, replaced, past_ready
        self.start()

    def announce(self, **flags: int) -> None:
        self._flags |= flags
        if (channel := self._channel) and channel.is_intact():
            channel.announce(**self._flags)

    def require_channel(self) -> "Channel":
        deadline = time.monotonic() + REOPEN_SECONDS
        while not ((channel := self._channel) and channel.is_intact()):
            if time.monotonic() > deadline:
                raise SetupError(self._failure or "the program keeps closing snapfs's descriptors.")
            time.sleep(LOOK_INTERVAL / 10)
        return channel

    def announce_ready(self) -> None:
        # Each idle worker process of torch.compile has its own copy of torch in memory. Stop them
        # before the snapshot: torch starts new ones when it needs them.
        with suppress(KeyError, AttributeError):
            sys.modules["torch._inductor.async_compile"].shutdown_compile_workers()
        self.announce(ready=True)

    def ready(self) -> None:
        if self.past_ready:
            return
        self.past_ready = True
        if asyncio := sys.modules.get("asyncio"):
            self._blocked_loop = asyncio._get_running_loop()
        try:
            if not (os.environ.get(WANTED) and self._await_replica(self.require_channel())):
                self._carry_on_alone()
        finally:
            self._blocked_loop = None

    def _await_replica(self, channel: "Channel") -> bool:
        """Run hooks on this thread until the process is a replica. Return False on a timeout."""
        usual, self.thread = self.thread, (jobs := _hooks.Jobs())
        self._waiting = jobs
        over = threading.Event()

        def is_alone(after: float) -> bool:
            return not (over.wait(after) or self._pause or channel.attended())

        def give_up() -> None:
            while not over.is_set():
                # Check twice, since snapfs releases its lock for a moment before it takes a
                # snapshot.
                if is_alone(READY_TIMEOUT) and is_alone(LOOK_INTERVAL):
                    jobs.finish()

        _hooks.new_thread(give_up)
        self.announce_ready()
        try:
            jobs.work()
        finally:
            over.set()
            self.announce(ready=False)
            released, self._waiting, self.thread = self._waiting is None, None, usual
        return released

    def _carry_on_alone(self) -> None:
        hooks, loop = _hooks.bound(), self._loop()
        for event in ("before_snapshot", "after_restore"):
            for hook in hooks:
                if hook.event == event:
                    _hooks.call(hook, lambda job: job(), loop, None)

    def _loop(self) -> "AbstractEventLoop | None":
        loop = self.loop or _hooks.running_loop()
        return None if loop is self._blocked_loop else loop

    def _new_thread(self, job: _hooks.Job) -> None:
        def run() -> None:
            # Otherwise a process that a hook forks would inherit the listener's thread name.
            _linux.rename_thread(self._usual_name)
            job()

        _hooks.new_thread(run)

    def _open(self) -> None:
        try:
            from snapfs.app._channel import Channel

            self._channel = Channel(**self._flags)
        except Exception as error:
            self._report(error)

    def _close(self) -> None:
        channel, self._channel = self._channel, None
        if channel:
            channel.close()

    def _report(self, error: Exception) -> None:
        """Print a failure once, without raising: outside snapfs, a program needs no channel."""
        failure = (
            f"process {os.getpid()} can't set up its hooks, so it can't be snapshotted: "
            f"{type(error).__name__}: {error}. "
            "It needs memfd_create, five descriptors and one thread."
        )
        if failure != self._failure:
            self._failure = failure
            # With `print`, a forked child would repeat the output that its parent had buffered.
            with suppress(OSError):
                os.write(2, os.fsencode(f"snapfs: {failure}\n"))

    def _listen(self) -> None:
        """Answer requests, and open a new channel whenever there is none."""
        while True:
            try:
                if channel := self._channel:
                    self._serve(channel)
            except EOFError:
                pass
            except Exception as error:
                self._report(error)
            # Wait before reopening. A daemon that has closed its descriptors expects the next files
            # that it opens to get their numbers.
            time.sleep(LOOK_INTERVAL)
            self._close()
            self._open()

    def _serve(self, channel: "Channel") -> None:
        while True:
            if request := channel.receive(LOOK_INTERVAL if self._pause else IDLE_INTERVAL):
                self._answer(channel, request)
            elif self._is_abandoned(channel):
                error = self._continue({"event": "resume"}, lambda _: None)
                if error:
                    print(f"snapfs: {error}", file=sys.stderr)

    def _is_abandoned(self, channel: "Channel") -> bool:
        # The identity must be checked last, since the snapshot may be taken between any two of
        # these calls, and a restored copy must not resume by itself.
        return bool(
            self._pause and not channel.attended() and self._pause.identity == _identity(channel)
        )

    def _answer(self, channel: "Channel", request: dict[str, Any]) -> None:
        def tell(reply: dict[str, object]) -> None:
            channel.send({"id": request.get("id"), **reply})

        error: str | None
        try:
            if request.get("event") == "before_snapshot":
                error = self._prepare(channel, request, tell)
            elif request.get("event") in ("after_restore", "resume"):
                error = self._continue(request, tell)
            elif request.get("event") == "admit":
                error = self._admit(request, tell)
            else:
                error = f"unknown event {request.get('event')!r}. Upgrade snapfs in the workload."
        except Exception as unexpected:
            error = _hooks.explain(unexpected)
        tell({"error": error} if error else {"done": True, "held": self._is_held})
        # Let `ready()` return only after the reply is sent. Otherwise a short program could exit
        # first, and snapfs would conclude that it had died in its hook.
        is_admitted = request.get("event") in ("after_restore", "admit") and not self._pause
        if is_admitted and (waiting := self._waiting):
            self._waiting = None
            waiting.finish()

    def _prepare(
        self, channel: "Channel", request: dict[str, Any], tell: Callable[[dict[str, object]], None]
    ) -> str | None:
        if self._pause:
            return None
        from snapfs.app import _gate

        fresh = {name: os.environ[name] for name in self._replaced if name in os.environ}
        self._pause = _Pause([], None, _gate.close(), _identity(channel), fresh)
        self._pause = pause = self._pause._replace(hooks=_hooks.bound(), loop=self._loop())
        error = self._run("before_snapshot", self.outermost + pause.hooks, pause, request, tell)
        # Undo this replica's environment variables, so that the snapshot doesn't pass them on.
        _set_environment(self._replaced)
        self._replaced = {}
        # Flush, or every replica would print the buffered lines again.
        for stream in (sys.stdout, sys.stderr):
            with suppress(Exception):
                stream.flush()
        return error

    def _continue(
        self, request: dict[str, Any], tell: Callable[[dict[str, object]], None]
    ) -> str | None:
        is_replica = request["event"] == "after_restore"
        if not (self._pause or is_replica):
            return None
        self._pause = pause = self._pause or _Pause(_hooks.bound(), self._loop(), [], None, {})
        fresh = pause.fresh
        if is_replica:
            # Without an identity, the process never resumes by itself: only snapfs can end the
            # pause.
            self._pause = pause._replace(identity=None)
            fresh = {**request.get("env", {}), REPLICA: request.get("replica", "")}
            os.environ.pop(WANTED, None)
            self.past_ready = True
            self.announce(ready=False, served=False)
            if self.reseeds:
                _reseed()
        self._replaced = {name: os.environ.get(name) for name in fresh}
        _set_environment(fresh)
        error = self._run("after_restore", pause.hooks, pause, request, tell)
        if error and is_replica:
            return error  # The listening sockets stay filtered, and snapfs ends the replica.
        self._is_held = bool(request.get("hold"))
        late_error = None if self._is_held else self._admit(request, tell)
        return error or late_error

    def _admit(
        self, request: dict[str, Any], tell: Callable[[dict[str, object]], None]
    ) -> str | None:
        from snapfs.app import _gate

        if not (pause := self._pause):
            return None
        error = self._run("after_restore", self.outermost, pause, request, tell)
        _gate.reopen(pause.gated)
        self._pause, self._is_held = None, False
        return error

    def _run(
        self,
        event: str,
        hooks: list[Hook],
        pause: _Pause,
        request: dict[str, Any],
        tell: Callable[[dict[str, object]], None],
    ) -> str | None:
        for hook in hooks:
            if hook.event != event:
                continue
            deadline = hook.deadline or request.get("deadline", DEFAULT_DEADLINE)
            tell({"hook": hook.name, "deadline": deadline})
            try:
                _hooks.call(hook, self.thread, pause.loop, deadline)
            except _hooks.OverdueError as error:
                where = f" It was at:\n{error}" if str(error) else ""
                return (
                    f"the {event} hook {hook.name} didn't finish in {deadline:g} s. If it needs "
                    f"longer, write @app.{event}(deadline=SECONDS).{where}"
                )
            except BaseException as error:
                if hook in self.outermost:
                    return str(error)
                return f"the {event} hook {hook.name} failed:\n{_hooks.explain(error)}"
        return None


def _identity(channel: "Channel") -> object:
    with suppress(OSError):
        return channel.identity()
    # Without /proc, return a value that never matches, so that this process is never mistaken for
    # the original.
    return time.monotonic()


def _set_environment(values: "dict[str, str] | dict[str, str | None]") -> None:
    for name, value in values.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def _reseed() -> None:
    """Reseed the global generators that are loaded. Nothing is imported for it."""
    if random := sys.modules.get("random"):
        random.seed()
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    if torch := sys.modules.get("torch"):
        torch.manual_seed(int.from_bytes(os.urandom(8), "big"))


current = Listener()
current.start()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=current.forked)
