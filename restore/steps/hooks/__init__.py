"""Hooks: the workload's own, reached through /proc, and the operator's, on the host."""

from snapfs.restore.errors import RestoreError


class HookError(RestoreError):
    """A hook failed or hung. The text holds the user's own traceback or output."""
