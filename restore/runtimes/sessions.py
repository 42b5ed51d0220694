"""Session and job-control states that prevent a checkpoint, each with its fix."""

import logging
from collections.abc import Iterator
from typing import NamedTuple

from snapfs.restore.linux import processes

log = logging.getLogger(__name__)


class SessionProblem(NamedTuple):
    cause: str
    fix: str


def warn_if_stopped(pid: int) -> None:
    if (job := processes.job(pid)) and job.stopped:
        log.warning(
            "process %d is stopped, so each replica starts stopped too, and answers only after a "
            "SIGCONT. To avoid that, let it run and take the snapshot again.",
            pid,
        )


def obstacles(pid: int) -> Iterator[SessionProblem]:
    tree = {process.host: processes.job(process.host) for process in processes.tree(pid)}
    for member, job in tree.items():
        # Session 0 means that the session has no leader in this PID namespace. That happens below a
        # bare init, `nsenter` or `unshare --pid`, as on some CI runners.
        if job and job.session == 0:
            yield SessionProblem(
                f"process {member} belongs to no session here, and CRIU can't dump it without one",
                "Start it with `setsid`, or with `snapfs run`.",
            )
            return
        if job and job.stopped and job.session not in tree:
            yield SessionProblem(
                f"process {member} is stopped, and without its shell the kernel would hang up on "
                "the replica",
                f"Let it run first, with `bg` or `kill -CONT {member}`.",
            )
