"""What a container needs of the worker's GPUs: device nodes, the driver's files, and variables.

They come from the worker's CDI specification if it has one, and else from the installed driver.
A driver's libraries must match the running kernel module, so none of this is taken from a snapshot.
"""

import contextlib
import os
import re
import shutil
import stat
from collections.abc import Collection, Iterator, Sequence

from snapfs.restore.description import Json
from snapfs.restore.errors import RestoreError
from snapfs.restore.gpuchoice import GpuChoice
from snapfs.restore.linux import deadlines, processes
from snapfs.restore.runtimes.container import spec

DEVICE_FOLDER = "/dev"
# CUDA images look for a mounted driver in this folder, and some hosts install theirs here.
DRIVER_HOME = "/usr/local/nvidia"

_CARD = re.compile(r"nvidia\d+")
_CONTROL_DEVICES = ("nvidiactl", "nvidia-uvm", "nvidia-uvm-tools")
# Only the libraries for compute and video are mounted, because each mount slows a restore a little.
_LIBRARY = re.compile(
    r"lib(cuda|nvcuvid|nvidia-(ml|ptxjitcompiler|nvvm\d*|gpucomp|encode|sandboxutils))\.so[.\d]*"
)


def add(config: Json, choice: GpuChoice) -> None:
    """Give a container the chosen GPUs."""
    process, linux = config["process"], config["linux"]
    for edits in choice.edits or [_from_driver(choice.minors, process.get("env", ()))]:
        more = spec.variables(edits.get("env") or ())
        process["env"] = spec.with_variables(process.get("env", ()), more)
        if groups := edits.get("additionalGids"):
            process["user"]["additionalGids"] = process["user"].get("additionalGids", []) + groups
        for mount in edits.get("mounts") or ():
            read_only = "ro" in (mount.get("options") or ())
            config["mounts"].append(spec.bind(mount["hostPath"], mount["containerPath"], read_only))
        for hook in edits.get("hooks") or ():
            fields = {key: hook[key] for key in ("path", "args", "env", "timeout") if key in hook}
            config.setdefault("hooks", {}).setdefault(hook["hookName"], []).append(fields)
        for node in edits.get("deviceNodes") or ():
            device = _device(node["path"], node.get("hostPath") or node["path"])
            if device not in linux.setdefault("devices", []):
                linux["devices"].append(device)
                numbers = {key: device[key] for key in ("type", "major", "minor")}
                linux["resources"]["devices"].append({"allow": True, "access": "rw", **numbers})


def renew_devices(config: Json, pid: int) -> None:
    """Recreate the GPU nodes in a restored /dev, because device numbers differ between hosts."""
    _remove_cards(config, pid)
    for device in config["linux"].get("devices", ()):
        *parents, name = device["path"].strip("/").split("/")
        with contextlib.ExitStack() as opened:
            folder = os.open(f"/proc/{pid}/root", os.O_PATH)
            opened.callback(os.close, folder)
            for parent in parents:
                with contextlib.suppress(FileExistsError):
                    os.mkdir(parent, dir_fd=folder)
                # The container is running, and could plant a symlink that leads out of its root.
                folder = os.open(parent, os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=folder)
                opened.callback(os.close, folder)
            with contextlib.suppress(FileNotFoundError):
                os.unlink(name, dir_fd=folder)
            number = os.makedev(device["major"], device["minor"])
            os.mknod(name, stat.S_IFCHR, number, dir_fd=folder)
            node = os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=folder)
            opened.callback(os.close, node)
            os.chmod(f"/proc/self/fd/{node}", device["fileMode"])


def _remove_cards(config: Json, pid: int) -> None:
    """Remove the original's GPU nodes. A later checkpoint would count them as the replica's."""
    mounted = {os.path.normpath(item["destination"]): item.get("type") for item in config["mounts"]}
    if mounted.get("/dev") != "tmpfs":  # The nodes in a volume belong to the worker.
        return
    folder = os.open(f"/proc/{pid}/root/dev", os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        for name in filter(_CARD.fullmatch, os.listdir(folder)):
            if f"/dev/{name}" not in mounted:
                os.unlink(name, dir_fd=folder)
    finally:
        os.close(folder)


def _device(path: str, host_path: str) -> Json:
    try:
        number = os.stat(host_path).st_rdev
    except OSError as error:
        raise RestoreError(
            f"can't use the GPU device {host_path}: {error.strerror}. Load the driver, and make "
            "the CDI specification again if there is one (`nvidia-ctk cdi generate`)."
        ) from error
    major, minor = os.major(number), os.minor(number)
    return {"path": path, "type": "c", "major": major, "minor": minor, "fileMode": 0o666}


def _from_driver(minors: Collection[int] | None, environment: Sequence[str]) -> Json:
    present = processes.listing(DEVICE_FOLDER)
    cards = sorted(filter(_CARD.fullmatch, present))
    folder = _driver_folder() if cards else None
    if folder is None:
        raise RestoreError(
            "the container needs a GPU, and this worker has no NVIDIA driver with one: there is "
            f"no CDI specification, and no {'libcuda.so.1' if cards else '/dev/nvidia0'}."
        )
    if minors is not None:
        cards = [f"nvidia{minor}" for minor in sorted(minors)]
    nodes = [*(name for name in _CONTROL_DEVICES if name in present), *cards]
    files = {
        f"{DRIVER_HOME}/lib64/{name}": os.path.realpath(os.path.join(folder, name))
        for name in sorted(os.listdir(folder))
        if _LIBRARY.fullmatch(name)
    }
    if tool := shutil.which("nvidia-smi") or shutil.which(f"{DRIVER_HOME}/bin/nvidia-smi"):
        files[f"{DRIVER_HOME}/bin/nvidia-smi"] = tool
    variables = spec.variables(environment)
    return {
        "deviceNodes": [{"path": f"/dev/{n}", "hostPath": f"{DEVICE_FOLDER}/{n}"} for n in nodes],
        "mounts": [
            {"containerPath": inner, "hostPath": outer, "options": ["ro"]}
            for inner, outer in files.items()
            if os.path.exists(outer)
        ],
        "env": [
            f"{name}=" + ":".join(filter(None, (f"{DRIVER_HOME}/{below}", variables.get(name))))
            for name, below in (("LD_LIBRARY_PATH", "lib64"), ("PATH", "bin"))
        ],
    }


def _driver_folder() -> str | None:
    """Find libcuda.so.1 as the dynamic loader would."""

    def folders() -> Iterator[str]:
        yield from filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(":"))
        if ldconfig := shutil.which("ldconfig", path=spec.DEFAULT_PATH):
            listed = deadlines.run([ldconfig, "-p"]).stdout
            yield from re.findall(r"libcuda\.so\.1 \(.*64.*\) => (.*)/", listed)
        yield f"{DRIVER_HOME}/lib64"

    return next((path for path in folders() if os.path.exists(f"{path}/libcuda.so.1")), None)
