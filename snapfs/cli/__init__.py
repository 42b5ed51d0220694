"""The command line. Commands parse, call the API and print, and nothing more."""

import argparse
import io
import logging
import os
import signal
import sys
from collections.abc import Sequence

import snapfs
from snapfs import settings, tuning
from snapfs.cli import (
    completion,
    execute,
    inspection,
    keys,
    maintenance,
    mounts,
    node,
    output,
    replicas,
    trees,
    warm,
)
from snapfs.cli.command import Commands, Parser, formatter, overrides
from snapfs.errors import SnapfsError
from snapfs.telemetry import logs

log = logging.getLogger(__name__)

GROUPS = [
    trees,
    mounts,
    replicas,
    warm,
    execute,
    node,
    inspection,
    maintenance,
    keys,
    completion,
]


def build_parser(words: Sequence[str] | None = None) -> argparse.ArgumentParser:
    parser = Parser(
        prog="snapfs", description=snapfs.__doc__.splitlines()[0], formatter_class=formatter
    )
    parser.add_argument("--version", action="version", version=f"snapfs {snapfs.__version__}")
    commands = Commands(parser, words)
    for group in GROUPS:
        group.register(commands)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    _prepare_streams()
    # During shell completion there are no arguments, and None builds the parser in full.
    parser = build_parser((sys.argv[1:] if argv is None else argv) or None)
    completion.answer(parser)
    args = parser.parse_args(argv)
    # Turn these signals into an exception, so that all clean-up code runs.
    for number in (signal.SIGTERM, signal.SIGHUP):
        # An ignored signal stays ignored, as under nohup.
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, _exit_on_signal)
    tuning.for_any_process()
    as_json = False
    try:
        chosen = settings.load(**overrides(args))
        logs.configure(chosen)
        args.log_format = chosen.log_format
        as_json = chosen.log_format == "json"
        status: int | None = args.run(args)
        sys.stdout.flush()
    except SnapfsError as error:
        _report_error(str(error), as_json)
        return error.exit_status
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        _drop_stdout()
        return 128 + signal.SIGPIPE
    except OSError as error:  # The fallback, for an OSError that no lower layer has translated.
        log.debug("where it happened:", exc_info=True)
        where = f"{error.filename}: " if isinstance(error.filename, str) else ""
        _report_error(
            f"{where}{error.strerror or error}. `--log-level debug` shows where.", as_json
        )
        _drop_stdout()
        return 1
    return status or 0


def _exit_on_signal(number: int, _: object) -> None:
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # A closing terminal sends it twice.
    sys.exit(128 + number)


def _prepare_streams() -> None:
    """Open /dev/null for each closed standard stream, so that none of our files gets its number."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, null := open(os.devnull, mode))  # noqa: SIM115 - it stays open
            os.set_inheritable(null.fileno(), True)
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        # Escape the characters of a file name that the locale's encoding lacks.
        sys.stdout.reconfigure(errors="backslashreplace")


def _report_error(message: str, as_json: bool) -> None:
    if as_json:
        log.error("%s", message)
    else:
        output.note(f"snapfs: {logs.redact(message)}")


def _drop_stdout() -> None:
    """Discard output that can't be written, or Python would report the error again as it exits."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
