"""Operations that start a workload cold once, and restore it from then on: run and serve."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

from snapfs.api.base import StrPath, Verbs, checked_variables, optional_path
from snapfs.api.replicas import parse_volumes, seconds
from snapfs.errors import SnapfsError, UsageError
from snapfs.restore.defaults import READY_TIMEOUT
from snapfs.results import Running

if TYPE_CHECKING:
    from snapfs.format.ref import Ref
    from snapfs.services.options import Port, ServiceOptions
    from snapfs.warm.recipe import Recipe

# `snapfs restore` starts a server on this port if it was snapshotted behind a socket from systemd.
DEFAULT_PORT = 8000
# This limit fits a batch of base64-encoded images, and a few such requests still fit in memory.
MAX_BODY = 32 << 20
# The limit for a seccomp profile. Docker's default one is about a hundredth of this.
MAX_PROFILE_SIZE = 1 << 20


class WarmVerbs(Verbs):
    def run(
        self,
        ref: str,
        command: Sequence[StrPath] = (),
        *,
        rootfs: StrPath | None = None,
        runtime: str | None = None,
        volumes: Sequence[str] = (),
        gpus: str | None = None,
        ready: str | None = None,
        ready_timeout: float = READY_TIMEOUT,
        detach: bool = False,
        netns: StrPath | None = None,
        env: Mapping[str, str] | None = None,
        setup_env: Mapping[str, str] | None = None,
        clean_env: bool = False,
        restore_only: bool = False,
        trace: StrPath | None = None,
        on_ready: Callable[[Running], None] | None = None,
        seccomp: StrPath | None = None,
        user: str | None = None,
        workdir: StrPath | None = None,
        memory: int | None = None,
        cpus: float | None = None,
        publish: Sequence[str] = (),
        name: str | None = None,
        idle: float | None = None,
        replicas: int = 1,
        restart: str | None = None,
        sockets: Sequence[int] = (),
    ) -> Running:
        """Restore the snapshot of this command that fits this worker, or start it cold.

        A cold start is snapshotted once `ready` passes or the program calls `app.ready()`. The
        workload runs as a container if `ref` has a root filesystem or `rootfs` gives one. Without
        `detach` this returns when the workload has ended, with its `status`.

        With `clean_env`, a process on the host inherits only a few harmless variables. With
        `restore_only`, this raises an error instead of starting cold, and never moves a ref. If
        `ref` is pinned to an id, a process on the host is never started cold either.

        A cold start that is to be snapshotted is refused io_uring and MPTCP, and is repeated
        without that filter if it fails before snapfs has seen it ready. `seccomp` is "unconfined"
        for no filter, or the path of a profile in Docker's format for a container.

        Any of `publish`, `name`, `idle`, `replicas` and `restart` makes it a service, whose id is
        then the result's `replica`. Each of `publish` is "[HOST:]PORT:PORT", `idle` is in seconds,
        and `restart` is "on-failure". `sockets` are descriptors that already listen on those ports.
        """
        from snapfs.format.ref import Ref
        from snapfs.warm.confinement import confined
        from snapfs.warm.recipe import APP, Recipe

        if isinstance(command, str | bytes):
            raise UsageError("the command is a list of arguments, not one string.")
        words = list(map(os.fsdecode, command))
        if any("\0" in word for word in words):
            raise UsageError("the command holds a NUL character.")
        if runtime not in (None, "runc", "runsc"):
            raise UsageError(f"there is no runtime {runtime!r}. Choose runc or runsc.")
        if ready is not None and ready.strip().lower() == APP:
            ready = APP
            if runtime == "runsc":
                raise UsageError("gVisor hides app.ready() from snapfs. Give --ready a check.")
        elif ready is not None:
            _check_ready(ready)
        options = _service_options(bool(publish), name, idle, replicas, restart)
        ports = _published(publish, options, netns) if options else []
        if ports and ready is None:
            ready = f"tcp:{ports[0].inner}"
        parsed = Ref.parse(ref)
        recipe = Recipe(
            parsed,
            words,
            ready=ready,
            ready_timeout=seconds("ready_timeout", ready_timeout, READY_TIMEOUT),
            env=checked_variables(env),
            setup_env=checked_variables(setup_env),
            rootfs=_rootfs(rootfs, parsed),
            runtime=runtime,
            volumes=parse_volumes(volumes),
            gpus=gpus,
            netns=optional_path(netns),
            detach=bool(detach),
            clean_env=clean_env,
            restore_only=restore_only,
        )
        recipe = confined(recipe, user=user, workdir=workdir, memory=memory, cpus=cpus)
        recipe = _with_seccomp(recipe, seccomp)
        return self._start(recipe, options, ports, sockets if ports else (), trace, on_ready)

    def serve(
        self,
        ref: str,
        target: str,
        *,
        port: int | None = None,
        host: str = "127.0.0.1",
        max_body: int = MAX_BODY,
        ready_timeout: float = READY_TIMEOUT,
        detach: bool = False,
        netns: StrPath | None = None,
        env: Mapping[str, str] | None = None,
        setup_env: Mapping[str, str] | None = None,
        clean_env: bool = False,
        restore_only: bool = False,
        trace: StrPath | None = None,
        on_ready: Callable[[Running], None] | None = None,
        rootfs: StrPath | None = None,
        volumes: Sequence[str] = (),
        gpus: str | None = None,
        seccomp: StrPath | None = None,
        user: str | None = None,
        memory: int | None = None,
        cpus: float | None = None,
        name: str | None = None,
        idle: float | None = None,
        replicas: int = 1,
        restart: str | None = None,
        sockets: Sequence[int] = (),
    ) -> Running:
        """Serve the class or the ASGI app `FILE.py:NAME` over HTTP, from its snapshot if one fits.

        With `detach` this returns once the port answers and the snapshot is stored. `clean_env`,
        `restore_only`, `seccomp`, a pinned ref and the options of a service work as for `run`.
        `sockets` take the place of `port`.

        If `ref` has a root filesystem or `rootfs` gives one, the server runs in a container, on
        the image's own Python. FILE.py is then the host's if it exists there, and else the image's.
        """
        from snapfs.format.ref import Ref
        from snapfs.warm.confinement import confined
        from snapfs.warm.recipe import Recipe
        from snapfs.warm.served import with_server

        parsed = Ref.parse(ref)
        path, _, attribute = target.rpartition(":")
        if not path.lower().endswith(".py") or "\0" in path or not attribute.isidentifier():
            raise UsageError(f"{target[:200]!r} is not FILE.py:NAME, such as model.py:Model.")
        if port is None and not sockets:
            raise UsageError("`serve` needs --port, or a socket from systemd.")
        port = DEFAULT_PORT if port is None else port
        if not 0 < port < 65_536 or max_body < 0:
            raise UsageError("--port is from 1 to 65535, and --max-body is a size such as 32M.")
        host = host.strip("[]")
        options = _service_options(bool(sockets), name, idle, replicas, restart)
        if netns is None and not options:
            _check_port(host, port)
        address = {"SNAPFS_HOST": host, "SNAPFS_PORT": str(port), "SNAPFS_MAX_BODY": str(max_body)}
        recipe = Recipe(
            parsed,
            (),
            ready_timeout=seconds("ready_timeout", ready_timeout, READY_TIMEOUT),
            env=checked_variables({**(env or {}), **address}),
            setup_env=checked_variables(setup_env),
            default_env=address,
            rootfs=_rootfs(rootfs, parsed),
            volumes=parse_volumes(volumes),
            gpus=gpus,
            netns=optional_path(netns),
            detach=bool(detach),
            clean_env=clean_env,
            restore_only=restore_only,
            served=True,
        )
        recipe = confined(recipe, user=user, workdir=None, memory=memory, cpus=cpus)
        recipe = with_server(_with_seccomp(recipe, seccomp), path, attribute)
        return self._start(recipe, options, [(host, port, 0)], sockets, trace, on_ready)

    def _start(
        self,
        recipe: "Recipe",
        options: "ServiceOptions | None",
        ports: Sequence[tuple[str, int, int]],
        sockets: Sequence[int],
        trace: StrPath | None,
        on_ready: Callable[[Running], None] | None,
    ) -> Running:
        settings, trace_path = self._settings, optional_path(trace)
        if not options:
            from snapfs.warm.start import start

            return start(settings, recipe, trace_path, on_ready)
        from snapfs.services import launch
        from snapfs.services.options import Port

        listened = [Port(*port) for port in ports]
        return launch.start(settings, recipe, options, listened, sockets, trace_path, on_ready)


def _service_options(
    has_ports: bool, name: str | None, idle: float | None, replicas: int, restart: str | None
) -> "ServiceOptions | None":
    """Return None for a lone replica, which needs no service."""
    if not has_ports and (name, idle, replicas) == (None, None, 1) and restart in (None, "no"):
        return None
    from snapfs.services import options

    return options.check(name, idle, replicas, restart)


def _published(
    publish: Sequence[str], options: "ServiceOptions", netns: StrPath | None
) -> "list[Port]":
    from snapfs.services.options import parse_publish

    if isinstance(publish, str):
        raise UsageError("publish is a list of [HOST:]PORT:PORT, not one string.")
    if options.idle and not publish:
        raise UsageError("--idle needs --publish, since only a port that snapfs holds can wake it.")
    if publish and netns is not None:
        raise UsageError("--publish gives each replica a network of its own. Leave out --netns.")
    return list(map(parse_publish, publish))


def _rootfs(rootfs: StrPath | None, name: "Ref") -> str | None:
    if rootfs is not None and not os.fspath(rootfs):
        raise UsageError("--rootfs is empty. Give a directory, a tar file or an image.")
    if name.id and rootfs is not None:
        raise UsageError(f"an id fixes the root filesystem. With --rootfs, use {name.name}.")
    return optional_path(rootfs)


def _with_seccomp(recipe: "Recipe", choice: StrPath | None) -> "Recipe":
    from snapfs.protocol import Outcome
    from snapfs.warm.recipe import UNCONFINED

    if choice is None or choice == UNCONFINED:
        return recipe._replace(is_unconfined=choice is not None)
    from snapfs.restore.runtimes.container import profile, spec

    if recipe.runtime == "runsc":
        raise UsageError("gVisor takes no seccomp profile. Leave it out, or use --runtime runc.")
    path, worker = os.fsdecode(choice), os.uname()
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_PROFILE_SIZE + 1)
        if len(data) > MAX_PROFILE_SIZE:
            raise ValueError(f"It is over the limit of {MAX_PROFILE_SIZE >> 20} MiB")
        resolved = profile.to_oci(data, spec.CAPABILITIES, worker.machine, worker.release)
    except (OSError, ValueError) as error:
        raise UsageError(
            f"can't use the seccomp profile {path[:200]!r}: {getattr(error, 'strerror', error)}. "
            f"--seccomp takes a JSON file in Docker's format, or the word {UNCONFINED}."
        ) from None
    refusal = UsageError(
        f"a seccomp profile is for a container, and {recipe.ref} has no root filesystem here. "
        "Give --rootfs, or leave out --seccomp."
    )
    return recipe._replace(profile=resolved, host_refusal=Outcome.of(refusal))


def _check_ready(text: str) -> None:
    from snapfs.restore import ready
    from snapfs.restore.errors import RestoreError

    try:
        ready.parse(text)
    except RestoreError as error:
        raise UsageError(f"{error} A program that calls app.ready() takes `app`.") from None


def _check_port(host: str, port: int) -> None:
    """Fail early if the port is taken, rather than after a failed restore and a cold start."""
    import socket

    try:
        with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as trial:
            trial.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            trial.bind((host, port))
    except (OSError, TypeError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        raise SnapfsError(
            f"can't listen on {host}:{port}: {cause}. Choose another --port or --host. "
            "`snapfs ps` shows the ports that snapfs holds."
        ) from None
