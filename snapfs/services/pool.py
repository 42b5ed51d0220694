"""When a service's replicas run: they sleep when idle, wake on demand, and restart after a failure.

While the service is awake, each of its replicas has a *slot*: a task that starts the replica, waits
for its end, and perhaps starts it again. All of this runs on one event loop, so a connection is
either counted as busy before the pool decides to sleep, or finds it asleep and wakes it.
"""

import asyncio
import logging
import math
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from msgspec.structs import replace

from snapfs.errors import SnapfsError, StoppedError, StoreError
from snapfs.replicas.messages import Announcement
from snapfs.restore import registry
from snapfs.restore.defaults import STOP_GRACE
from snapfs.restore.registry import RegistryEntry, State
from snapfs.services.member import DYING_TIMEOUT, PoolMember
from snapfs.services.options import ServiceOptions
from snapfs.services.starter import Start
from snapfs.warm.start import Known

log = logging.getLogger(__name__)

# The pause before a restart doubles with each failure in a row, within these bounds in seconds.
FIRST_PAUSE, LONGEST_PAUSE = 0.1, 30.0
# A replica that has run for this many seconds ends a row of failures, as with Docker.
STABLE_AFTER = 10.0
# A client waits out a pause of up to this many seconds. During a longer one it is turned away.
LONGEST_WAIT = 5.0


class NoReplicaError(Exception):
    """No replica can take a request soon. The text is for clients, so it holds no details."""

    def __init__(self, cause: str, retry_after: float = 1) -> None:
        super().__init__(cause)
        self.retry_after = max(math.ceil(retry_after), 1)


