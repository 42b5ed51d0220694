"""checkpoint, restore, ps, logs and stop, and what all commands that start a replica share."""

import argparse
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from snapfs import text
from snapfs.api.replicas import ReplicaStatus
from snapfs.cli import output, systemd
from snapfs.cli.command import Commands, add_exclude_flag, client
from snapfs.errors import SnapfsError, UsageError
from snapfs.quantities import parse_duration
from snapfs.restore.defaults import READY_TIMEOUT, STOP_GRACE
from snapfs.results import Started
from snapfs.telemetry import trace

# The exit status for a failure of snapfs itself, as in `docker run`. Any other status may be the
# workload's own.
OWN_FAILURE = 125

_REPLICA = "a name or an id from `snapfs ps`, a prefix of one, or a ref that has one replica"


def register(commands: Commands) -> None:
    parser = commands.add(
        "checkpoint",
        _checkpoint,
        "snapshot a running process tree or container",
        "snapfs checkpoint model:warm --pid 4711 --leave-running",
    )
    parser.add_argument("ref", metavar="REF", help="name or name:tag")
    what = parser.add_mutually_exclusive_group(required=True)
    what.add_argument("--pid", type=int, help="a process, with all its descendants")
    what.add_argument("--container", metavar="ID", help="a replica, or a runtime's container")
    parser.add_argument("--runtime", choices=("runc", "runsc"), help="the container's runtime")
    parser.add_argument("--leave-running", action="store_true", help="don't end the original")
    add_exclude_flag(parser)
    parser.add_argument("--trace", metavar="FILE", help="write a timeline that Perfetto opens")

    parser = commands.add(
        "restore",
        _restore,
        "run a snapshot again, while its memory is still arriving",
        "snapfs restore model:warm --detach --ready http://127.0.0.1:8000/",
    )
    parser.add_argument("ref", metavar="REF", help="name, name:tag or name@id")
    add_start_flags(parser)
    parser.add_argument("--eager", action="store_true", help="fetch all memory before it runs")
    parser.add_argument(
        "--ready", metavar="CHECK", help="wait for http://..., tcp:PORT or exec:COMMAND to pass"
    )
    parser.add_argument(
        "--record",
        action=argparse.BooleanOptionalAction,
        help="store what --ready touched as the working set (default: if there is none, "
        "and the check is http or exec)",
    )
    parser.add_argument(
        "-v",
        "--volume",
        metavar="SOURCE:TARGET[:ro]",
        action="append",
        default=[],
        help="the path of a container's volume on this worker",
    )
    parser.add_argument("--gpus", metavar="WHICH", help="the GPUs that a container gets")

    parser = commands.add("ps", _ps, "list this worker's replicas and services", "snapfs ps --json")
    parser.add_argument("-a", "--all", action="store_true", help="no effect: ended ones are listed")

    parser = commands.add("logs", _logs, "print a replica's output", "snapfs logs 3f2a --follow")
    parser.add_argument("replica", metavar="REPLICA", help=_REPLICA)
    parser.add_argument(
        "-f", "--follow", action="store_true", help="follow it until the replica ends"
    )
    parser.add_argument("-n", "--tail", metavar="N", type=_lines, help="only the last N lines")

    parser = commands.add("stop", _stop, "end replicas and remove them", "snapfs stop 3f2a web")
    parser.add_argument("replicas", metavar="REPLICA", nargs="*", default=[], help=_REPLICA)
    parser.add_argument("-a", "--all", action="store_true", help="all that `snapfs ps` lists")
    parser.add_argument(
        "--grace",
        metavar="TIME",
        type=duration,
        default=STOP_GRACE,
        help="the wait between SIGTERM and SIGKILL (default: %(default)gs)",
    )


def add_start_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-d", "--detach", action="store_true", help="return once the workload runs")
    parser.add_argument("--netns", metavar="PATH", help="join this network namespace")
    add_env_flag(parser, "a variable for this replica, never stored")
    parser.add_argument(
        "--ready-timeout",
        metavar="TIME",
        type=duration,
        default=READY_TIMEOUT,
        help="how long to wait until it is ready (default: %(default)gs)",
    )
    parser.add_argument("--trace", metavar="FILE", help="write a timeline that Perfetto opens")


def add_env_flag(parser: argparse.ArgumentParser, purpose: str) -> None:
    """Add the flag whose values `environment` reads."""
    parser.add_argument(
        "-e",
        "--env",
        metavar="K=V",
        action="append",
        default=[],
        help=f"{purpose}; K alone takes it from the environment",
    )


def environment(pairs: Sequence[str]) -> dict[str, str]:
    values = {}
    for pair in pairs:
        name, equals, value = pair.partition("=")
        if not name or not (equals or name in os.environ):
            raise UsageError("a variable is given as K=V, or as K alone where K is set here.")
        values[name] = value if equals else os.environ[name]
    return values


