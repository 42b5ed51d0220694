"""The caller's side of `run` and `serve`: restore if that can be done, and otherwise start cold."""

import logging
import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import NamedTuple

from msgspec.structs import replace

from snapfs.crypto.secrets import refuse_shared
from snapfs.errors import (
    CorruptError,
    NotFoundError,
    SnapfsError,
    StoppedError,
    StoreError,
    UsageError,
)
from snapfs.format import description
from snapfs.format.ref import Ref
from snapfs.reader import Reader, Snapshot
from snapfs.replicas.failures import explained, require_root
from snapfs.replicas.launch import Launched, launch, launch_with, working_directory
from snapfs.replicas.trust import require_trust
from snapfs.restore.plan import FirstSnapshot, Plan
from snapfs.results import Running
from snapfs.settings import Settings
from snapfs.warm import failures, fit, names, served, variables
from snapfs.warm.find import Found, find, find_another
from snapfs.warm.recipe import APP, Recipe

log = logging.getLogger(__name__)

# It tells `app.ready()` in the workload to wait for a snapshot.
AWAITS_READY = "SNAPFS_AWAITS_READY"
# Compiled code is mapped from these folders, which no other worker has. A replica's /dev/shm is
# part of its snapshot.
COMPILER_CACHES = {
    "TORCHINDUCTOR_CACHE_DIR": "/dev/shm/torchinductor",
    "TRITON_CACHE_DIR": "/dev/shm/triton",
}
# A script that a command names is searched for `app.ready`. One this large is no script.
MAX_SCRIPT_SIZE = 4 << 20
_READY_CALL = re.compile(rb"\bapp\.ready\b|\bsnapfs\.app import[^\n]*\bready\b")
_IMPORT = re.compile(rb"\b(from +snapfs[\w.]* +import|import +([\w. ]+, *)*snapfs)\b")
_COMMENT = re.compile(rb"(?<!\S)#.*")


class Known(NamedTuple):
    """The snapshot that an earlier start of the same recipe restored or stored."""

    id: str
    is_container: bool


def start(
    settings: Settings,
    recipe: Recipe,
    trace_path: str | None,
    on_ready: Callable[[Running], None] | None,
) -> Running:
    with started(settings, recipe, plan_of(recipe, settings, trace_path)) as (running, launched):
        if on_ready:
            on_ready(running)
        if not recipe.detach:
            running["status"] = launched.wait()
    return running


def plan_of(recipe: Recipe, settings: Settings, trace_path: str | None) -> Plan:
    """Return what a restore and a cold start have in common, or raise if neither is allowed."""
    require_root("starting a replica")
    require_trust(settings, recipe.ref)
    with explained():
        inherited = recipe._replace(signing_key=settings.signing_key).inherited_env()
    return Plan(
        ref=str(recipe.ref),
        cwd=working_directory(),
        inherited_env=inherited,
        detach=recipe.detach,
        netns=recipe.netns,
        gpus=recipe.gpus or None,
        user=recipe.user,
        workdir=recipe.workdir,
        memory=recipe.memory,
        cpus=recipe.cpus,
        env=dict(recipe.env),
        ready=None if recipe.ready == APP else recipe.ready,
        ready_timeout=recipe.ready_timeout,
        is_served=recipe.served,
        trace=trace_path,
    )


@contextmanager
def started(
    settings: Settings, recipe: Recipe, plan: Plan, known: Known | None = None
) -> Iterator[tuple[Running, Launched]]:
    """Start a replica. Leaving the block stops it, unless it is detached.

    A `known` snapshot is restored without a look at the ref or the code, which may have moved on.
    """
    began, lookup, snapshot, reason = time.monotonic(), 0.0, known.id if known else None, None
    with ExitStack() as stack:
        if not (launched := _restore_known(settings, plan, recipe, known) if known else None):
            with explained():
                recipe = recipe._replace(exclude=settings.exclude, signing_key=settings.signing_key)
                recipe, found = _find(settings, recipe)
            lookup = time.monotonic() - began
            plan = replace(plan, volumes=list(recipe.volumes))
            launched, found = _restore(settings, plan, recipe, found)
            launched = launched or _start_cold(settings, plan, recipe, found, stack)
            snapshot, reason = found.snapshot, found.reason
        stack.enter_context(launched)
        running = Running(**launched.started, reason=reason, replaced=None)
        running["id"] = snapshot or launched.first_snapshot
        running["seconds"] = round(time.monotonic() - began, 4)
        running["phases"] = {"find": round(lookup, 4), **running["phases"]}
        yield running, launched


