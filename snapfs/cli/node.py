"""`node`."""

import argparse
import signal
import sys

from snapfs.api.node import CONTAINERD, SOCKET, NodeService
from snapfs.cli import output, systemd
from snapfs.cli.command import Commands, client


def register(commands: Commands) -> None:
    parser = commands.add(
        "node",
        node,
        "give containerd's pods their images lazily from the store",
        "snapfs node --store s3://bucket/prefix --metrics 0.0.0.0:9477",
    )
    parser.add_argument(
        "--socket", metavar="PATH", default=SOCKET, help=f"where to listen (default: {SOCKET})"
    )
    parser.add_argument(
        "--containerd",
        metavar="PATH",
        default=CONTAINERD,
        help=f"containerd's own socket (default: {CONTAINERD})",
    )
    parser.add_argument(
        "--stop-mount",
        action="store_true",
        help="don't serve, but end the mount that has outlived the service",
    )


def node(args: argparse.Namespace) -> None:
    if args.stop_mount:
        done = client(args).stop_node_mount()
        verb = "unmounted" if done["was_mounted"] else "nothing is mounted at"
        output.result(args, done, f"{verb} {done['mountpoint']}")
        return

    def announce(service: NodeService) -> None:
        # From here on, these signals are the normal way to end the service.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: sys.exit(0))
        output.result(args, service, f"serving containerd at {service['socket']}")
        sys.stdout.flush()
        systemd.notify_ready()

    client(args).node(socket=args.socket, containerd=args.containerd, on_ready=announce)
