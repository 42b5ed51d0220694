"""What `run` or `serve` was asked for, and the half of the fingerprint that follows from it."""

import os
import shutil
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from snapfs.errors import NotFoundError, SnapfsError
from snapfs.format.ref import Ref
from snapfs.restore.plan import READY_TIMEOUT, inherited_variables
from snapfs.restore.steps.host import worker_class
from snapfs.warm.fingerprint.code import identify

APP = "app"  # As a ready check: the workload calls `app.ready()`.

# These choose which code an interpreter or the dynamic loader finds.
CODE_VARIABLES = (
    *("PYTHON", "LD_", "NODE_PATH", "NODE_OPTIONS", "CLASSPATH", "JAVA_HOME", "JAVA_TOOL_OPTIONS"),
    *("RUBYLIB", "GEM_HOME", "GEM_PATH", "PERL5LIB", "LUA_PATH", "JULIA_PROJECT", "R_LIBS"),
)


class Recipe(NamedTuple):
    ref: Ref
    command: Sequence[str]
    ready: str | None = None
    ready_timeout: float = READY_TIMEOUT
    env: Mapping[str, str] = {}  # For each replica, and never stored.
    setup_env: Mapping[str, str] = {}
    # A snapshot's own values for what `env` replaces. No part of the fingerprint.
    default_env: Mapping[str, str] = {}
    rootfs: str | None = None  # As --rootfs gives it.
    runtime: str | None = None
    container: Mapping[str, Any] = {}  # Volumes and GPUs, as the container runtimes take them.
    netns: str | None = None
    detach: bool = False
    served: bool = False  # The workload is snapfs's own server.
    clean_env: bool = False
    restore_only: bool = False  # No part of the fingerprint.

    def may_start_cold(self, rootfs: str | None) -> bool:
        """An id fixes a root filesystem, but on the host a cold start runs whatever is there."""
        return not self.restore_only and bool(rootfs or not self.ref.id)

    def refusal(self, cause: str, kind: type[SnapfsError]) -> SnapfsError:
        """Return the error for a start that can't be a restore, and must not be a cold start."""
        if self.ref.id:
            flag = " and --restore-only" if self.restore_only else ""
            way_out = (
                "A pinned id never runs other code. "
                f"To start cold with the code that is here, leave out the id{flag}."
            )
            if kind is NotFoundError:
                way_out += " To restore it without comparing the code, use `snapfs restore`."
        else:
            way_out = "--restore-only forbids a cold start. To make a snapshot, leave it out."
        return kind(f"{cause}\n{way_out}")

    def key(self, rootfs: str | None) -> str:
        """Name all that is known of a start before it happens. `rootfs` is a snapshot's id."""
        parts = [worker_class(), self.command, self.setup_env]
        if rootfs:
            return identify([*parts, rootfs, self.runtime or "runc", self.container])
        if self.clean_env:  # A container inherits nothing anyway. Other keys stay as they were.
            parts.append("clean-env")
        inherited = inherited_variables(self.clean_env)
        variables = {k: v for k, v in inherited if k.startswith(CODE_VARIABLES)}
        program = shutil.which(self.command[0], path=self.setup_env.get("PATH")) or ""
        # Both: a virtual environment's python is a link, and its own place chooses the packages.
        return identify([*parts, os.getcwd(), variables, program, os.path.realpath(program)])
