"""The recipe of `serve`: its server runs on the host's Python, or in a container on the image's.

A cold start copies the server into the container's writable layer, so the snapshot holds it like
any file that the container wrote. A restore therefore needs nothing of the worker's installation,
and the key covers neither its path nor its release.

A FILE.py on the host is mounted as a volume, whose code is part of the fingerprint.
"""

import os
import sys

from snapfs.errors import NotFoundError, SnapfsError, UsageError
from snapfs.protocol import Outcome
from snapfs.restore.description import Volume
from snapfs.settings import Settings
from snapfs.warm.fingerprint.places import import_root
from snapfs.warm.recipe import Recipe

SERVER = "/.snapfs-server"  # Where a container has the server.
CODE = "/.snapfs-code"  # Where a container has the project that FILE.py on the host belongs to.


def with_server(recipe: Recipe, path: str, name: str) -> Recipe:
    """Return `recipe` with the command that serves `name` from the file `path`."""
    is_on_host = os.path.isfile(path)
    if is_on_host:
        project, file = _project(path), os.path.realpath(path)
        inside = os.path.join(CODE, os.path.relpath(file, project))
        # A file that lies in / is mounted alone, since its folder would be all of the worker.
        source, target = (file, inside) if project == "/" else (project, CODE)
        arguments = [inside, name, CODE]
        volumes = [*recipe.volumes, Volume(source=source, target=target, read_only=True)]
    else:
        arguments, volumes = [path, name], list(recipe.volumes)
    contained = recipe._replace(command=["python3", SERVER, *arguments], volumes=volumes)
    if recipe.rootfs or recipe.volumes or recipe.gpus:
        return contained
    if not is_on_host:
        refusal = NotFoundError(
            f"there is no file {path}. Check the path, or give --rootfs if it is in an image."
        )
        return contained._replace(host_refusal=Outcome.of(refusal))
    command = [sys.executable, "-P", "-m", "snapfs.serving", os.path.abspath(path), name]
    return recipe._replace(command=command, contained=contained)


def refuse_own_folders(recipe: Recipe, settings: Settings) -> None:
    """Raise if the project would show a container the store, or the state of other replicas."""
    projects = [volume.source for volume in recipe.volumes if volume.target == CODE]
    for project in projects if recipe.served else ():
        for name in ("state", "cache", "store"):
            folder = getattr(settings, name)
            if os.path.isabs(folder) and f"{os.path.realpath(folder)}/".startswith(f"{project}/"):
                raise UsageError(
                    f"the container would get all of {project} as its project, and that holds "
                    f"snapfs's {name} folder, {folder}. Put the code in a folder of its own and "
                    f"run `serve` there, or point SNAPFS_{name.upper()} outside the project."
                )


def server_files() -> dict[str, str]:
    """Return the worker's files and folders that make up the server, by their paths inside."""
    from snapfs.serving import boot

    package = os.path.dirname(os.path.dirname(boot.__file__))
    files = {f"snapfs/{name}": f"{package}/{name}" for name in ("__init__.py", "app", "serving")}
    files["__main__.py"] = boot.__file__
    files[f"{boot.SERVER}/uvicorn"] = _installed("uvicorn")
    for source in map(_installed, ("click", "h11", "mimeparse", "docstring_parser")):
        files[f"{boot.FALLBACK}/{os.path.basename(source)}"] = source
    return {f"{SERVER}/{inside}": source for inside, source in files.items()}


def _installed(package: str) -> str:
    """Return the folder of a package, or the file of a single module."""
    from importlib.util import find_spec

    if not ((found := find_spec(package)) and found.origin):
        raise SnapfsError(f"`serve` needs {package}. Install snapfs with its dependencies.")
    return os.path.dirname(found.origin) if found.submodule_search_locations else found.origin


def _project(path: str) -> str:
    """Return the folder from which a file on the host may import.

    That is the working directory for a relative path below it, as with uvicorn. Otherwise it is the
    file's own folder, or the one that holds its package.
    """
    root = import_root(os.path.dirname(os.path.realpath(path)))
    if not os.path.isabs(path) and os.getcwd() != "/" and root.startswith(f"{os.getcwd()}/"):
        return os.getcwd()
    return root
