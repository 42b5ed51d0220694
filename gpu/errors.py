"""Expected failures of the GPU and its driver. Each message gives the cause, then the remedy."""


class GpuError(Exception):
    """GPU state can't be checkpointed or restored."""


class DriverError(GpuError):
    """The driver answered a call with an error."""

    def __init__(self, message: str, code: str) -> None:
        super().__init__(message)
        self.code = code  # Such as "CUDA_ERROR_NOT_READY".


class EndedError(GpuError):
    """CUDA processes could not be made to run again, so they were killed."""
