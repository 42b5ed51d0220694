"""The operation that runs a command inside a replica: exec."""

import os
from collections.abc import Mapping, Sequence
from typing import TypedDict

from snapfs.api.base import StrPath, Verbs, checked_variables, optional_path
from snapfs.errors import UsageError


class Executed(TypedDict):
    replica: str
    status: int  # As a shell gives it: 126 if the command can't be run, and 127 if it is missing.


class ExecuteVerbs(Verbs):
    def exec(
        self,
        replica: str,
        command: Sequence[StrPath],
        *,
        env: Mapping[str, str] | None = None,
        user: str | None = None,
        workdir: StrPath | None = None,
        terminal: bool | None = None,
        interactive: bool = False,
    ) -> Executed:
        """Run a command in a replica, on this process's standard streams, and wait for its end.

        It has the workload's user, working directory and environment, unless the arguments change
        them. With `terminal` it gets a pseudo-terminal, and by default it does if all three streams
        are a terminal. Without one, a terminal's input reaches it only with `interactive`.
        """
        from snapfs.replicas import lookup
        from snapfs.replicas.entering import Execution
        from snapfs.replicas.execute import execute
        from snapfs.replicas.failures import explained, require_root
        from snapfs.replicas.terminal import is_in_foreground
        from snapfs.warm.confinement import checked_user

        if not command or isinstance(command, str):
            raise UsageError("give the command as a list of words, as in `exec REPLICA -- ls -l`.")
        words, folder = list(map(os.fsdecode, command)), optional_path(workdir)
        user = None if user is None else checked_user(user)
        has_terminal = is_in_foreground() if terminal is None else bool(terminal)
        variables = {"TERM": os.environ.get("TERM", "xterm")} if has_terminal else {}
        variables |= checked_variables(env)
        if "\0" in "".join([*words, folder or ""]):
            raise UsageError("no argument can hold a NUL character. Leave it out.")
        require_root("entering a replica")
        wanted = Execution(words, variables, user, folder, has_terminal)
        with explained(), lookup.running(self._settings, replica) as entry:
            status = execute(self._settings, entry, wanted, bool(interactive))
        return Executed(replica=entry.replica, status=status)
