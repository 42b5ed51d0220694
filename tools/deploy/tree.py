"""Assemble a tree that runs snapfs on any Linux host, with none of the host's libraries.

The Containerfile runs this on Debian, first as `dependencies TREE` and then as `snapfs TREE`.

    bin/       python3, snapfs, snapfs-runc, snapfs-runc-create and criu
    lib/       the dynamic loader, shared libraries, and Python's standard library
    site/      snapfs and the packages that it depends on
    libexec/   CRIU and the programs that it runs, each beside its own loader and libraries
    release    the version and a digest of the content, which name the tree's folder on a node

Only the #! lines in bin/ and the loader's path in bin/python3 name the tree's place, and
snapfs/node/install/releases.py rewrites those when it copies the tree.
"""

import compileall
import hashlib
import os
import py_compile
import re
import shutil
import subprocess
import sys
import sysconfig
import tomllib
from pathlib import Path

SOURCE = Path(__file__).resolve().parents[2]
PROJECT = tomllib.loads((SOURCE / "pyproject.toml").read_text())["project"]
PIP = "/tmp/builder/bin/pip"
CA = "/run/secrets/ca"
CRIU = Path("/usr/local/lib/snapfs/criu")  # Where tools/setup unpacks it, with its own libraries.
PYTHON = f"python{sysconfig.get_python_version()}"
# Of boto3's 400 services, the tree keeps only S3 and those that issue credentials.
SERVICES = {"s3", "sts", "sso", "sso-oidc", "signin"}
# The host's NVIDIA driver loads these. They must come from the same glibc as the tree's libc.
GLIBC_PARTS = "libdl.so.2", "libpthread.so.0", "librt.so.1", "libresolv.so.2", "libutil.so.1"
LOADER_ROOM = 200  # Spare bytes in the loader's path, for a longer one on a node.

ENTRY_POINT = """#!{tree}/bin/python3
import sys

from {module} import {function}

sys.exit({function}())
"""
# CRIU finds tar and ip on PATH, and tar finds gzip there.
WITH_LOADER = """#!/bin/sh
root=${{0%/*}}/{up}libexec
PATH=$root/path:$PATH exec "$root/{name}/loader" --library-path "$root/{name}" "$root/{name}/{name}" "$@"
"""  # noqa: E501


def run(*command: str | Path) -> str:
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


def write_program(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)


def libraries(listing: str) -> list[Path]:
    return [Path(path) for path in re.findall(r"^\s*[^/\s]+ => (/\S+)", listing, re.MULTILINE)]


def own_loader() -> Path:
    return Path(run("patchelf", "--print-interpreter", sys.executable).strip())


def add_packages(site: Path) -> None:
    if os.path.exists(CA):
        os.environ["PIP_CERT"] = CA
    run(sys.executable, "-m", "venv", Path(PIP).parents[1])
    pinned = "--no-cache-dir", "--constraint", SOURCE / "requirements.lock"
    wanted = *PROJECT["dependencies"], *PROJECT["optional-dependencies"]["gpu"]
    run(PIP, "install", *pinned, "hatchling")
    run(PIP, "install", *pinned, "--no-compile", "--target", site, *wanted)
    services = [path for path in site.glob("boto*/data/*") if path.is_dir()]
    unused = [path for path in services if path.name not in SERVICES]
    for folder in [*unused, *site.glob("numpy/**/tests"), site / "bin"]:
        shutil.rmtree(folder)
    for path in [*site.glob("zstandard/_cffi*"), *site.glob("pyfuse3/*.c")]:
        path.unlink()
    run("strip", "--strip-unneeded", *site.glob("pyfuse3/*.so"), *site.glob("zstandard/*.so"))


