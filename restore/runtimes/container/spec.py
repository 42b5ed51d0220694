"""A container's OCI configuration, with no I/O.

A snapshot keeps the portable part: the process, its namespaces and its own mounts. Whatever
belongs to a worker (paths, volumes, GPUs, cgroups, hooks, the network) is added at each start.
"""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from snapfs.restore.description import ImageSettings, Json
from snapfs.restore.errors import OptionError, RestoreError
from snapfs.restore.linux import cgroups, users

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


def from_image(
    image: ImageSettings,
    command: Sequence[str],
    read: Callable[[str], bytes],
    user: str | None = None,
    workdir: str | None = None,
) -> Json:
    """Build the configuration for a cold start.

    `read` returns the content of a file in the image, or empty bytes if the file is missing.
    `user` and `workdir` take the place of the image's own.
    """
    arguments = list(command) or [*(image.entrypoint or ()), *(image.command or ())]
    if not arguments:
        raise RestoreError("the image has no command of its own. Give one after `--`.")
    if workdir and not workdir.startswith("/"):
        raise OptionError(f"--workdir {workdir} is relative. For a container, start it with a /.")
    account = _user(user or image.user or "", read, is_option=bool(user))
    own = account.variables() if user else {"HOME": account.home}
    granted = CAPABILITIES if account.uid == 0 else []
    return {
        "ociVersion": "1.0.2",
        "hostname": HOSTNAME,
        "root": {},
        "process": {
            "args": arguments,
            "env": with_variables(
                [f"PATH={DEFAULT_PATH}", f"HOSTNAME={HOSTNAME}"],
                own | variables(image.env or ()),
            ),
            "cwd": "/" + (workdir or image.workdir or "").lstrip("/"),
            "user": {"uid": account.uid, "gid": account.gid, "additionalGids": account.groups},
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


def _user(text: str, read: Callable[[str], bytes], is_option: bool = False) -> users.Account:
    """Resolve the image's own user, or with `is_option` the value of --user."""
    try:
        return users.in_image(text, read)
    except users.UnknownNameError as error:
        if is_option:
            raise error.of_option("the image") from None
        raise
