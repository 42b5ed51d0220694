"""The runtimes and the steps that snapfs has, built from the settings."""

from contextlib import AbstractContextManager
from functools import partial

from snapfs.errors import UnsupportedError
from snapfs.restore.replica import Replica
from snapfs.restore.runtime import Runtime
from snapfs.restore.step import Step
from snapfs.restore.steps.cuda.step import GpuStep
from snapfs.restore.steps.files.step import FilesStep
from snapfs.restore.steps.hooks.first_snapshot import FirstSnapshotHookStep
from snapfs.restore.steps.hooks.step import HookStep
from snapfs.restore.steps.host import HostStep
from snapfs.restore.steps.limits import LimitsStep
from snapfs.restore.steps.reseed.step import ReseedStep
from snapfs.restore.steps.uplink import UplinkStep
from snapfs.settings import Settings


def runtime(settings: Settings, name: str) -> Runtime:
    """Return a runtime. Only that one is imported, which shortens a start."""
    if name == "criu":
        from snapfs.restore.runtimes.process import ProcessRuntime

        return ProcessRuntime()
    if name == "runc":
        from snapfs.replicas.rootfs import SnapshotRootfs
        from snapfs.restore.runtimes.runc import RuncRuntime

        return RuncRuntime(SnapshotRootfs(settings))
    if name == "runsc":
        from snapfs.replicas.rootfs import SnapshotRootfs
        from snapfs.restore.runtimes.runsc import RunscRuntime

        return RunscRuntime(SnapshotRootfs(settings))
    if name == "snapfs-runc":
        raise UnsupportedError(
            "this is a pod's snapshot, which holds neither its image nor its volumes. Only "
            "snapfs-runc restores it: start the pod again."
        )
    raise UnsupportedError(f"this release has no runtime called {name[:40]!r}. Upgrade snapfs.")


def steps(settings: Settings, *, is_first_snapshot: bool = False) -> list[Step]:
    """Return the steps, outermost first. `is_first_snapshot` is for a cold start that takes one."""
    hook_step = FirstSnapshotHookStep if is_first_snapshot else HookStep
    return [
        HostStep(settings.memory_check),
        LimitsStep(),
        UplinkStep(),
        ReseedStep(),
        hook_step(settings.hooks, settings.hook_deadline),
        FilesStep(settings.exclude, partial(_mount_tree, settings.state)),
        GpuStep(settings.gpu_deadline),
    ]


def _mount_tree(
    state: str, replica: Replica, subtree: bytes, path: str
) -> AbstractContextManager[None]:
    from snapfs.replicas import sharing  # Only a worker that lacks a mapped file needs it.

    return sharing.mounted(state, replica, subtree, path)
