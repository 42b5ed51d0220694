"""Turning the errors of `restore`, `gpu` and system calls into the API's `SnapfsError`."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager

from snapfs.errors import SnapfsError, UsageError
from snapfs.gpu.errors import GpuError
from snapfs.restore.errors import OptionError, RestoreError


@contextmanager
def explained() -> Iterator[None]:
    try:
        yield
    except OptionError as error:
        raise UsageError(str(error)) from error
    except (RestoreError, GpuError) as error:
        raise SnapfsError(str(error)) from error
    except OSError as error:
        where = (
            f"{os.fsdecode(error.filename)}: " if isinstance(error.filename, str | bytes) else ""
        )
        way_out = "`--log-level debug` shows where."
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EROFS):
            way_out = "Free some space, or point SNAPFS_STATE at another disk."
        elif error.errno == errno.EACCES and os.geteuid():
            way_out = "Replicas belong to root. Run it with `sudo -EH`."
        raise SnapfsError(f"{where}{error.strerror or error}. {way_out}") from error


def require_root(what: str) -> None:
    if os.geteuid():
        raise SnapfsError(f"{what} needs root, as CRIU does. Run it with `sudo -EH`.")
