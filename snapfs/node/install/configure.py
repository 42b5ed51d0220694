"""Changing containerd's configuration: edit, let containerd check it, restart, or else undo it."""

import logging
import os
import shlex
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from snapfs.errors import SnapfsError
from snapfs.node.install import daemon, files, handler, records
from snapfs.node.install.daemon import RunningContainerd
from snapfs.node.install.handler import HandlerPaths, Table
from snapfs.node.install.values import ContainerdValues

log = logging.getLogger(__name__)

_BY_HAND = "Or set containerd.configure to false, and add the handler by hand."


class RestartError(SnapfsError):
    """containerd didn't come back as it should, and its old configuration was put back."""


class Configuration:
    def __init__(self, running: RunningContainerd, values: ContainerdValues, file: Path) -> None:
        """`file` is containerd's own file, or one that it imports."""
        self._running, self._values, self._file = running, values, file

    def add_handler(self, paths: HandlerPaths) -> None:
        before, old = self._running.dump(), _read(self._file)
        try:
            version = max(2, handler.parse(_read(self._running.config)).get("version", 0))
            new = handler.add(old, before, self._values.inherit, paths, version)
        except SnapfsError as error:
            raise SnapfsError(
                f"can't add the handler to {self._file}: {error} {_BY_HAND}"
            ) from None
        if handler.parse(new) != handler.parse(old):
            self._change(new, before, lambda after: self._check(before, after), wanted=True)
            log.info("added the handler to %s, and restarted containerd", self._file)

    def remove_handler(self) -> None:
        old = _read(self._file)
        if (new := handler.remove(old)) != old:
            self._change(new, self._running.dump(), lambda _: None, wanted=False)
            log.info("took the handler out of %s, and restarted containerd", self._file)

    def _change(
        self, new: str, before: Table, check: Callable[[Table], None], wanted: bool
    ) -> None:
        self._require_loaded(before)
        with _uninterrupted():
            try:
                with _undone_on_failure(self._file):
                    if new:
                        files.write(self._file, new.encode(), 0o644)
                    else:
                        self._file.unlink()
                    check(self._running.dump())
                    self._restart(wanted)
            except RestartError as error:
                try:
                    self._restart(wanted=None)
                    outcome = "containerd runs."
                except RestartError as again:
                    outcome = f"another restart failed too: {again}"
                raise RestartError(f"{error} {self._file} is as it was, and {outcome}") from None

    def _require_loaded(self, dump: Table) -> None:
        """A restart can be undone only by going back to files that containerd has started with."""
        if name := self._running.changed_file(self._values.socket, dump):
            raise SnapfsError(
                f"{name} has changed since containerd started, so a restart might leave "
                "containerd down. Check that file, and restart containerd yourself once."
            )

    def _check(self, before: Table, after: Table) -> None:
        switches = handler.lookup(after, handler.images_key(after["version"]))
        if handler.NAME not in handler.runtimes(after) or any(map(switches.get, handler.SWITCHES)):
            raise SnapfsError(
                f"an edit of {self._file} has no effect, because {self._running.config} doesn't "
                "import it or a later import overrides it. Set the value containerd.file to the "
                f"last file that has settings of the CRI plugin. {_BY_HAND}"
            )
        if others := handler.other_changes(before, after):
            raise SnapfsError(
                f"adding the handler to {self._file} would also change {others[0]}. Set the value "
                f"containerd.file to the file that has that setting. {_BY_HAND}"
            )

    def _restart(self, wanted: bool | None) -> None:
        """Restart containerd, and wait until it answers, with the handler or without it."""
        values = self._values
        command = shlex.join(values.restart)
        deadline = time.monotonic() + values.restart_seconds
        if cause := _failure(values.restart, values.restart_seconds):
            raise RestartError(f"`{command}` failed: {cause}. Check the value containerd.restart.")
        while True:
            try:
                if wanted in (handler.NAME in records.handlers(values.socket), None):
                    return
                cause = (
                    f"containerd {'lacks' if wanted else 'still has'} the handler. Either the "
                    "command doesn't restart it, or something writes its configuration anew."
                )
            except SnapfsError as error:
                cause = f"{str(error).rstrip('.')}. Look at containerd's log."
            if time.monotonic() > deadline:
                raise RestartError(f"{values.restart_seconds:g} s after `{command}`, {cause}")
            time.sleep(0.1)


@contextmanager
def _uninterrupted() -> Iterator[None]:
    """A pod that is being deleted must not leave containerd stopped, or with an unchecked file."""
    pending: list[int] = []
    stop = signal.signal(signal.SIGTERM, lambda number, _: pending.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, stop)
        if pending:
            signal.raise_signal(signal.SIGTERM)


@contextmanager
def _undone_on_failure(file: Path) -> Iterator[None]:
    old = (file.read_bytes(), file.stat()) if file.exists() else None
    try:
        yield
    except BaseException:
        if old:
            files.write(file, old[0], old[1].st_mode)
            os.utime(file, ns=(old[1].st_atime_ns, old[1].st_mtime_ns))
        else:
            file.unlink(missing_ok=True)
        raise


def _failure(command: list[str], seconds: float) -> str:
    """Run a command, and return the cause of its failure, if it fails."""
    # This is not a pipe, because a daemon that the command starts would keep a pipe open.
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        try:
            status = subprocess.run(
                command,
                env={"PATH": daemon.DEFAULT_PATH},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                timeout=seconds,
            ).returncode
        except (OSError, subprocess.TimeoutExpired) as error:
            return str(error)
        output.seek(0)
        last = output.read().strip().rpartition("\n")[2].rstrip(".")
    return (last or f"exit status {status}") if status else ""


def _read(file: Path) -> str:
    try:
        return file.read_bytes().decode()
    except FileNotFoundError:
        return ""
    except UnicodeDecodeError:
        raise SnapfsError(f"{file} is not UTF-8, so containerd can't load it either.") from None
