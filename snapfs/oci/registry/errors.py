"""A registry's failures. None is a `StoreError`, which would make `run` turn to a spare store."""

from snapfs.errors import SnapfsError


class RegistryError(SnapfsError):
    """A registry refused a request or gave an unusable answer, and asking again would not help."""


class RegistryDownError(RegistryError):
    """A registry could not be reached, kept failing or kept limiting the rate of requests."""

    cause = ""  # The last failure, without any advice.
