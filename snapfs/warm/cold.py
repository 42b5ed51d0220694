"""A cold start, from the first file that it opens until it carries on as the first replica."""

import logging
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from snapfs.errors import SnapfsError
from snapfs.restore import ready, records
from snapfs.restore.criu import program as criu
from snapfs.restore.errors import RestoreError
from snapfs.restore.linux import oom, processes
from snapfs.restore.replica import Replica
from snapfs.restore.runtime import Runtime
from snapfs.restore.steps.hooks import workload
from snapfs.settings import Settings
from snapfs.warm.find import Found
from snapfs.warm.fingerprint import loaded, opens
from snapfs.warm.fingerprint.volumes import Volumes
from snapfs.warm.recipe import APP, Recipe

log = logging.getLogger(__name__)

AWAITS_READY = "SNAPFS_AWAITS_READY"
# Compiled code is mapped from these folders, which no other worker has. A replica's /dev/shm is
# part of its snapshot.
COMPILER_CACHES = {
    "TORCHINDUCTOR_CACHE_DIR": "/dev/shm/torchinductor",
    "TRITON_CACHE_DIR": "/dev/shm/triton",
}
# For a check's try before the workload has started. Whatever holds a local port answers sooner.
EARLY_PROBE_TIMEOUT = 0.25


class ColdStart:
    def __init__(
        self, settings: Settings, replica: Replica, recipe: Recipe, found: Found, waits: bool
    ) -> None:
        """Prepare, before the workload starts."""
        self._settings, self._replica = settings, replica
        self._recipe, self._found, self._waits = recipe, found, waits
        self._check = None if recipe.ready in (None, APP) else ready.parse(recipe.ready or "")
        self._is_ready = self._is_told = False
        self._since = time.time_ns()
        self._queue: int | None = None
        self._volumes: Volumes | None = None
        if self._check and self._check.address:
            self._refuse_early_answer(self._check)
        replica.environment = {**recipe.default_env, **recipe.setup_env, AWAITS_READY: "1"}
        if found.rootfs:
            if sources := [volume["source"] for volume in recipe.container.get("volumes", ())]:
                self._volumes = Volumes(sources)
            return
        unset = {k: v for k, v in COMPILER_CACHES.items() if k not in os.environ}
        replica.environment = unset | replica.environment
        if not found.unstorable:
            self._watch_opens()

    def begin(self, runtime: Runtime, announce: Callable[[], None]) -> None:
        def tell() -> None:
            if not self._is_told:
                self._is_told = True
                announce()

        thread = threading.Thread(target=self._run, args=[runtime, tell], name="cold", daemon=True)
        # The workload may end while its snapshot is still on the way to the store.
        self._replica.cleanup.callback(self._end, thread, tell)
        if not self._waits:
            tell()
        thread.start()

    def _refuse_early_answer(self, check: ready.Check) -> None:
        """Or the snapshot would be of a workload that is about to find its port taken."""
        if ready.probe(check, self._replica.inside, EARLY_PROBE_TIMEOUT) is None:
            raise RestoreError(
                f"something else already answers {check.text}. Stop it, choose another port, "
                "or give this replica a network of its own with --netns."
            )

    def _watch_opens(self) -> None:
        try:
            self._queue = opens.create()
            for path in opens.watch(self._queue, self._replica.guard.pid):
                log.warning("the mount at %s doesn't answer. Check its server.", path)
        except OSError as error:
            cause = f"fanotify can't show which code the workload loads ({error.strerror})."
            self._found = self._found._replace(unstorable=cause)

    def _run(self, runtime: Runtime, tell: Callable[[], None]) -> None:
        try:
            with self._replica.phase("ready"):
                self._is_ready = self._await_ready(runtime)
            if self._is_ready:
                from snapfs.warm.snapshot import take

                with self._replica.phase("snapshot"):
                    take(self._settings, self._replica, self._recipe, self._found, self._code)
            if self._is_running():
                tell()
        except Exception as error:
            is_expected = isinstance(error, SnapfsError | RestoreError)
            log.debug("where it happened:", exc_info=True)
            self._replica.fail(str(error) if is_expected else f"the snapshot failed: {error!r}")
        finally:
            if self._queue is not None:
                os.close(self._queue)
            if self._volumes:
                self._volumes.close()

    def _await_ready(self, runtime: Runtime) -> bool:
        """Return False if the workload ends first, or was never expected to become ready."""
        replica, recipe, check = self._replica, self._recipe, self._check
        if check and check.command:
            check = check._replace(command=runtime.probe(replica, check.command))
        start, problem = time.monotonic(), "it hasn't called app.ready()"
        while self._is_running():
            pids = (process.host for process in replica.processes())
            if any(notice.ready for notice in workload.find(pids)):
                return True
            left = start + recipe.ready_timeout - time.monotonic()
            if left < 0:
                if recipe.ready or recipe.served:
                    raise RestoreError(
                        f"the workload was not ready after {recipe.ready_timeout:g} s: "
                        f"{'it is still loading' if recipe.served else problem}. "
                        "If it needs longer, raise --ready-timeout."
                    )
                break
            if check:
                if not (
                    wrong := ready.probe(check, replica.inside, max(left, ready.LONGEST_PAUSE))
                ):
                    return True
                problem = f"{check.text}: {wrong}"
            waited = time.monotonic() - start
            time.sleep(min(max(waited / 20, ready.SHORTEST_PAUSE), ready.LONGEST_PAUSE))
        return False

    def _is_running(self) -> bool:
        return processes.started(self._replica.record["pid"]) is not None

    def _code(self) -> set[str]:
        """Return the files whose change makes a snapshot of this workload stale."""
        pids, command = [p.host for p in self._replica.processes()], self._recipe.command
        if self._found.rootfs:
            return self._volumes.code(pids, command, self._since) if self._volumes else set()
        assert self._queue is not None
        opened = opens.drain(self._queue, self._replica.guard.pid)
        # CRIU runs inside too, and it and its action script may lie elsewhere on another worker.
        ours = criu.find(), os.path.join(self._settings.state, records.CHECKPOINTS)
        prefixes = tuple(f"{os.path.realpath(path)}/" for path in ours)
        read = {path for path in opened.read if not f"{path}/".startswith(prefixes)}
        return loaded.of_processes(pids, command, opened._replace(read=read), self._since)

    def _end(self, thread: threading.Thread, tell: Callable[[], None]) -> None:
        thread.join()
        replica, record = self._replica, self._replica.record
        if self._is_told:
            return
        # In the foreground the caller of `run` gets the workload's own status. A job may also be
        # done before its snapshot is stored. A server that can't load must not count as started.
        has_failed = self._recipe.detach or (self._recipe.served and not replica.signalled)
        was_ready = self._is_ready and not replica.left_behind  # Or its daemon passed the check.
        if not record["reason"] and (was_ready or not has_failed):
            tell()
            return
        del record["started"]  # Nobody knows of this replica, so it leaves no record.
        reason = (
            record["reason"]
            or replica.left_behind
            or f"it exited with status {record['status']} before it was ready."
        )
        if not record["reason"] and (killed := oom.summary(record["oom"])):
            reason = f"{killed} before it was ready (status {record['status']}). {oom.WAY_OUT}"
        with suppress(OSError):
            if self._recipe.detach and (output := replica.output.tail()):
                reason += f"\nIts last output:\n{output}"
        record["reason"] = reason
