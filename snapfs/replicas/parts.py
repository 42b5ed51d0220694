"""Every runtime and every step that there is. A runtime loads only when it is used."""

from snapfs.errors import UnsupportedError
from snapfs.replicas.exposure import ExposureStep
from snapfs.restore.runtime import Runtime
from snapfs.restore.step import Step
from snapfs.restore.steps.cuda.step import GpuStep
from snapfs.restore.steps.hooks.step import HookStep
from snapfs.restore.steps.host import HostStep
from snapfs.restore.steps.reseed.step import ReseedStep
from snapfs.settings import Settings


def runtime(name: str, settings: Settings) -> Runtime:
    if name == "criu":
        from snapfs.restore.runtimes.process import Plain

        return Plain()
    if name in ("runc", "runsc"):
        from snapfs.replicas import rootfs

        return rootfs.runtime(name, settings)
    raise UnsupportedError(f"this release has no runtime called {name[:40]!r}. Upgrade snapfs.")


def steps(settings: Settings) -> list[Step]:
    """Return the steps, outermost first."""
    return [
        HostStep(settings.memory_check),
        ReseedStep(),
        HookStep(settings.hooks, settings.hook_deadline),
        GpuStep(settings.gpu_deadline, settings.gpu_fillers),
        ExposureStep(settings),
    ]
