"""The caller's side of `run` and `serve`: restore if that can be done, and otherwise start cold."""

import logging
import os
import re
import time
from collections.abc import Callable
from contextlib import suppress

from snapfs.errors import SnapfsError, UsageError
from snapfs.replicas.failures import explained, require_root
from snapfs.replicas.launch import Launched, launch
from snapfs.replicas.opening import require_trust
from snapfs.restore.plan import Plan
from snapfs.results import Running
from snapfs.settings import Settings
from snapfs.warm.find import Found, find
from snapfs.warm.recipe import APP, Recipe
from snapfs.warm.step import Order

log = logging.getLogger(__name__)

# A script that a command names is searched for `app.ready`. One this large is no script.
MAX_SCRIPT_SIZE = 4 << 20
_READY_CALL = re.compile(rb"\bapp\.ready\b|\bsnapfs\.app import[^\n]*\bready\b")


def start(
    settings: Settings,
    recipe: Recipe,
    timeline: str | None,
    on_ready: Callable[[Running], None] | None,
) -> Running:
    require_root("starting a replica")
    require_trust(settings.store, recipe.ref)
    began = time.monotonic()
    with explained():
        found = find(settings, recipe)
    lookup = time.monotonic() - began
    plan = Plan(
        str(recipe.ref),
        detach=recipe.detach,
        netns=recipe.netns,
        env=recipe.env,
        ready_timeout=recipe.ready_timeout,
        trace=timeline,
        clean_env=recipe.clean_env,
        options={"container": recipe.container} if found.rootfs else {},
    )
    launched = None
    if found.snapshot:
        try:
            launched = _restore(settings, plan, recipe, found)
        except SnapfsError as error:
            from snapfs.restore.supervisor import STOPPED_EARLY

            if isinstance(error, UsageError) or STOPPED_EARLY in str(error):
                raise
            reason = f"the restore failed: {error}"
            if not recipe.may_start_cold(found.rootfs):
                raise recipe.refusal(reason, type(error)) from error
            found = found.failed(reason)
    with launched or _start_cold(settings, plan, recipe, found) as launched:
        running = Running(**launched.started, reason=found.reason)
        running["id"] = found.snapshot or launched.record["notes"].get("stored")
        running["seconds"] = round(time.monotonic() - began, 4)
        running["phases"] = {"find": round(lookup, 4), **running["phases"]}
        if on_ready:
            on_ready(running)
        if not recipe.detach:
            running["status"] = launched.wait()
    return running


def _restore(settings: Settings, plan: Plan, recipe: Recipe, found: Found) -> Launched:
    plan = plan._replace(
        source=f"{recipe.ref.name}@{found.snapshot}",
        ready=None if recipe.ready == APP else recipe.ready,
        record_missing=found.is_writable,
        options={**plan.options, "warm": Order(recipe, found, waits=False)},
    )
    return launch(settings, plan)


def _start_cold(settings: Settings, plan: Plan, recipe: Recipe, found: Found) -> Launched:
    plan = plan._replace(command=list(recipe.command))
    if found.rootfs:
        source = f"{recipe.ref.name}@{found.rootfs}"
        plan = plan._replace(source=source, runtime=recipe.runtime or "runc")
        if recipe.ref.id:  # The pinned memory is not what runs, so its id must not be shown.
            plan = plan._replace(ref=source)
    has_point = bool(recipe.ready or recipe.served) or _calls_ready(recipe, found)
    log.log(
        logging.WARNING if found.is_surprise else logging.INFO, "starting cold: %s", found.reason
    )
    if recipe.env and not has_point:
        log.info("with --env, only --ready makes a snapshot of this command.")
        # There is no later moment for these values, and a snapshot would hold them.
        plan = plan._replace(env={**recipe.setup_env, **recipe.env})
    else:
        plan = plan._replace(options={**plan.options, "warm": Order(recipe, found, has_point)})
    return launch(settings._replace(store=found.store), plan)


def _calls_ready(recipe: Recipe, found: Found) -> bool:
    """Tell whether the command itself, or a script on the host that it names, has `app.ready`."""
    for word in recipe.command:
        text = word.encode(errors="surrogateescape")
        if not found.rootfs and os.path.isfile(word):
            with suppress(OSError), open(word, "rb") as script:
                if (start := script.read(2)) == b"#!" or word.endswith(".py"):
                    text = start + script.read(MAX_SCRIPT_SIZE)
        if _READY_CALL.search(text):
            return True
    return False
