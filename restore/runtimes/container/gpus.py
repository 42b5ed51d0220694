"""What a container needs of the worker's GPUs: device nodes, the driver's files, and variables.

They come from the worker's CDI specification if it has one, and else from the installed driver.
A driver's libraries must match the running kernel module, so none of this is taken from a snapshot.
"""

import contextlib
import json
import os
import re
import shutil
import stat
from collections.abc import Iterator, Sequence
from typing import Any

from snapfs.restore.description import Json
from snapfs.restore.errors import RestoreError
from snapfs.restore.linux import deadlines, processes
from snapfs.restore.runtimes.container import spec

# A specification in a later folder overrides one in an earlier folder.
CDI_FOLDERS = "/etc/cdi:/var/run/cdi"
CDI_KIND = "nvidia.com/gpu"
DEVICE_FOLDER = "/dev"
# CUDA images look for a mounted driver in this folder, and some hosts install theirs here.
DRIVER_HOME = "/usr/local/nvidia"

_CONTROL_DEVICES = ("nvidiactl", "nvidia-uvm", "nvidia-uvm-tools")
# Only the libraries for compute and video are mounted, because each mount slows a restore a little.
_LIBRARY = re.compile(
    r"lib(cuda|nvcuvid|nvidia-(ml|ptxjitcompiler|nvvm\d*|gpucomp|encode|sandboxutils))\.so[.\d]*"
)


def add(config: Json, wanted: str) -> None:
    """Give a container the GPUs in `wanted`, which is "all" or a comma-separated list of names."""
    names = [name.strip() for name in wanted.split(",")]
    process, linux = config["process"], config["linux"]
    for edits in _from_cdi(names) or [_from_driver(names, process.get("env", ()))]:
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


def _from_cdi(names: Sequence[str]) -> list[Json]:
    """Return the CDI container edits for these GPUs, or [] if no specification lists a GPU."""
    known: dict[str, list[Json]] = {}
    for path, document in _cdi_documents():
        try:
            for device in document["devices"]:
                edits = (document.get("containerEdits"), device.get("containerEdits"))
                known[str(device["name"])] = [item for item in edits if item]
        except (AttributeError, KeyError, TypeError) as error:
            raise RestoreError(f"{path} is not a valid CDI specification: {error!r}.") from error
    if not known:
        return []
    if "all" in names and "all" not in known:
        names = list(known)
    found: list[Json] = []
    for name in names:
        if name not in known:
            raise _no_such_gpu(name, list(known))
        found += [edits for edits in known[name] if edits not in found]
    return found


def _cdi_documents() -> Iterator[tuple[str, Any]]:
    for folder in os.environ.get("SNAPFS_CDI_PATH", CDI_FOLDERS).split(":"):
        for name in sorted(processes.listing(folder)):
            if not name.endswith((".json", ".yaml")):
                continue
            path = os.path.join(folder, name)
            with open(path, encoding="utf-8-sig", errors="replace") as file:
                text = file.read()
            if "nvidia.com" in text:
                document = _parse(path, text)
                if isinstance(document, dict) and document.get("kind") == CDI_KIND:
                    yield path, document


def _parse(path: str, text: str) -> Any:
    import yaml  # This import is slow, and only a worker with a CDI specification needs it.

    try:
        if path.endswith(".json"):
            return json.loads(text)
        return yaml.load(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    except (ValueError, yaml.YAMLError) as error:
        raise RestoreError(f"{path} is not a valid CDI specification: {error}") from error


def _from_driver(names: Sequence[str], environment: Sequence[str]) -> Json:
    present = processes.listing(DEVICE_FOLDER)
    minors = sorted(int(name[6:]) for name in present if re.fullmatch(r"nvidia\d+", name))
    cards = {str(index): f"nvidia{minor}" for index, minor in enumerate(minors)}
    folder = _driver_folder() if cards else None
    if folder is None:
        raise RestoreError(
            "the container needs a GPU, and this worker has no NVIDIA driver with one: there is "
            f"no CDI specification, and no {'libcuda.so.1' if cards else '/dev/nvidia0'}."
        )
    names = list(cards) if "all" in names else names
    if missing := [name for name in names if name not in cards]:
        raise _no_such_gpu(missing[0], [*cards, "all"])
    nodes = [*(name for name in _CONTROL_DEVICES if name in present), *map(cards.get, names)]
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


def _no_such_gpu(name: str, known: Sequence[str]) -> RestoreError:
    return RestoreError(f"this worker has no GPU {name!r}. Give --gpus one of: {', '.join(known)}.")