def add_python(tree: Path) -> None:
    lib, python, loader = tree / "lib", tree / "bin/python3", own_loader()
    unused = shutil.ignore_patterns("__pycache__", "config-*", "ensurepip", "test", "_test*")
    shutil.copytree(sysconfig.get_path("stdlib"), lib / PYTHON, ignore=unused)
    python.parent.mkdir()
    shutil.copy(sys.executable, python)
    (tree / "bin/python").symlink_to("python3")
    # With this file Python ignores PYTHON* variables, and saves the time of importing `site`.
    paths = f"../lib/{PYTHON}\n../lib/{PYTHON}/lib-dynload\n../site\n"
    (tree / "bin/python3._pth").write_text(paths)

    shared = [path for path in tree.rglob("*") if re.search(r"\.so[.\d]*$", path.name)]
    needed = {path for file in (python, *shared) for path in libraries(run("ldd", file))}
    libc = next(path for path in needed if path.name == "libc.so.6")
    for path in {loader, *needed, *(libc.with_name(name) for name in GLIBC_PARTS)}:
        # A wheel's own libraries stay where they are.
        if not path.is_relative_to(tree):
            shared.append(Path(shutil.copy(path, lib)))
    # A program's RPATH also applies to every library that it loads, except one with a RUNPATH.
    for path in shared:
        if "(RUNPATH)" in run("readelf", "--dynamic", path):
            own = run("patchelf", "--print-rpath", path).strip()
            run("patchelf", "--force-rpath", "--set-rpath", own, path)
    run("patchelf", "--force-rpath", "--set-rpath", "$ORIGIN/../lib", python)
    run("patchelf", "--set-interpreter", f"{lib}{'/' * LOADER_ROOM}{loader.name}", python)
    shutil.copy("/etc/ssl/certs/ca-certificates.crt", lib)  # For a host that has none.


def add_program(tree: Path, program: Path, loader: Path, script: Path) -> None:
    folder = tree / "libexec" / program.name
    folder.mkdir(parents=True)
    listing = run(loader, "--library-path", loader.parent, "--list", program)
    for path in (program, *libraries(listing)):
        shutil.copy(path, folder)
    shutil.copy(loader, folder / "loader")
    up = "../" * (len(script.relative_to(tree).parts) - 1)
    write_program(script, WITH_LOADER.format(up=up, name=program.name))


def compile_bytecode(folder: Path) -> None:
    # The source never changes, so Python needn't compare its times, which a copy may lose.
    unchecked = py_compile.PycInvalidationMode.UNCHECKED_HASH
    compileall.compile_dir(folder, quiet=2, workers=0, invalidation_mode=unchecked)


def add_dependencies(tree: Path) -> None:
    add_packages(tree / "site")
    add_python(tree)
    (loader,) = CRIU.glob("usr/lib/*-linux-gnu*/ld-linux*.so.*")
    add_program(tree, CRIU / "usr/sbin/criu", loader, tree / "bin/criu")
    for name in ("tar", "gzip", "ip"):
        add_program(
            tree, Path("/usr/bin", name), own_loader().resolve(), tree / "libexec/path" / name
        )
    compile_bytecode(tree)


def add_snapfs(tree: Path) -> None:
    site = tree / "site"
    offline = "--no-index", "--no-deps", "--no-build-isolation"
    run(PIP, "install", *offline, "--no-compile", "--target", site, SOURCE)
    shutil.move(site / "bin/snapfs-runc", tree / "bin")
    shutil.rmtree(site / "bin")
    # pip's own scripts would name the Python that ran pip.
    for name, target in PROJECT["scripts"].items():
        module, function = target.split(":")
        text = ENTRY_POINT.format(tree=tree, module=module, function=function)
        write_program(tree / "bin" / name, text)
    compile_bytecode(site / "snapfs")
    digest = hashlib.sha256()
    for path in sorted(tree.rglob("*")):
        if path.is_file() and path.suffix != ".pyc":
            digest.update(bytes(path) + hashlib.sha256(path.read_bytes()).digest())
    (tree / "release").write_text(f"{PROJECT['version']}-{digest.hexdigest()[:12]}\n")


if __name__ == "__main__":
    {"dependencies": add_dependencies, "snapfs": add_snapfs}[sys.argv[1]](Path(sys.argv[2]))