def announce(args: argparse.Namespace, started: Started) -> None:
    """Report that a replica has started, and how long each phase took.

    In the foreground, stdout belongs to the workload, so only `--json` prints anything there.
    """
    phases = [f"{name} {took:.2f}" for name, took in started["phases"].items() if took >= 0.005]
    if args.log_format != "json":
        output.note(
            f"{'restored' if started['restored'] else 'started'} {started['ref']} as replica "
            f"{started['replica']} (pid {started['pid']}) in {started['seconds']:.2f} s: "
            f"{', '.join(phases)}; {text.size(started['fetched_bytes'])} fetched"
        )
        if replaced := started.get("replaced"):
            output.note(f"it replaces {replaced}, which ends after its last request")
    output.result(args, started, *([started["replica"]] if args.detach else []))
    sys.stdout.flush()
    systemd.notify_ready()


@contextmanager
def foreground(args: argparse.Namespace) -> Iterator[None]:
    """Keep snapfs's own failures apart from the exit status of a workload in the foreground."""
    try:
        yield
    except SnapfsError as error:
        if not args.detach and not isinstance(error, UsageError):
            error.exit_status = OWN_FAILURE
        raise


def duration(value: str) -> float:
    try:
        return parse_duration(value)
    except UsageError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _lines(value: str) -> int | None:
    if value.lower() == "all":
        return None
    if not (value.isdecimal() and len(value) < 20):
        raise argparse.ArgumentTypeError("give a number of lines, or `all`.")
    return int(value)


def _checkpoint(args: argparse.Namespace) -> None:
    with trace.Timeline(args.trace), output.progress("storing") as progress:
        done = client(args).checkpoint(
            args.ref,
            pid=args.pid,
            container=args.container,
            runtime=args.runtime,
            leave_running=args.leave_running,
            progress=progress,
        )
    output.published(args, done)


def _restore(args: argparse.Namespace) -> int | None:
    with foreground(args):
        return client(args).restore(
            args.ref,
            detach=args.detach,
            eager=args.eager,
            netns=args.netns,
            env=environment(args.env),
            volumes=args.volume,
            gpus=args.gpus,
            record=args.record,
            ready=args.ready,
            ready_timeout=args.ready_timeout,
            trace=args.trace,
            on_ready=lambda started: announce(args, started),
        )["status"]


def _ps(args: argparse.Namespace) -> None:
    found = client(args).ps()
    rows = [
        (
            row["replica"],
            row["ref"],
            _pids(row),
            row["created"],
            _fill(row),
            _state(row),
            row["name"] or "-",
            ",".join(row["ports"]) or "-",
        )
        for row in found
    ]
    header = "REPLICA", "REF", "PID", "CREATED", "FILLED", "STATE", "NAME", "PORTS"
    # A state can be long, so it comes last on a terminal. In a pipe, scripts count the fields.
    order = (0, 6, 1, 7, 2, 3, 4, 5) if sys.stdout.isatty() else range(len(header))
    output.table(args, found, [header[i] for i in order], [[row[i] for i in order] for row in rows])


def _pids(row: ReplicaStatus) -> str:
    return ",".join(str(one["pid"]) for one in row["replicas"] or [row] if one["pid"]) or "-"


def _fill(row: ReplicaStatus) -> str:
    if not row["lazy_bytes"]:
        return "-"
    return f"{100 * row['filled_bytes'] // row['lazy_bytes']}% of {text.size(row['lazy_bytes'])}"


def _state(row: ReplicaStatus) -> str:
    has_status = row["status"] is not None and row["state"] == "exited"
    state = f"{row['state']} with {row['status']}" if has_status else row["state"]
    if row["restarts"]:
        state += f" after {row['restarts']} restart{'s' * (row['restarts'] > 1)}"
    if row["reason"]:
        return f"{state}: {row['reason'].splitlines()[0]}"
    if row["oom_kills"]:
        return f"{state}: the kernel killed {row['oom_kills']} of its processes for lack of memory"
    return state


def _logs(args: argparse.Namespace) -> None:
    blocks = client(args).logs(args.replica, follow=args.follow, tail=args.tail)
    if args.json:
        output.result(args, {"log": b"".join(blocks).decode(errors="replace")})
        return
    for block in blocks:
        sys.stdout.buffer.write(block)
        sys.stdout.buffer.flush()


def _stop(args: argparse.Namespace) -> None:
    if args.all == bool(args.replicas):
        raise UsageError("give either the replicas to stop, or --all. `snapfs ps` lists them.")
    done = client(args).stop_several(args.replicas or None, grace=args.grace)
    lines = (f"stopped {row['replica']} ({row['ref']})" for row in done)
    output.result(args, done[0] if len(args.replicas) == 1 else done, *lines)
