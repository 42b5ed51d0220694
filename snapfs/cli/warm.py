"""run and serve."""

import argparse
from typing import Any

from snapfs.api.warm import MAX_BODY
from snapfs.cli import systemd
from snapfs.cli.command import Commands, add_exclude_flag, client
from snapfs.cli.replicas import add_start_flags, announce, duration, environment, foreground
from snapfs.errors import UsageError
from snapfs.quantities import parse_size


def register(commands: Commands) -> None:
    parser = commands.add(
        "run",
        _run,
        "start a program or a container cold once, and restore it from then on",
        "snapfs run redis --ready tcp:6379 --detach -- redis-server --dir /var/lib/redis",
    )
    parser.add_argument("ref", metavar="REF", help="name, name:tag or name@id")
    # PARSER is the only `nargs` that takes all the remaining arguments and keeps a `--` among them.
    parser.add_argument(
        "command",
        metavar="-- COMMAND",
        nargs=argparse.PARSER,
        default=[],
        help="the command to run; for a container, the default is its image's command",
    ).required = False
    parser.add_argument(
        "--ready",
        metavar="CHECK",
        help="take the snapshot once http://..., tcp:PORT or exec:COMMAND passes; "
        "`app` waits for app.ready()",
    )
    _add_shared_flags(parser)
    parser.add_argument("--runtime", choices=("runc", "runsc"), help="for a container (runc)")
    parser.add_argument("-w", "--workdir", metavar="DIR", help="the command's working directory")
    parser.add_argument(
        "-p",
        "--publish",
        metavar="[HOST:]PORT:PORT",
        action="append",
        default=[],
        help="a port of this worker, and the workload's port to which it leads",
    )

    parser = commands.add(
        "serve",
        _serve,
        "serve a Python class or an ASGI app: cold once, and restored from then on",
        "snapfs serve model model.py:Model --port 8000",
    )
    parser.add_argument("ref", metavar="REF", help="name, name:tag or name@id")
    parser.add_argument("target", metavar="FILE.py:NAME", help="a class or an ASGI app")
    parser.add_argument(
        "-p", "--port", metavar="N", type=int, help="the port, unless systemd passes a socket"
    )
    parser.add_argument("--host", default="127.0.0.1", help="the address to bind (%(default)s)")
    parser.add_argument(
        "--max-body",
        metavar="SIZE",
        type=_size,
        default=MAX_BODY,
        help=f"the limit on a request's body ({MAX_BODY >> 20}M)",
    )
    _add_shared_flags(parser)


def _add_shared_flags(parser: argparse.ArgumentParser) -> None:
    add_start_flags(parser)
    add_exclude_flag(parser)
    parser.add_argument(
        "--setup-env",
        metavar="K=V",
        action="append",
        default=[],
        help="a variable for the set-up, which is stored and is part of the fingerprint",
    )
    parser.add_argument(
        "--clean-env",
        action="store_true",
        help="pass on only PATH, HOME and a few more variables, so that no credentials are stored",
    )
    parser.add_argument(
        "--restore-only",
        action="store_true",
        help="fail unless a snapshot can be restored: never start cold, and never move a ref",
    )
    parser.add_argument(
        "--seccomp",
        metavar="FILE|unconfined",
        help="a container's profile in Docker's format; "
        "`unconfined` lets a cold start use io_uring and MPTCP, which prevent a snapshot",
    )
    parser.add_argument(
        "--rootfs",
        help="a container's files: docker://HOST/NAME[:TAG|@DIGEST], DIR, TAR, oci:DIR[:TAG] or "
        "docker-archive:FILE",
    )
    parser.add_argument(
        "-v",
        "--volume",
        metavar="SOURCE:TARGET[:ro]",
        action="append",
        default=[],
        help="a path of this worker inside the container, never stored",
    )
    parser.add_argument("--gpus", metavar="WHICH", help="the GPUs that a container gets, or all")
    parser.add_argument("-u", "--user", metavar="USER[:GROUP]", help="run as this user, not root")
    parser.add_argument(
        "-m", "--memory", metavar="SIZE", type=_size, help="each replica's memory limit"
    )
    parser.add_argument("--cpus", metavar="N", type=float, help="each replica's limit, in cores")
    parser.add_argument("--name", help="a name for the service; one that has it is replaced")
    parser.add_argument(
        "--idle",
        metavar="TIME",
        type=duration,
        help="sleep after this long without a request, and wake on the next connection",
    )
    parser.add_argument(
        "--replicas", metavar="N", type=int, default=1, help="how many share the port (1)"
    )
    parser.add_argument(
        "--restart", metavar="on-failure", help="restore a replica again after it has crashed"
    )


def _size(value: str) -> int:
    try:
        return parse_size(value)
    except UsageError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _shared(args: argparse.Namespace) -> dict[str, Any]:
    return {
        "ready_timeout": args.ready_timeout,
        "detach": args.detach,
        "netns": args.netns,
        "env": environment(args.env),
        "setup_env": environment(args.setup_env),
        "clean_env": args.clean_env,
        "restore_only": args.restore_only,
        "seccomp": args.seccomp,
        "rootfs": args.rootfs,
        "volumes": args.volume,
        "gpus": args.gpus,
        "user": args.user,
        "memory": args.memory,
        "cpus": args.cpus,
        "name": args.name,
        "idle": args.idle,
        "replicas": args.replicas,
        "restart": args.restart,
        "trace": args.trace,
        "on_ready": lambda started: announce(args, started),
    }


def _run(args: argparse.Namespace) -> int | None:
    with foreground(args):
        return client(args).run(
            args.ref,
            args.command[1:] if args.command[:1] == ["--"] else args.command,
            runtime=args.runtime,
            ready=args.ready,
            workdir=args.workdir,
            publish=args.publish,
            sockets=systemd.take_sockets() if args.publish else (),
            **_shared(args),
        )["status"]


def _serve(args: argparse.Namespace) -> int | None:
    with foreground(args):
        options = {"port": args.port, "host": args.host, "max_body": args.max_body}
        options["sockets"] = systemd.take_sockets()
        return client(args).serve(args.ref, args.target, **options, **_shared(args))["status"]
