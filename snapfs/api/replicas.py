"""Operations on workloads: checkpoint, restore, ps, logs and stop."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, TypedDict

from snapfs.api.base import StrPath, Verbs, checked_variables, optional_path
from snapfs.errors import UsageError
from snapfs.restore.defaults import READY_TIMEOUT, STOP_GRACE
from snapfs.results import Progress, Published, Started

if TYPE_CHECKING:
    from snapfs.restore.description import Volume
    from snapfs.restore.registry import RegistryEntry


class MemberStatus(TypedDict):
    replica: str
    pid: int | None
    state: str


class ReplicaStatus(TypedDict):
    """A replica, or a service. A service has the pid of its oldest running replica."""

    replica: str
    ref: str
    id: str | None  # The id of the snapshot that it was started from.
    runtime: str
    restored: bool
    # "starting", "running", "exited" or "failed". For a service also "sleeping", "restarting", or
    # "draining" once it has been replaced.
    state: str
    pid: int | None  # The workload's pid on the host, or None unless it is running.
    created: str  # The time of its creation, in UTC and RFC 3339 format.
    status: int | None  # Its exit status, as a shell gives it.
    reason: str | None  # Why snapfs ended it, or a note that the OOM killer did.
    oom_kills: int  # How many of its processes the kernel has killed for lack of memory.
    lazy_bytes: int  # The size of the memory that is restored lazily, after the start.
    filled_bytes: int  # The part of `lazy_bytes` that has arrived.
    name: str | None
    ports: list[str]  # Those of `serve` and `--publish`, such as "0.0.0.0:8080->80".
    replicas: list[MemberStatus]  # A service's replicas. It has none while it sleeps.
    restarts: int  # How many of a service's replicas were started again after a failure.


class ReplicaVerbs(Verbs):
    def checkpoint(
        self,
        ref: str,
        *,
        pid: int | None = None,
        container: str | None = None,
        runtime: str | None = None,
        leave_running: bool = False,
        progress: Progress | None = None,
    ) -> Published:
        """Snapshot a process with its descendants, a replica, or a container.

        The original is ended once the snapshot is stored, unless `leave_running` is set. If the
        checkpoint fails, the original keeps running, unless the GPU driver can't resume it.
        """
        from snapfs.format.ref import Ref

        name = Ref.parse_name(ref)
        if (pid is None) == (container is None):
            raise UsageError("give either --pid or --container.")
        if runtime and container is None:
            raise UsageError("--runtime says who runs a --container. Leave it out with --pid.")
        from snapfs.replicas.external import checkpoint

        return checkpoint(
            self._settings,
            name,
            pid=pid,
            container=container,
            runtime=runtime,
            leave_running=leave_running,
            progress=progress,
        )

    def restore(
        self,
        ref: str,
        *,
        detach: bool = True,
        eager: bool = False,
        netns: StrPath | None = None,
        env: Mapping[str, str] | None = None,
        volumes: Sequence[str] = (),
        gpus: str | None = None,
        record: bool | None = None,
        ready: str | None = None,
        ready_timeout: float = READY_TIMEOUT,
        trace: StrPath | None = None,
        on_ready: Callable[[Started], None] | None = None,
    ) -> Started:
        """Start a replica of a snapshot, while its memory is still arriving.

        With `detach`, this returns once the replica runs and the check `ready` has passed. Without
        it, this calls `on_ready` at that point, forwards this process's standard streams and
        signals to the workload, and returns when the workload has ended. With `record`, the data
        that was touched until `ready` passed becomes the working set. If `record` is None, that
        happens only where the snapshot has none, the store can be written, and `ready` is an `http`
        or `exec` check.
        """
        from snapfs.crypto.secrets import environment_without_keys
        from snapfs.format.ref import Ref
        from snapfs.replicas.launch import launch, working_directory
        from snapfs.restore.plan import Plan

        name = str(Ref.parse(ref))
        if record and not ready:
            raise UsageError("--record needs --ready CHECK, which says when the answer is in.")
        if record and eager:
            raise UsageError("--eager reads everything, so it can't --record. Leave one out.")
        if record:
            from snapfs.repository import Repository

            Repository.open(self._settings, writable=True).close()
        is_default = record is None and not eager and ready and _does_work(ready)
        plan = Plan(
            ref=name,
            cwd=working_directory(),
            inherited_env=environment_without_keys(self._settings.signing_key),
            source=name,
            detach=bool(detach),
            eager=bool(eager),
            netns=optional_path(netns),
            env=checked_variables(env),
            ready=ready,
            ready_timeout=seconds("ready_timeout", ready_timeout if ready else None, READY_TIMEOUT),
            recording="on" if record else "by default" if is_default else "off",
            trace=optional_path(trace),
            volumes=parse_volumes(volumes),
            gpus=gpus or None,
        )
        with launch(self._settings, plan) as launched:
            if on_ready:
                on_ready(launched.started)
            if not detach:
                launched.started["status"] = launched.wait()
        return launched.started

    def ps(self) -> list[ReplicaStatus]:
        """List this worker's replicas and services, oldest first.

        One that has ended stays until `stop`.
        """
        from snapfs.replicas import lookup
        from snapfs.replicas.failures import explained
        from snapfs.restore import registry

        with explained():
            every = registry.every(self._settings.state)
        return [
            _status(entry, [one for one in every if one.service == entry.replica])
            for entry in lookup.outermost(every)
        ]

    def logs(
        self, replica: str, *, follow: bool = False, tail: int | None = None
    ) -> Iterator[bytes]:
        """Yield a replica's output so far, or its last `tail` lines. `follow` waits for more."""
        from snapfs.replicas import logfile, lookup
        from snapfs.replicas.failures import explained

        if tail is not None and not (isinstance(tail, int) and tail >= 0):
            raise UsageError("--tail is a number of lines, from 0 on.")
        with explained():
            return logfile.read(lookup.by_name(self._settings, replica), follow, tail)

    def stop(self, replica: str, *, grace: float = STOP_GRACE) -> ReplicaStatus:
        """End a replica, with SIGTERM and after `grace` seconds SIGKILL, and remove it."""
        return self.stop_several([replica], grace=grace)[0]

    def stop_several(
        self, replicas: Sequence[str] | None, *, grace: float = STOP_GRACE
    ) -> list[ReplicaStatus]:
        """Do as `stop` for all of `replicas` at once. None means all that `ps` lists.

        If a name is wrong or a stop fails, the others are still stopped before this raises.
        """
        from snapfs.replicas.failures import explained
        from snapfs.replicas.stop import stop_named

        if isinstance(replicas, str):
            raise UsageError("replicas is a list of names, not one string.")
        grace = seconds("grace", grace, STOP_GRACE)
        with explained():
            return list(map(_status, stop_named(self._settings, replicas, grace)))


