"""Expected failures of checkpoint and restore. Each message gives the cause, then the fix."""


class RestoreError(Exception):
    """A workload can't be checkpointed, started or restored."""


class OptionError(RestoreError):
    """An option of the start can't be followed, whether the start is cold or a restore."""


class StalledError(RestoreError):
    """Another process made no progress before its deadline passed."""


class ImageError(RestoreError):
    """CRIU's image files are damaged, or use something that this release can't read."""


class LostPagesError(RestoreError):
    """The pager no longer knows where some missing pages belong, so the replica must end."""


class UnknownOrderError(LostPagesError):
    def __init__(self, address: int) -> None:
        super().__init__(
            f"several calls changed the mapping at {address:#x} at the same moment, before its "
            "pages had arrived, and the kernel doesn't say in which order. If this happens again, "
            "restore this workload with --eager."
        )
