"""A container's OCI configuration, with no I/O.

A snapshot keeps the portable part: the process, its namespaces and its own mounts. Whatever
belongs to a worker (paths, volumes, GPUs, cgroups, hooks, the network) is added at each start.
"""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from snapfs.restore.description import ImageSettings, Json
from snapfs.restore.errors import RestoreError
from snapfs.restore.linux import cgroups

HOSTNAME = "snapfs"
DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"

# Docker's default capabilities, which images expect. NET_RAW is left out, because it would let a
# container on the host's network capture the host's traffic.
CAPABILITIES = [
    f"CAP_{name}"
    for name in (
        *("AUDIT_WRITE", "CHOWN", "DAC_OVERRIDE", "FOWNER", "FSETID", "KILL", "MKNOD"),
        *("NET_BIND_SERVICE", "SETFCAP", "SETGID", "SETPCAP", "SETUID", "SYS_CHROOT"),
    )
]
_MOUNTS = (
    ("/proc", "proc", "nosuid,noexec,nodev"),
    ("/dev", "tmpfs", "nosuid,strictatime,mode=755,size=65536k"),
    ("/dev/pts", "devpts", "nosuid,noexec,newinstance,ptmxmode=0666,mode=0620,gid=5"),
    # This sets no size, because Docker's limit of 64 MiB breaks torch's data loaders.
    ("/dev/shm", "tmpfs", "nosuid,noexec,nodev,mode=1777"),
    ("/dev/mqueue", "mqueue", "nosuid,noexec,nodev"),
    ("/sys", "sysfs", "nosuid,noexec,nodev,ro"),
)
_MASKED = ("/proc/acpi", "/proc/kcore", "/proc/keys", "/proc/timer_list", "/sys/firmware")
_READ_ONLY = ("/proc/bus", "/proc/fs", "/proc/irq", "/proc/sys", "/proc/sysrq-trigger")
# The keys of a configuration's "linux" section that mean the same on every worker.
_PORTABLE = ("maskedPaths", "readonlyPaths", "seccomp", "personality", "rootfsPropagation")


def from_image(image: ImageSettings, command: Sequence[str], read: Callable[[str], bytes]) -> Json:
    """Build the configuration for a cold start.

    `read` returns the content of a file in the image, or empty bytes if the file is missing.
    """
    arguments = list(command) or [*(image.entrypoint or ()), *(image.command or ())]
    if not arguments:
        raise RestoreError("the image has no command of its own. Give one after `--`.")
    user, home = _user(image.user or "", read)
    granted = CAPABILITIES if user["uid"] == 0 else []
    return {
        "ociVersion": "1.0.2",
        "hostname": HOSTNAME,
        "root": {},
        "process": {
            "args": arguments,
            "env": with_variables(
                [f"PATH={DEFAULT_PATH}", f"HOME={home}", f"HOSTNAME={HOSTNAME}"],
                variables(image.env or ()),
            ),
            "cwd": "/" + (image.workdir or "").lstrip("/"),
            "user": user,
            "capabilities": {"bounding": CAPABILITIES, "effective": granted, "permitted": granted},
        },
        "mounts": [
            {"destination": path, "type": kind, "source": kind, "options": options.split(",")}
            for path, kind, options in _MOUNTS
        ],
        "linux": {
            "namespaces": [{"type": kind} for kind in ("pid", "mount", "ipc", "uts")],
            "maskedPaths": list(_MASKED),
            "readonlyPaths": list(_READ_ONLY),
        },
    }


def show_cgroups(config: Json, volumes: Sequence[str]) -> None:
    """Mount the container's cgroups, unless one of the `volumes` has a path above or below them."""
    paths = [f"{path}/" for path in volumes]
    if not any(
        path.startswith(f"{cgroups.ROOT}/") or cgroups.ROOT.startswith(path) for path in paths
    ):
        options = ["nosuid", "noexec", "nodev", "ro"]
        config["mounts"].append(
            {"destination": cgroups.ROOT, "type": "cgroup", "source": "cgroup", "options": options}
        )


