"""Mapped data that stays outside a snapshot, so that each worker needs its own copy.

CRIU checks the size of mapped files, and the build id of programs. For data, a sample of the
content is compared too.
"""

import os
from collections.abc import Sequence

from snapfs.restore.description import MappedFile
from snapfs.restore.errors import RestoreError
from snapfs.restore.steps.files import content

SAME_FILE = (
    "The workload maps this file, and the snapshot doesn't hold it. "
    "Put the same file on this worker, or take the snapshot again."
)


def check(noted: Sequence[MappedFile]) -> None:
    for mapped in noted:
        try:
            with content.opened(mapped.path) as fd:
                status = os.fstat(fd)
                if status.st_size == mapped.size and (
                    status.st_mtime_ns == mapped.mtime_ns
                    or content.sample(fd, status.st_size) == mapped.sample
                ):
                    continue
            problem = "has changed"
        except OSError as error:
            problem = f"can't be opened ({error.strerror})"
        raise RestoreError(f"{mapped.path} {problem}. {SAME_FILE}")
