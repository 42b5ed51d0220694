"""A container's AppArmor profile and SELinux label, which name policies of the worker it ran on."""

import logging
import os

from snapfs.restore.description import Json

log = logging.getLogger(__name__)

APPARMOR_PROFILES = "/sys/kernel/security/apparmor/profiles"  # Each line is "NAME (MODE)".
SELINUX_CONTEXT = "/sys/fs/selinux/context"  # A write fails unless the policy knows the label.


def drop_missing(process: Json) -> None:
    """Remove from an OCI configuration's `process` the labels that this worker doesn't have."""
    for key, kind, is_loaded in (
        ("apparmorProfile", "AppArmor profile", _has_profile),
        ("selinuxLabel", "SELinux label", _has_label),
    ):
        if (name := process.get(key)) and not is_loaded(str(name)):
            del process[key]
            if name != "unconfined":
                log.warning(
                    "this worker lacks the snapshot's %s %r, so the container runs without it. "
                    "To keep it, load that policy here.",
                    kind,
                    name,
                )


def _has_profile(name: str) -> bool:
    try:
        with open(APPARMOR_PROFILES, encoding="utf-8", errors="replace") as file:
            return name in ("unconfined", *(line.rpartition(" (")[0] for line in file))
    except OSError:
        return False


def _has_label(name: str) -> bool:
    try:
        with open(os.open(SELINUX_CONTEXT, os.O_RDWR), "wb", buffering=0) as file:
            return bool(file.write(name.encode(errors="replace") + b"\0"))
    except OSError:
        return False
