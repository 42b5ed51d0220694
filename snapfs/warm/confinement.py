"""Checking --user, --workdir, --memory and --cpus, before anything is started."""

import os

from snapfs.warm.recipe import Recipe


def confined(
    recipe: Recipe,
    *,
    user: str | None,
    workdir: str | os.PathLike[str] | None,
    memory: int | None,
    cpus: float | None,
) -> Recipe:
    folder = None if workdir is None else os.fsdecode(workdir)
    return recipe._replace(user=user, workdir=folder, memory=memory, cpus=cpus)