class ReplicaPool:
    def __init__(
        self, options: ServiceOptions, request: Start, entry: RegistryEntry, streams: Sequence[int]
    ) -> None:
        self._options, self._request, self._entry, self._streams = options, request, entry, streams
        self.members: list[PoolMember] = []  # The one that was chosen last comes last.
        self.busy = 0  # How many connections and commands keep the service awake.
        self._last_busy = time.monotonic()
        self._slots: list[asyncio.Task[SnapfsError | None]] = []
        self._restart_at: list[float] = []  # When the pause of each pausing slot ends.
        self._failed_starts = 0
        self._trouble = ""  # What clients are told of the last failure.
        self._is_awake = True
        self._is_wanted = False  # Whether someone waits for it to wake.
        self.is_closed = False
        self.is_retired = False
        self._changed = asyncio.Event()

    # The life of the pool.

    async def start(self) -> Announcement:
        """Start all replicas. The first goes alone, so that the others can restore its snapshot."""
        first = await self._start_slot()
        self._change_plan(trace=None)
        others = (self._start_slot() for _ in range(self._options.replicas - 1))
        await asyncio.gather(*others)
        self._last_busy = time.monotonic()
        return first

    async def run(self) -> None:
        """Return once the pool is closed or all replicas have ended for good. `end` must follow."""
        while await self._until_idle():
            log.info("no request for %g s, so the service goes to sleep", self._options.idle)
            self._is_awake = self._is_wanted = False
            await self._end_slots()
            if self.is_closed:
                return
            self._entry.status = self._entry.reason = None
            self._note()
            await self.until(lambda: self._is_wanted or self.is_closed)
            if self.is_closed:
                return
            self._is_awake, self._last_busy = True, time.monotonic()
            self._slots = [asyncio.create_task(self._keep()) for _ in range(self._options.replicas)]

    async def end(self) -> None:
        """Return once no replica is left. Those that are stopping keep their grace."""
        self.is_closed = True
        await self._end_slots()

    def close(self, grace: float) -> None:
        """Stop every replica, and start no more."""
        self.is_closed = True
        for member in self.members:
            member.stop(grace)
        self._notify()

    def retire(self) -> None:
        self.is_retired = True
        self._note()

    async def until(self, condition: Callable[[], object], timeout: float | None = None) -> bool:
        """Wait until a condition on the pool holds, and tell whether that was in time."""
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                while not condition():
                    await self._changed.wait()
        return bool(condition())

    # What connections ask for.

    def add_busy(self, change: int) -> None:
        self.busy += change
        self._last_busy = time.monotonic()
        if self.is_retired and not self.busy:
            self._notify()

    def choose(
        self, keep: PoolMember | None = None, avoid: PoolMember | None = None
    ) -> PoolMember | None:
        """Return the replica with the least load. Among equals that is `keep`, or each in turn."""
        ranked = sorted(self.members, key=lambda one: (one is avoid, one.load, one is not keep))
        chosen = next((member for member in ranked if member.takes_requests()), None)
        if chosen and chosen is not keep:
            self.members.remove(chosen)
            self.members.append(chosen)
        return chosen

    async def acquire(self, avoid: PoolMember | None = None) -> PoolMember:
        """Return a replica, and wake the service for it if need be. The caller must be busy."""
        failed_before = self._failed_starts
        while not (member := self.choose(avoid=avoid)):
            if self.is_closed:
                raise NoReplicaError("the service is stopping")
            pause = min(self._restart_at, default=0) - time.monotonic()
            if self._failed_starts >= failed_before + self._options.replicas or (
                self._is_awake and not self.members and pause > LONGEST_WAIT
            ):
                raise NoReplicaError(self._trouble, pause)
            if not (self._is_awake or self._is_wanted):
                self._is_wanted = True
                self._notify()
            with suppress(TimeoutError):  # A replica can turn out not to be dying after all.
                async with asyncio.timeout(DYING_TIMEOUT):
                    await self._changed.wait()
        return member

    # Slots.

    async def _until_idle(self) -> bool:
        """Return True once it is time to sleep, or False once the service is over."""
        idle, left = self._options.idle, self._options.idle

        def is_over() -> bool:
            return self.is_closed or all(slot.done() for slot in self._slots)

        for slot in self._slots:
            slot.add_done_callback(lambda _: self._notify())
        while not await self.until(is_over, left):
            assert idle
            left = idle if self.busy else self._last_busy + idle - time.monotonic()
            if left <= 0:
                return True
        return False

    async def _end_slots(self) -> None:
        """A wake-up waits for this too, since the next replicas may need the same video memory."""
        for member in self.members:
            if not member.is_stopping:
                member.stop(STOP_GRACE)
        self._notify()
        await asyncio.gather(*self._slots)

    async def _start_slot(self) -> Announcement:
        """Begin a slot whose first start must succeed."""
        first: asyncio.Future[Announcement] = asyncio.get_running_loop().create_future()
        self._slots.append(slot := asyncio.create_task(self._keep(first)))
        await asyncio.wait([first, slot], return_when=asyncio.FIRST_COMPLETED)  # type: ignore[type-var]
        if first.done():
            return first.result()
        raise slot.result() or StoppedError("the service was stopped while it was starting.")

    async def _keep(
        self, first: "asyncio.Future[Announcement] | None" = None
    ) -> SnapfsError | None:
        """Run one slot. `first` hears of its first start, and the error of that is returned."""
        pause = 0.0
        while self._is_awake and not self.is_closed:
            member = PoolMember()
            status, error = await self._run(member, first)
            has_run = member.ready_at < math.inf
            if first and not first.done():
                return None if member.is_stopping else error
            if has_run and (self.is_closed or not member.is_stopping):
                self._entry.status, self._entry.reason = status, str(error) if error else None
            if member.is_stopping:
                break
            if has_run and (status == 0 or not self._options.restarts):
                if status:
                    log.warning("replica %s exited with status %s.", member.id, status)
                break
            is_stable = time.monotonic() - member.ready_at > STABLE_AFTER
            pause = FIRST_PAUSE if is_stable else min(max(2 * pause, FIRST_PAUSE), LONGEST_PAUSE)
            await self._pause(pause, has_run, error or f"it exited with status {status}.")
        self._note()
        return None

    async def _run(
        self, member: PoolMember, first: "asyncio.Future[Announcement] | None"
    ) -> tuple[int | None, SnapfsError | None]:
        """Run one replica, and return its exit status or why it failed."""
        self.members.append(member)
        self._note()
        try:
            await self._start(member)
            if first and not first.done():
                first.set_result(member.announcement)
            return await member.wait(), None
        except SnapfsError as error:
            return None, error
        finally:
            self.members.remove(member)
            member.close()

    async def _start(self, member: PoolMember) -> None:
        await member.start(self._request, bool(self._entry.ports), self._streams)
        started, entry = member.announcement.started, self._entry
        if its := registry.by_id(self._request.settings.state, started["replica"]):
            entry.runtime = its.runtime
            known = Known(started["id"], its.runtime != "criu") if started["id"] else None
            self._request = replace(self._request, known=known)
        self._change_plan(prefers_cache=started["restored"])
        entry.snapshot, entry.restored = started["id"], started["restored"]
        entry.status = entry.reason = None
        phases = ", ".join(f"{name} {took:.2f}" for name, took in started["phases"].items())
        log.info("replica %s is ready after %.2f s: %s", member.id, started["seconds"], phases)
        self._note()

    async def _pause(self, seconds: float, has_run: bool, cause: SnapfsError | str) -> None:
        self._change_plan(prefers_cache=False)  # The store may know of a repair, or of a removal.
        if has_run:
            self._entry.restarts += 1
            self._trouble = "the service keeps crashing"
        else:
            self._failed_starts += 1
            is_store = isinstance(cause, StoreError)
            self._trouble = f"the service can't {'reach its store' if is_store else 'start'}"
        what = "failed" if has_run else "didn't start"
        log.warning("a replica %s, and the next starts in %g s: %s", what, seconds, cause)
        self._entry.status, self._entry.reason = None, str(cause)
        self._restart_at.append(end := time.monotonic() + seconds)
        self._note()
        await self.until(lambda: self.is_closed or not self._is_awake, seconds)
        self._restart_at.remove(end)

    def _change_plan(self, **changes: object) -> None:
        self._request = replace(self._request, plan=replace(self._request.plan, **changes))

    def _note(self) -> None:
        """Tell the waiting tasks and `ps` of a change."""
        self._notify()
        self._entry.state = self._state()
        with suppress(OSError):  # A full disk is no reason to end a service.
            registry.save(self._entry)

    def _state(self) -> State:
        if self.is_retired:
            return "draining"
        if any(member.is_running for member in self.members):
            return "running"
        if not self._is_awake:
            return "sleeping"
        return "restarting" if self._entry.reason else "starting"

    def _notify(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()
