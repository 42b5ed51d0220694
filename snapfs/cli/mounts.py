"""`mount` and `unmount`."""

import argparse
import signal
import sys

from snapfs.api.mounts import Mounted
from snapfs.cli import output, systemd
from snapfs.cli.command import Commands, client


def register(commands: Commands) -> None:
    parser = commands.add(
        "mount",
        mount,
        "show a snapshot, or the whole store, as a read-only filesystem",
        "snapfs mount model:v2 /mnt/model --detach",
    )
    parser.add_argument(
        "ref", metavar="REF", nargs="?", help="without it: all refs, as MOUNTPOINT/name/tag/"
    )
    parser.add_argument("mountpoint", metavar="MOUNTPOINT")
    parser.add_argument("--detach", action="store_true", help="return once the mount answers")
    parser.add_argument(
        "--record", action="store_true", help="at unmount, store what was read as the working set"
    )
    parser.add_argument(
        "--allow-other", action="store_true", help="let other users read it, subject to file modes"
    )
    parser.add_argument("--trace", metavar="FILE", help="at unmount, write a timeline for Perfetto")

    parser = commands.add("unmount", unmount, "end a mount", "snapfs unmount /mnt/model")
    parser.add_argument("mountpoint", metavar="MOUNTPOINT")
    parser.add_argument(
        "--lazy", action="store_true", help="unmount now, and serve open files until they close"
    )


def mount(args: argparse.Namespace) -> None:
    def announce(mounted: Mounted) -> None:
        # From here on, these signals are the normal way to end a mount in the foreground, so they
        # give exit status 0.
        for number in (signal.SIGINT, signal.SIGTERM) if not args.detach else ():
            signal.signal(number, lambda *_: sys.exit(0))
        what = mounted["ref"] or "the store"
        output.result(args, mounted, f"mounted {what} at {mounted['mountpoint']}")
        sys.stdout.flush()
        systemd.notify_ready()

    client(args).mount(
        args.ref,
        args.mountpoint,
        detach=args.detach,
        record=args.record,
        allow_other=args.allow_other,
        trace=args.trace,
        on_ready=announce,
    )


def unmount(args: argparse.Namespace) -> None:
    done = client(args).unmount(args.mountpoint, lazy=args.lazy)
    stored = " and stored its working set" if done["recorded"] else ""
    output.result(args, done, f"unmounted {done['mountpoint']}{stored}")
