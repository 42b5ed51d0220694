"""Small OCI images, made in a moment from this machine's own programs.

Each builder fills a folder with an OCI layout, whose one image has the tag `latest`, and returns
the folder. The same content always gives the same digests.
"""

import functools
import gzip
import hashlib
import io
import json
import os
import re
import shutil
import subprocess
import tarfile
from pathlib import Path

import snapfs
from snapfs.oci.manifest import this_platform

PROGRAMS = ("sh", "cat", "chmod", "env", "id", "ln", "ls", "mkdir", "mv", "rm", "sleep", "touch")
_OCI = "application/vnd.oci.image."
_PATH = "PATH=/usr/local/bin:/usr/bin:/bin"
_UNUSED = re.compile(
    r"(site|dist)-packages|config-.*|tests?|idlelib|lib2to3|ensurepip|pydoc_data|distutils|venv"
    r"|turtle.*|_?tkinter.*|_test.*|.*\.opt-[12]\.pyc"
)

# A layer is a folder, a tar archive, or a dict from each path to its text, its bytes, or a file
# to copy. A text that starts with "#!" is executable.
Layer = Path | bytes | dict[str, str | bytes | Path]


def build(folder: Path, *layers: Layer, **settings) -> Path:
    """Build an image. `settings` are fields of its configuration, such as `Cmd` and `Env`."""
    (folder / "blobs/sha256").mkdir(parents=True, exist_ok=True)

    def blob(kind: str, data: bytes) -> dict:
        (folder / "blobs" / _digest(data).replace(":", "/")).write_bytes(data)
        return {"mediaType": _OCI + kind, "digest": _digest(data), "size": len(data)}

    archives = [layer if isinstance(layer, bytes) else archive(layer) for layer in layers]
    config = {
        "os": "linux",
        "architecture": this_platform().split("/")[1],
        "config": settings | {"Env": [_PATH, *settings.get("Env", ())]},
        "rootfs": {"type": "layers", "diff_ids": list(map(_digest, archives))},
    }
    manifest = {
        "schemaVersion": 2,
        "mediaType": _OCI + "manifest.v1+json",
        "config": blob("config.v1+json", json.dumps(config).encode()),
        "layers": [blob("layer.v1.tar+gzip", _compressed(data)) for data in archives],
    }
    item = blob("manifest.v1+json", json.dumps(manifest).encode())
    item["annotations"] = {"org.opencontainers.image.ref.name": "latest"}
    (folder / "index.json").write_text(json.dumps({"schemaVersion": 2, "manifests": [item]}))
    (folder / "oci-layout").write_text('{"imageLayoutVersion": "1.0.0"}')
    return folder


def pause(folder: Path) -> Path:
    return build(folder, programs("sleep"), Entrypoint=["/bin/sleep", "infinity"])


def shell(folder: Path, *layers: Layer, **settings) -> Path:
    """Build an image with a shell and PROGRAMS in its first layer, and then `layers`."""
    return build(folder, _shell_layer(), *layers, **{"Cmd": ["sh"]} | settings)


def python(folder: Path, *layers: Layer, **settings) -> Path:
    """Build an image with the shell's layer, one with `python3` and snapfs.app, and `layers`."""
    return shell(folder, _python_layer(), *layers, **{"Cmd": ["python3"]} | settings)


def chain_id(diff_ids: list[str]) -> str:
    """Return the id by which containerd knows a stack of layers."""
    return functools.reduce(lambda below, top: _digest(f"{below} {top}".encode()), diff_ids)


def programs(*names: str) -> dict[str, Path]:
    """Return a layer with some of this machine's programs in /bin, and their libraries."""
    found = {f"bin/{name}": Path(shutil.which(name)) for name in names}
    return found | libraries(*found.values())


def archive(layer: Path | dict) -> bytes:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as tar:
        if isinstance(layer, Path):
            tar.add(layer, ".")
        else:
            _add_files(tar, {Path(name.lstrip("/")): value for name, value in layer.items()})
    return buffer.getvalue()


def _add_files(tar: tarfile.TarFile, files: dict) -> None:
    folders = {parent for file in files for parent in file.parents[:-1]}
    for path in sorted({*files, *folders}):
        header, value = tarfile.TarInfo(str(path)), files.get(path)
        header.mode, header.mtime = 0o1777 if path.name == "tmp" else 0o755, 1_000_000_000
        if value is None:
            header.type, value = tarfile.DIRTYPE, b""
        elif isinstance(value, Path):
            header.mtime = int(value.stat().st_mtime)  # Python's bytecode is checked against it.
            header.mode, value = value.stat().st_mode & 0o755, value.read_bytes()
        else:
            value = value.encode() if isinstance(value, str) else value
            header.mode = 0o755 if value.startswith(b"#!") else 0o644
        header.size = len(value)
        tar.addfile(header, io.BytesIO(value))


def _digest(data: bytes) -> str:
    return "sha256:" + hashlib.sha256(data).hexdigest()


@functools.cache
def _compressed(data: bytes) -> bytes:
    return gzip.compress(data, 1, mtime=0)


def libraries(*files: Path) -> dict[str, Path]:
    """Return a layer with the shared libraries that some files need."""
    needs = subprocess.run(["ldd", *files], capture_output=True, text=True).stdout
    return {os.path.normpath(path): Path(path) for path in re.findall(r"(/\S+) \(0x", needs)}


@functools.cache
def _shell_layer() -> bytes:
    users = "root:x:0:0::/root:/bin/sh\napp:x:1000:1000::/tmp:/bin/sh\n"
    files = {"etc/passwd": users, "etc/group": "root:x:0:\napp:x:1000:\n", "tmp": None}
    return archive(programs(*PROGRAMS) | files)


@functools.cache
def _python_layer() -> bytes:
    """Debian's own Python is preferred, since other builds are several times larger."""
    python = Path("/usr/bin/python3").resolve()
    library = Path("/usr/lib", python.name)
    files = {"usr/bin/python3": python}
    for folder, folders, names in os.walk(library):
        folders[:] = [name for name in folders if not _UNUSED.fullmatch(name)]
        paths = [Path(folder, name) for name in names if not _UNUSED.fullmatch(name)]
        files |= {str(path): path for path in paths if path.exists()}
    files |= libraries(python, *(path for path in files.values() if path.suffix == ".so"))
    # The C library loads this when a thread exits, as a daemon thread does at the end of Python.
    (unwinder,) = Path("/usr/lib").glob("*-linux-gnu/libgcc_s.so.1")
    files[str(unwinder)] = unwinder
    package = Path(snapfs.__file__).parent
    for path in (package / "__init__.py", *package.glob("app/*.py")):
        files[str(library / path.relative_to(package.parent))] = path
    return archive(files)
