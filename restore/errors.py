"""Expected failures of checkpoint and restore. Each is a short message: cause, then way out."""


class RestoreError(Exception):
    """A workload can't be checkpointed, started or restored."""


class StalledError(RestoreError):
    """Another process has made no progress until its deadline."""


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