def seconds(name: str, value: float | None, default: float) -> float:
    """Return the value of the argument `name`, which is a number of seconds."""
    try:
        return default if value is None else float(value)
    except (TypeError, ValueError):
        raise UsageError(
            f"{name} is a number of seconds, such as 30, not {value!r:.100}."
        ) from None


def parse_volumes(volumes: Sequence[str]) -> "list[Volume]":
    if not volumes:
        return []
    from snapfs.restore.runtimes.container.volumes import parse

    try:
        return list(map(parse, volumes))
    except ValueError as error:
        raise UsageError(str(error)) from None


def _status(entry: "RegistryEntry", members: "Sequence[RegistryEntry]" = ()) -> ReplicaStatus:
    from snapfs.restore.linux import oom

    def pid_of(one: "RegistryEntry") -> int | None:
        return one.pid if one.state == "running" and not one.replicas else None

    tally, both = entry.oom, (entry, *members)
    return ReplicaStatus(
        replica=entry.replica,
        ref=entry.ref,
        id=entry.snapshot,
        runtime=entry.runtime,
        restored=entry.restored,
        state=entry.state,
        pid=next(filter(None, map(pid_of, both)), None),
        created=time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(entry.created)),
        status=entry.status,
        reason=entry.reason or (oom.summary(tally) if tally and tally["fatal"] else None),
        oom_kills=sum(one.oom["kills"] for one in both if one.oom),
        lazy_bytes=sum(one.lazy_bytes for one in both),
        filled_bytes=sum(one.filled_bytes for one in both),
        name=entry.name,
        ports=[] if entry.has_ended else entry.ports,
        replicas=[
            MemberStatus(replica=one.replica, pid=pid_of(one), state=one.state) for one in members
        ],
        restarts=entry.restarts,
    )


def _does_work(text: str) -> bool:
    from snapfs.restore import ready
    from snapfs.restore.errors import RestoreError

    try:
        return ready.parse(text).does_work
    except RestoreError:
        return False  # `launch` reports it.
