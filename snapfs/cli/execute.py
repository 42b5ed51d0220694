"""exec, which runs a command inside a replica."""

import argparse
from functools import partial

from snapfs.cli import output
from snapfs.cli.command import Commands, client
from snapfs.cli.replicas import OWN_FAILURE, add_env_flag, environment
from snapfs.errors import SnapfsError


def register(commands: Commands) -> None:
    parser = commands.add(
        "exec", None, "run a command inside a replica", "snapfs exec 3f2a -- ls -l /tmp"
    )
    parser.set_defaults(run=partial(_exec, parser))
    parser.add_argument("replica", metavar="REPLICA", help="a replica, as for `snapfs logs`")
    parser.add_argument(
        "command", metavar="-- COMMAND", nargs=argparse.REMAINDER, help="the command to run"
    )
    parser.add_argument(
        "-i",
        "--interactive",
        action="store_true",
        help="pass a terminal's input on even without -t; a pipe's is always passed on",
    )
    parser.add_argument(
        "-t",
        "--tty",
        action=argparse.BooleanOptionalAction,
        help="give it a terminal (default: if stdin, stdout and stderr are one)",
    )
    add_env_flag(parser, "a variable for the command")
    parser.add_argument("-u", "--user", metavar="USER[:GROUP]", help="run it as this user")
    parser.add_argument("-w", "--workdir", metavar="DIR", help="run it in this folder")


def _exec(parser: argparse.ArgumentParser, args: argparse.Namespace) -> int:
    command = args.command
    if command and command[0].startswith("-") and "--" in command:
        # argparse takes all that follows the replica for the command, even our own flags.
        at = command.index("--")
        parser.parse_args([*command[:at], args.replica], args)
        command = command[at + 1 :]
    try:
        done = client(args).exec(
            args.replica,
            command,
            env=environment(args.env),
            user=args.user,
            workdir=args.workdir,
            terminal=args.tty,
            interactive=args.interactive,
        )
    except SnapfsError as error:
        error.exit_status = OWN_FAILURE  # Any other status may be the command's own.
        raise
    output.result(args, done)
    return done["status"]