def python_name(search_path: str, read: Callable[[str], bytes]) -> str:
    """Return "python3", unless the image has only a "python" in the folders of `search_path`."""
    folders = [folder.rstrip("/") for folder in search_path.split(":") if folder.startswith("/")]
    names = ("python3", "python")
    return next((name for name in names for at in folders if read(f"{at}/{name}")), names[0])


def portable(spec: Mapping[str, Any]) -> Json:
    """Return the parts of a configuration that don't depend on the worker, for a snapshot."""
    linux = spec.get("linux", {})
    namespaces = [item for item in linux.get("namespaces", ()) if item["type"] != "network"]
    return copy.deepcopy(
        {
            **{key: spec[key] for key in ("ociVersion", "hostname", "process") if key in spec},
            "root": {"readonly": spec["root"].get("readonly", False)},
            "mounts": [mount for mount in spec.get("mounts", ()) if not is_bind(mount)],
            "linux": {
                **{key: linux[key] for key in _PORTABLE if key in linux},
                "namespaces": [{"type": item["type"]} for item in namespaces],
            },
        }
    )


def image_of(spec: Mapping[str, Any]) -> ImageSettings:
    """Return the settings with which an image would start the same process."""
    process = spec["process"]
    user = process.get("user", {})
    return ImageSettings(
        command=process["args"],
        env=process.get("env", []),
        user=f"{user.get('uid', 0)}:{user.get('gid', 0)}",
        workdir=process["cwd"],
    )


def is_bind(mount: Mapping[str, Any]) -> bool:
    return mount.get("type") == "bind" or bool({"bind", "rbind"} & set(mount.get("options", ())))


def bind(source: str, destination: str, read_only: bool = True) -> Json:
    # The bind isn't recursive, because CRIU can't restore submounts that the configuration omits.
    options = ["bind", "rprivate", "ro" if read_only else "rw"]
    return {"destination": destination, "type": "bind", "source": source, "options": options}


def variables(entries: Sequence[str]) -> dict[str, str]:
    return {name: value for name, _, value in (entry.partition("=") for entry in entries) if name}


def with_variables(entries: Sequence[str], more: Mapping[str, str]) -> list[str]:
    return [f"{name}={value}" for name, value in {**variables(entries), **more}.items()]


def _user(text: str, read: Callable[[str], bytes]) -> tuple[Json, str]:
    """Resolve `USER[:GROUP]`, each a name or a number, and find the home directory."""
    name, _, group = text.partition(":")
    account = _look_up(name or "0", _table(read("/etc/passwd"), 6), "user")
    uid, gid = (int(account[2]), int(account[3])) if account else (int(name or "0"), 0)
    user: Json = {"uid": uid, "gid": gid}
    groups = _table(read("/etc/group"), 4)
    if group:
        found = _look_up(group, groups, "group")
        user["gid"] = int(found[2] if found else group)
    elif account:
        user["additionalGids"] = [int(row[2]) for row in groups if account[0] in row[3].split(",")]
    return user, (account and account[5]) or "/"


def _table(data: bytes, columns: int) -> list[list[str]]:
    rows = (line.strip().split(":") for line in data.decode("utf-8-sig", "replace").splitlines())
    numbers = slice(2, 4 if columns > 4 else 3)
    return [row for row in rows if len(row) >= columns and all(map(_is_id, row[numbers]))]


def _is_id(text: str) -> bool:
    return text.isdecimal() and len(text) <= 10


def _look_up(key: str, rows: list[list[str]], what: str) -> list[str] | None:
    found = next((row for row in rows if row[2 if _is_id(key) else 0] == key), None)
    if found is None and not _is_id(key):
        raise RestoreError(
            f"the image runs as the {what} {key!r}, but has no such {what}. "
            "Add it to the image, or give a number in the image's USER."
        )
    return found
