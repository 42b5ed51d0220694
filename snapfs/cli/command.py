"""How a command is declared, and the flags that all of them take."""

import argparse
import os
from collections.abc import Callable, Collection
from typing import Any, NoReturn

from snapfs.api.client import Client
from snapfs.settings import LOG_FORMATS, LOG_LEVELS
from snapfs.telemetry import logs

_SETTINGS = (
    "store",
    "cache",
    "config",
    "cache_size",
    "log_level",
    "log_format",
    "metrics",
    "exclude",
)


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(logs.redact(message))  # It may quote a key that was given as an argument.


class _CommandParser(Parser):
    """A parser that also accepts a flag between two positional arguments, if one is optional."""

    _retrying = False

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> tuple[Any, list[str]]:
        parsed, unknown = super().parse_known_args(args, namespace)
        if self._retrying or not unknown or not any(a.nargs == "?" for a in self._actions):
            return parsed, unknown
        self._retrying = True  # `parse_known_intermixed_args` calls this method again.
        try:
            return self.parse_known_intermixed_args(args)
        finally:
            self._retrying = False


class Commands:
    def __init__(self, parser: argparse.ArgumentParser, words: Collection[str] | None) -> None:
        """Add the common flags to `parser`, and prepare it for commands.

        If `words` is given, it is the command line. Only a command that is named in it then gets
        the common flags too, which shortens the start.
        """
        self._words = words
        _add_common_flags(parser)
        parser.set_defaults(**dict.fromkeys(_SETTINGS), json=False)
        self._parsers = {"": _add_commands(parser)}  # By the name of their group.

    def add_group(self, name: str, summary: str, example: str) -> None:
        """Declare a command that only holds others, which are then added as "NAME OTHER"."""
        self._parsers[name] = _add_commands(self.add(name, None, summary, example))

    def add(
        self,
        name: str,
        run: Callable[[argparse.Namespace], int | None] | None,
        summary: str,
        example: str,
    ) -> argparse.ArgumentParser:
        """Declare a command. `run` may return an exit status."""
        group, _, word = name.rpartition(" ")
        parser = self._parsers[group].add_parser(
            word,
            help=summary,
            description=summary,
            epilog=f"example:\n  {example}",
            formatter_class=formatter,
        )
        if self._words is None or word in self._words:
            _add_common_flags(parser)
        parser.set_defaults(run=run)
        return parser


def _add_commands(parser: argparse.ArgumentParser) -> "argparse._SubParsersAction[_CommandParser]":
    return parser.add_subparsers(
        title="commands", metavar="COMMAND", required=True, parser_class=_CommandParser
    )


def formatter(prog: str) -> argparse.HelpFormatter:
    """Return a formatter with a set width. Without one argparse imports shutil, which is slow."""
    columns = os.get_terminal_size().columns if os.isatty(1) else 0
    return argparse.RawDescriptionHelpFormatter(prog, width=(columns or 80) - 2)


def client(args: argparse.Namespace) -> Client:
    return Client(**overrides(args))


def overrides(args: argparse.Namespace) -> dict[str, Any]:
    """Return the settings that flags can give."""
    return {name: getattr(args, name) for name in _SETTINGS}


def add_exclude_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--exclude",
        metavar="PATH",
        action="append",
        help="a file or folder that a process's snapshot must not carry",
    )


def _add_common_flags(parser: argparse.ArgumentParser) -> None:
    # No defaults here, so that a flag works both before and after the command's name.
    flags = parser.add_argument_group("common options", argument_default=argparse.SUPPRESS)
    flags.add_argument(
        "--store", metavar="URL", help="a directory, s3://bucket/prefix or http(s)://"
    )
    flags.add_argument("--cache", metavar="DIR", help="where fetched chunks are kept")
    flags.add_argument("--cache-size", metavar="SIZE", help="the cache's limit, such as 50G")
    flags.add_argument("--config", metavar="FILE", help="the TOML file of settings")
    flags.add_argument("--log-level", metavar="LEVEL", help=", ".join(LOG_LEVELS))
    flags.add_argument("--log-format", metavar="FORMAT", help=" or ".join(LOG_FORMATS))
    flags.add_argument(
        "--metrics", metavar="WHERE", help="for Prometheus: [HOST:]PORT, or a folder"
    )
    flags.add_argument("--json", action="store_true", help="print the result as one JSON value")
