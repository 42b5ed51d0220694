"""Finding the snapshot that fits a recipe on this worker, or the reason why there is none."""

import os
import time
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING, NamedTuple

from snapfs.errors import (
    CorruptError,
    NotFoundError,
    SnapfsError,
    StoreError,
    UnsupportedError,
    UntrustedError,
    UsageError,
    WrongKeyError,
)
from snapfs.format import description, keys
from snapfs.format.head import Head
from snapfs.format.ref import Ref
from snapfs.reader import Reader, Snapshot
from snapfs.replicas.trust import warning_of_plain_http
from snapfs.restore.description import Fingerprint
from snapfs.settings import MOVES_NO_REF, Settings
from snapfs.warm import failures, fit, names
from snapfs.warm.fingerprint.code import identify
from snapfs.warm.recipe import Recipe
from snapfs.warm.rootfs import RefRootfs

if TYPE_CHECKING:
    from snapfs.oci import RootfsSource

_OR_ON_THE_HOST = ", or to run a program on the host, only its command after --."


class Found(NamedTuple):
    key: str  # From `Recipe.key`: a hash of the kind of worker, the command and its settings.
    store: str  # The store that holds `snapshot` and `rootfs`.
    rootfs: str | None  # The id of the snapshot from which a container starts cold.
    origin: str | None  # A value that changes whenever --rootfs does, from `RootfsSource.origin`.
    snapshot: str | None = None  # The id of the snapshot to restore.
    reason: str | None = None  # Why there is nothing to restore.
    is_surprise: bool = True  # Whether to warn. It is False if no snapshot was ever made.
    unstorable: str | None = None  # Why a new snapshot can't be stored.
    damaged: str | None = None  # The id of a snapshot whose data failed its check.
    is_writable: bool = False  # Whether the store can be written, so a working set can be saved.

    # What the snapshot to restore notes: its `fit.system_of`, and its fingerprint.
    system: str | None = None
    fingerprint: Fingerprint | None = None
    tried: tuple[str, ...] = ()  # The ids of the snapshots that have failed to restore.
    # For each system that those came from, the causes that a new snapshot from it must note.
    failures: Mapping[str, Mapping[str, int]] = {}

    def failed(self, error: SnapfsError, reason: str) -> "Found":
        """Return a copy without `snapshot`, which couldn't be read or restored."""
        found = self._replace(snapshot=None, reason=self.reason or reason, is_surprise=True)
        if self.snapshot:
            found = found._replace(tried=(*self.tried, self.snapshot))
        if isinstance(error, CorruptError):
            return found._replace(damaged=self.snapshot)
        if not (self.system and self.fingerprint) or isinstance(error, StoreError):
            return found
        cause, earlier = failures.cause_of(reason), failures.recent(self.fingerprint.failures)
        if cause in earlier:
            return found._replace(unstorable=self.unstorable or failures.UNSTORABLE)
        causes = earlier | {cause: int(time.time())}
        return found._replace(failures={**self.failures, self.system: causes})

    def with_snapshot(self, snapshot: Snapshot) -> "Found":
        described = description.of(snapshot.head)
        return self._replace(
            snapshot=snapshot.id, system=fit.system_of(described), fingerprint=described.fingerprint
        )


def find(settings: Settings, recipe: Recipe) -> Found:
    with ExitStack() as stack:
        source = None
        if recipe.rootfs:
            from snapfs.oci import RootfsSource

            source = stack.enter_context(
                RootfsSource(recipe.rootfs, settings, own_folders(settings) + settings.key_files)
            )
        reader = stack.enter_context(Reader(settings))
        finder = _Finder(reader, recipe, source)
        try:
            with warning_of_plain_http(reader.repository, recipe.ref):
                newest = finder.open(recipe.ref)
        except (UsageError, WrongKeyError):  # Unlike an outage, these don't pass.
            raise
        except SnapfsError as error:
            # A pinned id can't fall back to a cold start, since only its head says what to run.
            if recipe.ref.id:
                raise
            if recipe.restore_only:
                raise recipe.refusal(str(error), type(error)) from error
            return finder.without_ref(error)
        return finder.with_ref(newest)


