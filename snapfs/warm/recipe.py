"""The arguments of `run` or `serve`, and the part of the fingerprint that they determine."""

import os
import shutil
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import msgspec

from snapfs.crypto.secrets import environment_without_keys
from snapfs.errors import NotFoundError, SnapfsError
from snapfs.format.ref import Ref
from snapfs.protocol import Outcome
from snapfs.restore.defaults import READY_TIMEOUT
from snapfs.restore.description import Json, Volume
from snapfs.restore.runtimes import sysv
from snapfs.restore.steps.host import worker_class
from snapfs.warm.fingerprint.code import identify

APP = "app"  # This value of --ready means that the workload calls `app.ready()` itself.
UNCONFINED = "unconfined"  # This value of --seccomp means no filter at all.

# Variables with these prefixes determine which code an interpreter or the dynamic loader finds.
CODE_VARIABLES = (
    *("PYTHON", "LD_", "NODE_PATH", "NODE_OPTIONS", "CLASSPATH", "JAVA_HOME", "JAVA_TOOL_OPTIONS"),
    *("RUBYLIB", "GEM_HOME", "GEM_PATH", "PERL5LIB", "LUA_PATH", "JULIA_PROJECT", "R_LIBS"),
)

# --clean-env keeps only these variables. They are whole names, since a prefix could let a secret
# through.
KEPT_VARIABLES = {
    *("PATH", "HOME", "USER", "LOGNAME", "TMPDIR", "TZ", "LANG", "LC_ALL", "LC_CTYPE"),
    # An installation may need these to find its own code, as snapfs's server does.
    *("LD_LIBRARY_PATH", "PYTHONHOME", "PYTHONPATH"),
    # snapfs acts on these too, so the workload must see the same values.
    *("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"),
}


class Recipe(NamedTuple):
    ref: Ref
    command: Sequence[str]
    ready: str | None = None
    ready_timeout: float = READY_TIMEOUT
    env: Mapping[str, str] = {}  # These are set for each replica, and never stored.
    setup_env: Mapping[str, str] = {}
    # The values that a snapshot holds until `env` replaces them. The key doesn't cover them.
    default_env: Mapping[str, str] = {}
    rootfs: str | None = None  # The value of --rootfs.
    runtime: str | None = None
    volumes: Sequence[Volume] = ()
    gpus: str | None = None
    netns: str | None = None
    user: str | None = None
    workdir: str | None = None
    memory: int | None = None  # The key covers no limit, so one snapshot serves them all.
    cpus: float | None = None
    detach: bool = False
    served: bool = False  # The workload is snapfs's own server.
    clean_env: bool = False
    restore_only: bool = False
    exclude: Sequence[str] = ()  # What a process's snapshot must not carry.
    signing_key: str = ""  # The worker's own, which the workload must not inherit.
    is_unconfined: bool = False  # Whether a cold start may use what CRIU can't dump.
    profile: Json | None = None  # A container's seccomp profile, in OCI's format.
    # The error to raise, if any, if the ref turns out not to be a container.
    host_refusal: Outcome = Outcome()
    # The recipe to use instead if the ref turns out to be a container.
    contained: "Recipe | None" = None

    def inherited_env(self) -> dict[str, str]:
        """Return the environment variables that a cold start on the host inherits."""
        variables = environment_without_keys(self.signing_key).items()
        return {k: v for k, v in variables if not self.clean_env or k in KEPT_VARIABLES}

    def may_start_cold(self, rootfs: str | None) -> bool:
        """Return whether a cold start is allowed.

        A pinned container may start cold, because the id fixes its root filesystem. A pinned
        process may not, because it would run whatever code is on the host now.
        """
        return not self.restore_only and bool(rootfs or not self.ref.id)

    def refusal(self, cause: str, kind: type[SnapfsError]) -> SnapfsError:
        """Return the error to raise when a restore is impossible and a cold start is forbidden."""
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
        """Hash everything that is known about a start in advance. `rootfs` is a snapshot's id.

        Stored snapshots are found by this key, so the same start must always give the same one.
        """
        if rootfs and self.contained:
            return self.contained.key(rootfs)
        parts = [worker_class(), self.command, self.setup_env]
        # A replica keeps the filters of its snapshot, so each choice needs a snapshot of its own.
        if self.is_unconfined or self.profile:
            parts.append({"seccomp": self.profile or UNCONFINED})
        if self.user or self.workdir:
            parts.append({"user": self.user, "workdir": self.workdir})
        if rootfs:
            options = {}
            if self.volumes or self.gpus is not None:
                options = {"volumes": msgspec.to_builtins(self.volumes), "gpus": self.gpus}
            return identify([*parts, rootfs, self.runtime or "runc", options])
        # Only a process's key covers --clean-env, because a container inherits no variables.
        if self.clean_env:
            parts.append("clean-env")
        if self.exclude:
            parts.append({"exclude": sorted(self.exclude)})
        if not sysv.is_private():
            parts.append({"ipc": "host"})
        inherited = self.inherited_env().items()
        variables = {k: v for k, v in inherited if k.startswith(CODE_VARIABLES)}
        program = shutil.which(self.command[0], path=self.setup_env.get("PATH")) or ""
        # The key covers the program's path both as found and as resolved. A virtual environment's
        # python is a symlink, and the folder that holds the link determines the packages.
        return identify([*parts, os.getcwd(), variables, program, os.path.realpath(program)])
