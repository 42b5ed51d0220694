"""A container's AppArmor profile and SELinux label, which name policies of the worker it ran on."""

import os

from snapfs.restore.criu import lsm
from snapfs.restore.criu.fields import APPARMOR, SELINUX
from snapfs.restore.description import Json


def drop_missing(process: Json) -> None:
    """Remove from an OCI configuration's `process` the labels that this worker doesn't have."""
    for key, kind in (("apparmorProfile", APPARMOR), ("selinuxLabel", SELINUX)):
        if (name := process.get(key)) and not lsm.worker_has(kind, os.fsencode(str(name))):
            del process[key]
            if name != "unconfined":
                lsm.warn_of_missing(kind, str(name))