def _restore_known(settings: Settings, plan: Plan, recipe: Recipe, known: Known) -> Launched | None:
    """Return None if the snapshot will never restore here again.

    A usual start may run newer code, so it must not follow a passing failure, such as a hook's.
    """
    form = recipe.contained if known.is_container and recipe.contained else recipe
    source = f"{recipe.ref.name}@{known.id}"
    plan = replace(plan, source=source, volumes=list(form.volumes), recording="if missing")
    plan = replace(plan, cwd=os.curdir)  # The folder of the first start may be gone by now.
    try:
        return launch(settings, plan)
    except (UsageError, StoppedError, StoreError):
        raise
    except SnapfsError as error:
        if not (isinstance(error, CorruptError) or _is_lost(settings, Ref.parse(source))):
            raise
        log.warning("%s no longer restores, so %s is looked up again: %s", source, plan.ref, error)
        return None


def _is_lost(settings: Settings, pinned: Ref) -> bool:
    """Tell whether a snapshot has left the store, or this worker's system has been upgraded."""
    with Reader(settings) as reader:
        try:
            head = reader.repository.refs.head(reader.repository.refs.read(pinned))
        except NotFoundError:
            return True
        return fit.is_for_others(settings, Snapshot(reader, head), description.of(head))


def _find(settings: Settings, recipe: Recipe) -> tuple[Recipe, Found]:
    """Look the ref up, and return the form of the recipe that fits it: process or container."""
    served.refuse_own_folders(recipe, settings)
    try:
        found = find(settings, recipe)
    except NotFoundError as error:
        if recipe.host_refusal.error and not recipe.rootfs and not _is_container(settings, recipe):
            _refuse_host(recipe, str(error))
        raise
    if not found.rootfs:
        _refuse_host(recipe, found.reason)
    if found.rootfs and recipe.contained:
        recipe = recipe.contained._replace(signing_key=recipe.signing_key)
        served.refuse_own_folders(recipe, settings)
        if recipe.ref.id:  # Only this form has the volumes, which a pinned id is checked against.
            found = find(settings, recipe)
    return recipe, found


def _refuse_host(recipe: Recipe, lookup: str | None) -> None:
    """Raise if the recipe needs a container. What the lookup found may show a misspelt tag."""
    if (refusal := recipe.host_refusal).error:
        replace(refusal, error="\n".join(filter(None, (refusal.error, lookup)))).check()


def _is_container(settings: Settings, recipe: Recipe) -> bool:
    with Reader(settings) as reader, suppress(NotFoundError):
        return names.rootfs_of(reader.head(reader.repository.refs.read(recipe.ref))) is not None
    return False


def _restore(
    settings: Settings, plan: Plan, recipe: Recipe, found: Found
) -> tuple[Launched | None, Found]:
    """Restore the snapshot that was found, or else one that was kept for another system."""
    plan = replace(plan, recording="if missing" if found.is_writable else "off")
    kind = SnapfsError
    while found.snapshot:
        try:
            launched = launch(settings, replace(plan, source=f"{recipe.ref.name}@{found.snapshot}"))
        except (UsageError, StoppedError):
            raise
        except SnapfsError as error:
            kind = kind if found.tried else type(error)
            found = find_another(
                settings, recipe, found.failed(error, f"the restore failed: {error}")
            )
            continue
        failures.note_passed_over(settings, found.key, found.tried)
        if found.fingerprint and (stored := found.fingerprint.variables) is not None:
            given = {*plan.env, *recipe.default_env, *recipe.setup_env, AWAITS_READY}
            variables.warn_of_ignored(stored, plan.inherited_env, given)
        return launched, found._replace(reason=None)
    if found.tried and not recipe.may_start_cold(found.rootfs):
        raise recipe.refusal(found.reason or "", kind)
    return None, found


