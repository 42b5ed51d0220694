"""Shell completion, through argcomplete, which is loaded only when the shell is asking."""

import argparse
import os
import signal
from collections.abc import Callable
from typing import Any

from snapfs import settings
from snapfs.cli import output
from snapfs.cli.command import Commands, overrides

# A store that is down must not freeze the prompt.
TIMEOUT_SECONDS = 5


def register(commands: Commands) -> None:
    parser = commands.add(
        "completion",
        completion,
        "print the script that makes a shell complete commands and refs",
        'eval "$(snapfs completion bash)"',
    )
    parser.add_argument("shell", choices=("bash", "zsh", "fish"))


def completion(args: argparse.Namespace) -> None:
    from argcomplete.shell_integration import shellcode

    script = shellcode(["snapfs"], shell=args.shell)
    if args.json:
        output.result(args, script)
    else:
        print(script)


def answer(parser: argparse.ArgumentParser) -> None:
    """If the shell's script started this process, give it its completions and exit."""
    if "_ARGCOMPLETE" not in os.environ:
        return
    from argcomplete import autocomplete

    signal.alarm(TIMEOUT_SECONDS)
    _attach(parser)
    autocomplete(parser, always_complete_options=False)


def _attach(parser: argparse.ArgumentParser) -> None:
    """Give each argument a completer according to its metavar, so that commands declare none."""
    for action in parser._actions:
        if isinstance(action.choices, dict):
            for command in action.choices.values():
                _attach(command)
        elif complete := _COMPLETERS.get(str(action.metavar)):
            vars(action)["completer"] = _quiet(complete)


def _quiet(complete: Callable[[settings.Settings], list[str]]) -> Callable[..., list[str]]:
    def completer(parsed_args: argparse.Namespace, **_: Any) -> list[str]:
        try:
            return complete(settings.load(**overrides(parsed_args)))
        except Exception:  # Completion can't show an error. The command reports it when it runs.
            return []

    return completer


def _refs(chosen: settings.Settings) -> list[str]:
    from snapfs.repository import Repository  # At the top, it would slow every command's start.

    with Repository.open(chosen) as repository:
        return [str(ref) for ref in repository.refs.names()]


_COMPLETERS: dict[str, Callable[[settings.Settings], list[str]]] = {
    "REF": _refs,
    "NAME": lambda chosen: sorted({ref.partition(":")[0] for ref in _refs(chosen)}),
    "LEVEL": lambda _: list(settings.LOG_LEVELS),
    "FORMAT": lambda _: list(settings.LOG_FORMATS),
}
