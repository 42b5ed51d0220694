"""The runtime for plain processes: CRIU alone, on the worker's own filesystem."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from snapfs.restore.criu import causes, images, lsm, streams
from snapfs.restore.criu import program as criu
from snapfs.restore.description import ProcessDump
from snapfs.restore.dump import Dump
from snapfs.restore.errors import RestoreError
from snapfs.restore.linux import seccomp
from snapfs.restore.replica import Replica
from snapfs.restore.runtime import Runtime
from snapfs.restore.runtimes import hostfiles, locks, sessions, shm, sockets, strays, sysv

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

    def start(self, replica: Replica) -> int:
        plan, output = replica.plan, replica.output
        if not (command := plan.command):
            raise RestoreError("there is no command to run. Give one after --.")
        # `--env TOKEN` copies its value from the caller's environment. Such a variable is not
        # inherited as well, because its value would then end up in the snapshot.
        inherited = {k: v for k, v in plan.inherited_env.items() if plan.env.get(k) != v}
        try:
            replica.child = replica.inside.spawn(
                command,
                own_ipc=sysv.is_private(),
                env=inherited | plan.start_env,
                stdin=output.stdin,
                stdout=output.stdout,
                stderr=output.stderr,
                preexec_fn=seccomp.installer() if plan.is_filtered else None,
            )
        except OSError as error:
            raise RestoreError(f"can't run {command[0]}: {error.strerror}.") from error
        return replica.child.pid

    @contextmanager
    def preparing_restore(self, replica: Replica) -> Iterator[None]:
        if replica.plan.volumes or replica.plan.gpus:
            raise RestoreError("this snapshot is no container. Leave out --volume and --gpus.")
        criu.find()  # If CRIU is missing, the start fails before anything is downloaded.
        process = replica.description.process or ProcessDump()
        yield
        with replica.phase("images"):
            self._files = images.files(replica.images)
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
            child = replica.inside.spawn(command, stdout=errors, stderr=errors, pass_fds=pipes)
            if replica.wait(child, "CRIU"):
                raise criu.failure("restore the workload", log, replica.logs)
        with open(pidfile, "rb") as file:
            return replica.inside.host_pid(int(file.read()))

    @contextmanager
    def dump(self, dump: Dump) -> Iterator[None]:
        from snapfs.restore.runtimes import obstacles, watches  # A restore doesn't need them.

        version = criu.check_version()
        for cause, fix in sessions.obstacles(dump.pid):
            raise RestoreError(f"{cause}. {fix}")
        obstacles.refuse_namespaces(dump.pid)
        sessions.warn_if_stopped(dump.pid)
        strays.check_process(dump, frozen=False)
        log = os.path.join(dump.folder, "dump.log")
        command = [
            *(criu.find(), "dump", *criu.COMMON_FLAGS, *_DUMP_FLAGS),
            *("--tree", str(dump.inside.inner_pid(dump.pid))),
            *("--images-dir", dump.images, "--work-dir", dump.folder),
            *("--action-script", criu.hold_script(dump.folder)),
            *(["--leave-running"] if dump.leave_running else []),
        ]
        for _ in range(criu.TRIES):
            watches.write_paths(dump)
            is_shared, flags = sysv.uses_hosts_memory(dump), sockets.dump_flags(dump)
            with criu.holding(dump.inside, [*command, *flags], log, "CRIU", (), is_shared) as held:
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