def find_another(settings: Settings, recipe: Recipe, found: Found) -> Found:
    """After a failed restore, look for a snapshot from another system, which may do better."""
    with Reader(settings) as reader, suppress(SnapfsError):
        if other := _Finder(reader, recipe, None).untried(found):
            return found.with_snapshot(other)
    return found


def own_folders(settings: Settings) -> list[str]:
    """Return snapfs's own folders, which a --rootfs must leave out as they keep changing."""
    return [settings.store, settings.cache, settings.state]


class _Finder:
    def __init__(self, reader: Reader, recipe: Recipe, source: "RootfsSource | None") -> None:
        self._reader, self._settings = reader, reader.settings
        self._recipe, self._ref, self._source = recipe, recipe.ref, source
        self._rootfs = RefRootfs(reader, recipe.ref, source)
        self._unstorable = None
        self._is_writable = reader.repository.is_writable
        if not self._is_writable:
            self._unstorable = f"the store {reader.repository.url} is read-only."
        elif self._ref.id:
            self._unstorable = "the ref is pinned to an id."
        elif not self._settings.may_move_refs:
            self._unstorable = MOVES_NO_REF

    def open(self, ref: Ref) -> Snapshot:
        snapshot = self._reader.open(ref, hot=False)
        description.of(snapshot.head)  # A damaged description fails here, like a damaged head.
        return snapshot

    def without_ref(self, error: SnapfsError) -> Found:
        if isinstance(error, UntrustedError):
            return self._with_refused_ref(error)
        known, was_container = self._rootfs.last_id, self._rootfs.was_container
        is_new = isinstance(error, NotFoundError) and not (was_container and self._has_vanished())
        if is_new:
            reason, rootfs = f"there is no snapshot of {self._ref} yet.", None
        else:
            reason, rootfs = str(error), known
            if not isinstance(error, CorruptError | UnsupportedError):
                self._unstorable = self._unstorable or f"{self._ref} could not be looked up."
        if self._source and not (rootfs and self._rootfs.must_use_last()):
            return self._cold(self._publish(), reason, is_new)
        if not (rootfs or is_new) and (was_container or self._needs_rootfs()):
            raise error
        if is_new and self._needs_rootfs():
            raise NotFoundError(f"{error} To make it, give --rootfs{self._or_on_host()}")
        found = self._settle_rootfs(rootfs)
        if is_new and was_container:
            reason, is_new = f"the container {self._ref} is no longer in the store.", False
        elif is_new and self._is_latest_a_container():
            raise NotFoundError(
                f"{error} To make it, give --rootfs. {self._ref.name} is a container, so a "
                "process on the host needs another name."
            )
        if not (rootfs or is_new):
            reason += self._on_host()
        return self._cold(found, reason, is_new)

    def _with_refused_ref(self, error: UntrustedError) -> Found:
        """Start cold as if the ref were missing, but only with code that the caller has named."""
        head = None
        with suppress(SnapfsError):  # The head may lie, so it can only prevent a start here.
            head = self._reader.head(self._reader.repository.refs.read(self._ref))
        if head:
            self._refuse_files(head)
        if self._source:
            return self._cold(self._publish(), str(error), is_new=False)
        if not head or names.rootfs_of(head) or self._rootfs.was_container or self._needs_rootfs():
            raise UntrustedError(
                f"{error} Its root filesystem isn't trusted either, so a cold start needs --rootfs."
            )
        return self._cold(self._settle_rootfs(None), f"{error}{self._on_host()}", is_new=False)

    def _on_host(self) -> str:
        """Return the warning for a cold start when it isn't known that the ref is no container."""
        if self._recipe.served:
            return ""
        return (
            " The command runs on the host, not in a container. "
            "To forbid that, give --runtime runc or --rootfs."
        )

    def _refuse_files(self, head: Head) -> None:
        if head.kind == "files":
            raise UsageError(
                f"{self._ref} holds plain files, which a snapshot would replace. Choose another "
                "ref, or to run a container from them, publish them with --rootfs."
            )

    def _is_latest_a_container(self) -> bool:
        """Tell whether a tag that is missing may be a slip, after which the host would run it."""
        with suppress(SnapfsError):
            if (latest := Ref(self._ref.name)) != self._ref:
                return bool(names.rootfs_of(self.open(latest).head))
        return False

    def _has_vanished(self) -> bool:
        """Return whether a directory store is gone altogether, as when its disk isn't mounted."""
        repository = self._reader.repository
        if not repository.is_local or self._source:
            return False
        return not os.path.isdir(f"{repository.url}/{keys.REFS}")

    def with_ref(self, newest: Snapshot) -> Found:
        self._refuse_files(newest.head)
        rootfs = names.rootfs_of(newest.head)
        is_current = self._rootfs.is_current(newest)
        if is_current:
            found = self._settle_rootfs(rootfs)
        else:
            found = self._compare(rootfs) if self._recipe.restore_only else self._publish()
        if self._ref.id and rootfs:
            self._require_pinned_volumes(newest)
        is_new, snapshot = False, None
        try:
            snapshot = self._candidate(newest, found.key)
            if snapshot is None:
                # A user who pins a container's snapshot expects a restore, and so gets a warning.
                is_new = not self._ref.id or newest.head.kind == "image"
                reason = self._why_none_fits(newest, found)
            else:
                reason = fit.misfit(self._settings, snapshot) or ""
                fitting = None if reason else snapshot
                if snapshot.id in (failed := failures.passed_over(self._settings, found.key)):
                    fitting = self._spare(found._replace(tried=failed)) or fitting
                if fitting := fitting or self._spare(found):
                    return found.with_snapshot(fitting)._replace(is_writable=self._is_writable)
        except SnapfsError as error:
            if not self._recipe.may_start_cold(found.rootfs):
                raise self._recipe.refusal(str(error), type(error)) from error
            reason = str(error)
            found = found._replace(snapshot=snapshot.id if snapshot else None).failed(error, reason)
        if not self._recipe.may_start_cold(found.rootfs):
            raise self._recipe.refusal(reason, NotFoundError)
        if self._source and is_current and not self._exists(rootfs):
            # The rootfs is published again, because `snapfs copy` transfers a snapshot without the
            # rootfs that it was started from.
            found = self._publish()
        return self._cold(found, reason, is_new)

    def _why_none_fits(self, newest: Snapshot, found: Found) -> str:
        """Explain why no snapshot fits. The key is a hash, so the exact difference is unknown."""
        if self._recipe.may_start_cold(found.rootfs):
            return f"{self._ref} has no snapshot for this command, user, rootfs and kind of worker."
        if found.rootfs != names.rootfs_of(newest.head):
            return f"--rootfs differs from the root filesystem of {self._ref}."
        if newest.head.kind == "image":
            return f"{self._ref} is an image, and has no snapshot for this command yet."
        if not names.fingerprint(newest.head):
            return f"{self._ref} was not made by `run` or `serve`, so its command is unknown."
        on_host = "program, working directory, variable such as PYTHONPATH, --clean-env"
        others = "runtime, volume, GPU" if found.rootfs else on_host
        return (
            f"{self._ref} was made with another command, {others}, --user, --workdir or "
            "--setup-env, or on another kind of worker."
        )

    def _require_pinned_volumes(self, pinned: Snapshot) -> None:
        """Refuse to start a pinned container if its volumes could make it run other code.

        A cold start uses the pinned rootfs, but would run whatever code the volumes hold now.
        """
        volumes, described = self._recipe.volumes, description.of(pinned.head)
        if not (volumes and described.container):
            return
        then, made = described.container.volumes, described.fingerprint
        if added := {now.target for now in volumes} - {old.target for old in then}:
            cause = f"{self._ref} had no volume at {min(added)}, where one could hide its code."
            raise self._recipe.refusal(cause, NotFoundError)
        if not made or made.code == identify({}):
            # The snapshot has no record of code that was loaded from a volume.
            return
        if not all(volume in volumes for volume in then):
            cause = f"{self._ref} loaded code from its volumes, and these are other volumes."
            raise self._recipe.refusal(cause, NotFoundError)
        if change := fit.changed_code(self._settings, pinned):
            raise self._recipe.refusal(change, NotFoundError)

    def _cold(self, found: Found, reason: str, is_new: bool) -> Found:
        return found._replace(reason=reason, is_surprise=not is_new)

    def _settle_rootfs(self, rootfs: str | None) -> Found:
        """Check that the recipe fits `rootfs`, which is None for the host, and remember it."""
        if not rootfs and self._needs_rootfs():
            raise NotFoundError(
                f"{self._ref} has no root filesystem to start a container from. Give --rootfs"
                + self._or_on_host()
            )
        key, origin = self._recipe.key(rootfs), self._rootfs.remember(rootfs)
        return Found(key, self._settings.store, rootfs, origin, unstorable=self._unstorable)

    def _or_on_host(self) -> str:
        return "." if self._recipe.served else _OR_ON_THE_HOST

    def _needs_rootfs(self) -> bool:
        recipe = self._recipe
        return bool(not recipe.command or recipe.runtime or recipe.volumes or recipe.gpus)

    def _publish(self) -> Found:
        """Publish --rootfs to the store, or if that fails to a spare one in the state folder."""
        if not self._unstorable:
            try:
                return self._settle_rootfs(self._rootfs.publish(self._settings))
            except StoreError as error:
                self._unstorable = str(error)
        spare = os.path.join(self._settings.state, "spare-store")
        rootfs = self._rootfs.publish(self._settings.for_scratch_store(spare))
        return Found(self._recipe.key(rootfs), spare, rootfs, None, unstorable=self._unstorable)

    def _compare(self, stored: str | None) -> Found:
        """Return what --rootfs leads to, without writing to the store."""
        rootfs = self._rootfs.compute_id()
        if rootfs == stored:
            return self._settle_rootfs(rootfs)
        return Found(self._recipe.key(rootfs), self._settings.store, rootfs, None)

    def _candidate(self, newest: Snapshot, key: str) -> Snapshot | None:
        if names.has_key(newest.head, key):
            return newest
        if self._ref.id:
            return None
        try:
            other = self.open(names.for_key(self._ref, key))
        except UntrustedError:
            raise  # It is the reason for the cold start.
        except NotFoundError:
            return None
        return other if names.has_key(other.head, key) else None

    def untried(self, found: Found) -> Snapshot | None:
        """Return any snapshot that fits. The newest may have been passed over for a spare."""
        if self._ref.id:
            return None
        first = self._candidate(self.open(self._ref), found.key)
        return first if first and self._is_worth_trying(first, found) else self._spare(found)

    def _is_worth_trying(self, snapshot: Snapshot, found: Found) -> bool:
        is_open = snapshot.id not in found.tried and names.has_key(snapshot.head, found.key)
        return is_open and not fit.misfit(self._settings, snapshot)

    def _spare(self, found: Found) -> Snapshot | None:
        """Return a snapshot that was kept for other systems, fits here, and hasn't been tried."""
        for tag in () if self._ref.id else names.spares(self._ref, found.key):
            try:
                if self._is_worth_trying(other := self.open(tag), found):
                    return other
            except (CorruptError, UnsupportedError, UntrustedError):
                continue
            except SnapfsError:  # The tags are used in order, so none follows a missing one.
                break
        return None

    def _exists(self, id: str | None) -> bool:
        with suppress(SnapfsError):
            return bool(self.open(self._ref._replace(id=id)))
        return False
