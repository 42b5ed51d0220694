"""Removing from the staged images an AppArmor profile or SELinux label that this worker lacks.

CRIU records each thread's profile, and fails if it can't apply that again. A profile that the
worker has is kept. Otherwise the replica is confined as snapfs itself is, and a warning says so.
"""

import logging
import os
from contextlib import suppress
from functools import cache, partial

from snapfs.restore.criu import images
from snapfs.restore.criu.fields import (
    APPARMOR,
    SELINUX,
    CoreEntry,
    CredsEntry,
    FdinfoEntry,
    InventoryEntry,
    ThreadCoreEntry,
)
from snapfs.restore.criu.protobuf import Message

log = logging.getLogger(__name__)

APPARMOR_FS = "/sys/kernel/security/apparmor"
SELINUX_FS = "/sys/fs/selinux"


def adapt(folder: str) -> None:
    """Edit the staged images in `folder`."""
    with images.reading(folder, "inventory.img") as data:
        kinds = [item.number(InventoryEntry.LSMTYPE) for item in images.entries("inventory", data)]
    if not kinds or (kind := kinds[0]) not in (APPARMOR, SELINUX):
        return
    is_known, dropped = cache(partial(worker_has, kind)), set[bytes]()

    def unknown(message: Message, *fields: int) -> dict[int, None]:
        names = {field: message.text(field).rstrip(b"\0") for field in fields}
        return {field: None for field, name in names.items() if name and not is_known(name)}

    def of_thread(core: Message) -> bytes:
        thread = core.message(CoreEntry.THREAD_CORE)
        creds = thread.message(ThreadCoreEntry.CREDS)
        if not (removed := unknown(creds, CredsEntry.LSM_PROFILE, CredsEntry.LSM_SOCKCREATE)):
            return core.raw
        dropped.update(map(creds.text, removed))
        edited = thread.edited({ThreadCoreEntry.CREDS: creds.edited(removed)})
        return core.edited({CoreEntry.THREAD_CORE: edited})

    def of_descriptor(entry: Message) -> bytes:
        return entry.edited(unknown(entry, FdinfoEntry.XATTR_SECURITY_SELINUX))

    edits = {"core": of_thread} | ({"fdinfo": of_descriptor} if kind == SELINUX else {})
    for name in os.listdir(folder):
        if edit := edits.get(image := name.partition("-")[0]):
            with images.reading(folder, name) as data:
                old = list(images.entries(image, data))
                if (new := list(map(edit, old))) != [entry.raw for entry in old]:
                    images.write(folder, name, image, new)
    if kind == APPARMOR and not os.path.isdir(APPARMOR_FS):
        with suppress(FileNotFoundError):
            os.unlink(os.path.join(folder, "apparmor.img"))  # It holds policy that CRIU would load.
    for profile in sorted(dropped):
        if b":unconfined_t:" not in profile:
            warn_of_missing(kind, os.fsdecode(profile).rstrip("\0"))


@cache  # A container's configuration and its images both name the profile.
def warn_of_missing(kind: int, name: str) -> None:
    log.warning(
        "the workload was confined by the %s %s, which this worker lacks, so the replica runs "
        "without it. To keep it, load it on this worker.",
        "AppArmor profile" if kind == APPARMOR else "SELinux label",
        name,
    )


def worker_has(kind: int, name: bytes) -> bool:
    """Tell whether a profile or label exists here. If that can't be found out, it counts as so."""
    try:
        if kind == SELINUX:
            # The kernel accepts only a label that its policy defines. The write changes nothing.
            with open(f"{SELINUX_FS}/context", "r+b", buffering=0) as context:
                context.write(name)
            return True
        with open(f"{APPARMOR_FS}/profiles", "rb") as profiles:
            # Each line ends with the profile's mode.
            loaded = {b"unconfined", *(line.rpartition(b" (")[0] for line in profiles)}
    except PermissionError:
        return True
    except OSError:
        return False
    # Stacked profiles are joined by "//&". CRIU itself loads those in a policy namespace.
    return all(part in loaded or part.startswith(b":") for part in name.split(b"//&"))
