"""The runtime for plain processes: CRIU alone, on the worker's own filesystem."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from snapfs.restore.criu import causes, images, lsm, streams
from snapfs.restore.criu import program as criu
from snapfs.restore.description import ProcessDump
from snapfs.restore.dump import Dump
from snapfs.restore.errors import OptionError, RestoreError
from snapfs.restore.linux import seccomp
from snapfs.restore.plan import Plan
from snapfs.restore.replica import Replica
from snapfs.restore.runtime import Runtime
from snapfs.restore.runtimes import (
    cgroupfiles,
    hostfiles,
    locks,
    sessions,
    shm,
    sockets,
    strays,
    sysv,
)

if TYPE_CHECKING:
    from snapfs.restore.linux.users import Account

_DUMP_FLAGS = (
    "--skip-in-flight",  # Ignore connections that have not been accepted yet.
    "--network-lock=skip",  # No connection is ever restored, so none needs a firewall rule.
    "--link-remap",  # Dump open files whose name was unlinked, as with named semaphores.
    # An open file that was deleted must be copied into the dump, even if it is large.
    "--ghost-limit=4095M",
)


class ProcessRuntime(Runtime):
    name = "criu"

    def __init__(self) -> None:
        self._files: list[images.OpenFile] = []  # The files that the dumped workload had open.
        self._account: Account | None = None  # What --user names.
        self._own_variables: dict[str, str] = {}  # Those that follow from --user and --workdir.

    def start(self, replica: Replica) -> int:
        plan, output = replica.plan, replica.output
        if not (command := plan.command):
            raise RestoreError("there is no command to run. Give one after --.")
        self._resolve(plan)
        # `--env TOKEN` copies its value from the caller's environment. Such a variable is not
        # inherited as well, because its value would then end up in the snapshot.
        inherited = {k: v for k, v in plan.inherited_env.items() if plan.env.get(k) != v}
        try:
            replica.child = replica.inside.spawn(
                command,
                own_ipc=sysv.is_private(),
                env=inherited | self._own_variables | plan.start_env,
                cwd=plan.workdir,
                stdin=output.stdin,
                stdout=output.stdout,
                stderr=output.stderr,
                preexec_fn=self._preparation(replica),
            )
        except OSError as error:
            message = f"can't run {command[0]}: {error.strerror}."
            if plan.user and isinstance(error, PermissionError):
                real = os.path.realpath(command[0]) if "/" in command[0] else "it"
                message += f" The user {plan.user} needs access to {real}, and every folder above."
            raise RestoreError(message) from error
        return replica.child.pid

    def _resolve(self, plan: Plan) -> None:
        """Look up --user and --workdir."""
        if plan.user:
            from snapfs.restore.linux import users  # A start without --user doesn't need it.

            self._account = users.on_worker(plan.user)
            self._own_variables |= self._account.variables()
        if plan.workdir:
            if not os.path.isdir(plan.workdir):
                raise OptionError(
                    f"--workdir names {plan.workdir}, which is not a folder on this worker. "
                    "Create it, or correct the path."
                )
            self._own_variables["PWD"] = os.path.abspath(plan.workdir)

    def _preparation(self, replica: Replica) -> Callable[[], None] | None:
        """Return what the workload's process must do before it runs the command, if anything."""
        actions = [
            *([replica.limits.join] if replica.limits else []),
            *([seccomp.installer()] if replica.plan.is_filtered else []),
            *([self._account.assume] if self._account else []),  # The others need root.
        ]

        def prepare() -> None:
            for action in actions:
                action()

        return prepare if actions else None

    def probe(self, replica: Replica, command: Sequence[str]) -> Sequence[str]:
        """Run a check as the workload's user and in its directory, as a container's check runs."""
        plan = replica.plan
        if not self._own_variables:
            return command
        options = ["-C", plan.workdir] if plan.workdir else []
        command = ["env", *options, *map("=".join, self._own_variables.items()), *command]
        if not self._account:
            return command
        # That user can read the check's variables, so it gets none that the workload lacks.
        withheld = [f"--unset={k}" for k, v in os.environ.items() if plan.inherited_env.get(k) != v]
        # The user may own the directory, where an empty entry of PATH or LD_LIBRARY_PATH finds
        # code. So the check gives up root before it goes there.
        return ["env", *withheld, *self._account.launcher(), *command]

    @contextmanager
    def preparing_restore(self, replica: Replica) -> Iterator[None]:
        if replica.plan.volumes or replica.plan.gpus:
            raise RestoreError("this snapshot is no container. Leave out --volume and --gpus.")
        criu.find()  # If CRIU is missing, the start fails before anything is downloaded.
        process = replica.description.process or ProcessDump()
        self._resolve(replica.plan)
        if self._account and self._account.ids() != process.user:
            raise RestoreError(
                f"the user {replica.plan.user} has other ids or groups on this worker than in the "
                "snapshot. Give it the same ones on every worker, or give --user numbers."
            )
        yield
        with replica.phase("images"):
            self._files = cgroupfiles.reopen(replica, images.files(replica.images))
            streams.redirect(replica.images, self._files, replica.description)
            lsm.adapt(replica.images)
            shm.restore(replica, process.nodes or (), process.shared or ())

    def restore(self, replica: Replica) -> int:
        log, pidfile = (os.path.join(replica.work, name) for name in ("restore.log", "pid"))
        pipes = replica.output.stdin, replica.output.stdout, replica.output.stderr
        command = [
            *(criu.find(), "restore", *criu.COMMON_FLAGS, "--tcp-close", "--restore-detached"),
            *("--images-dir", replica.images, "--work-dir", replica.work, "--pidfile", pidfile),
            *(
                f"--inherit-fd=fd[{fd}]:{name}"
                for fd, name in zip(pipes, streams.NAMES, strict=True)
            ),
            *(["--lazy-pages"] if replica.pager else []),
        ]
        with (
            replica.phase("criu"),
            sockets.adapted(replica, self._files, _same),
            locks.watched(replica, self._files, _same),
            open(log, "ab") as errors,
        ):
            join = replica.limits.join if replica.limits else None
            child = replica.inside.spawn(
                command, stdout=errors, stderr=errors, pass_fds=pipes, preexec_fn=join
            )
            if replica.wait(child, "CRIU"):
                raise criu.failure("restore the workload", log, replica.logs)
        with open(pidfile, "rb") as file:
            return replica.inside.host_pid(int(file.read()))

    @contextmanager
    def dump(self, dump: Dump) -> Iterator[None]:
        from snapfs.restore.criu import realids  # A restore needs none of these.
        from snapfs.restore.runtimes import obstacles, watches

        version = criu.check_version()
        for cause, fix in sessions.obstacles(dump.pid):
            raise RestoreError(f"{cause}. {fix}")
        obstacles.refuse_namespaces(dump.pid)
        sessions.warn_if_stopped(dump.pid)
        strays.check_process(dump, frozen=False)
        log = os.path.join(dump.folder, "dump.log")
        ids = realids.needed_for(dump.pid)
        command = [
            *(criu.find(), "dump", *criu.COMMON_FLAGS, *_DUMP_FLAGS),
            *("--tree", str(dump.inside.inner_pid(dump.pid))),
            *("--images-dir", dump.images, "--work-dir", dump.folder),
            *("--action-script", criu.hold_script(dump.folder, ids)),
            *(["--leave-running"] if dump.leave_running else []),
        ]
        for _ in range(criu.TRIES):
            watches.write_paths(dump)
            is_shared, flags = sysv.uses_hosts_memory(dump), sockets.dump_flags(dump)
            dumping = [*command, *flags]
            with criu.holding(dump.inside, dumping, log, "CRIU", (), is_shared, ids) as held:
                if held:
                    if is_shared:
                        sysv.remove_foreign(dump)
                    sockets.detach(dump)
                    paths = hostfiles.used_paths(dump)
                    dump.description.process = ProcessDump(
                        criu=version,
                        last_pid=images.tree(dump.images).last_pid,
                        shared=shm.save(dump, paths),
                        nodes=shm.note_nodes(dump, paths),
                        user=self._account.ids() if self._account else None,
                    )
                    hostfiles.refuse_foreign_proc_files(dump, paths)
                    strays.check_process(dump, frozen=True)
                    yield
                    return
            # A dump made with --tcp-close can be restored only with that flag. So it is added only
            # once CRIU has found a connected TCP socket.
            if causes.matches(causes.TCP, criu.explanation(log)):
                command.append("--tcp-close")
            elif not criu.may_pass_next_time(log):
                break
            criu.empty(dump.images)
        raise obstacles.failure(dump, f"process {dump.pid}", log)


def _same(path: bytes) -> bytes:
    """Return where a path of the workload is in the replica's namespaces."""
    return path