def _start_cold(
    settings: Settings, plan: Plan, recipe: Recipe, found: Found, stack: ExitStack
) -> Launched:
    """Launch a cold start. `stack` gets what must last for as long as the caller follows it."""
    log.log(
        logging.WARNING if found.is_surprise else logging.INFO, "starting cold: %s", found.reason
    )
    # The launch checks this too, but the settings for a scratch store name no keys.
    refuse_shared(settings, (volume.source for volume in plan.volumes))
    if found.store != settings.store:
        settings = settings.for_scratch_store(found.store)
    plan = replace(plan, command=[*recipe.command])
    if found.rootfs:
        source = f"{recipe.ref.name}@{found.rootfs}"
        plan = replace(
            plan, source=source, runtime=recipe.runtime or "runc", seccomp=recipe.profile
        )
        if recipe.served:
            plan = replace(plan, added_files=served.server_files())
        if recipe.ref.id:  # The pinned memory is not what runs, so its id must not be shown.
            plan = replace(plan, ref=source)

    is_required = bool(recipe.ready or recipe.served)
    texts = [] if is_required else list(_texts(recipe, found))
    is_awaited = is_required or any(map(_READY_CALL.search, texts))
    if recipe.env and not is_awaited:
        # No hook will pass these values on later, so the workload gets them now. A snapshot would
        # then hold them, so none is taken.
        log.info("with --env, only --ready makes a snapshot of this command.")
        values = {**recipe.setup_env, **recipe.env}
        return launch(settings, replace(plan, env=values, start_env=values))

    from snapfs.warm import cold  # It is slow to load, and a restore doesn't need it.

    ref = names.for_key(recipe.ref, found.key) if found.rootfs else recipe.ref
    first = FirstSnapshot(ref=str(ref), is_required=is_required, is_awaited=is_awaited)
    plan = replace(plan, first_snapshot=first, start_env=_start_env(plan, recipe, found))
    request = cold.ColdLaunch(settings=settings, plan=plan, ref=recipe.ref, found=found)
    # The filter can make a job run twice, so a mere mention of `app.ready` is not enough for it.
    if (is_required or _calls_ready(texts)) and _may_filter(recipe, found):
        from snapfs.warm import filtered

        return filtered.launch_cold(request, stack)
    return launch_with(cold.supervise, request)


def _may_filter(recipe: Recipe, found: Found) -> bool:
    """Tell whether CRIU is to dump this start, and the user allows the filter that helps it."""
    return not (recipe.is_unconfined or found.unstorable or recipe.runtime == "runsc")


def _start_env(plan: Plan, recipe: Recipe, found: Found) -> dict[str, str]:
    caches = {} if found.rootfs else COMPILER_CACHES
    unset = {name: path for name, path in caches.items() if name not in plan.inherited_env}
    return {**unset, **recipe.default_env, **recipe.setup_env, AWAITS_READY: "1"}


def _calls_ready(texts: list[bytes]) -> bool:
    """Tell whether one of the texts imports snapfs and has `app.ready`, outside its comments."""
    codes = (_COMMENT.sub(b"", text) for text in texts)
    return any(_READY_CALL.search(code) and _IMPORT.search(code) for code in codes)


def _texts(recipe: Recipe, found: Found) -> Iterator[bytes]:
    """Yield each word of the command, or the text of the script on the host that it names."""
    for word in recipe.command:
        text = word.encode(errors="surrogateescape")
        if not found.rootfs and os.path.isfile(path := os.path.join(recipe.workdir or "", word)):
            with suppress(OSError), open(path, "rb") as script:
                if (start := script.read(2)) == b"#!" or word.endswith(".py"):
                    text = start + script.read(MAX_SCRIPT_SIZE)
        yield text
