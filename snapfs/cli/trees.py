"""publish, extract, ls and prefetch."""

import argparse

from snapfs import text
from snapfs.cli import output
from snapfs.cli.command import Commands, client
from snapfs.telemetry import trace


def register(commands: Commands) -> None:
    parser = commands.add(
        "publish",
        _publish,
        "store a directory, a file, a root filesystem or a CRIU dump as a snapshot",
        "snapfs publish weights:v2 ./checkpoints",
    )
    parser.add_argument("ref", metavar="REF", help="name or name:tag")
    parser.add_argument("path", metavar="PATH", nargs="?", help="a directory or one file")
    parser.add_argument(
        "--rootfs",
        help="docker://HOST/NAME[:TAG|@DIGEST], DIR, TAR, oci:DIR[:TAG] or docker-archive:FILE",
    )
    parser.add_argument("--memory", metavar="DIR", help="a folder that `criu dump` wrote")
    parser.add_argument(
        "--dereference",
        action="store_true",
        help="store what each symbolic link in PATH or --memory points to, in place of the link",
    )
    parser.add_argument("--trace", metavar="FILE", help="write a timeline that Perfetto opens")

    parser = commands.add(
        "extract", _extract, "write a snapshot to disk", "snapfs extract weights:v2 ./copy"
    )
    parser.add_argument("ref", metavar="REF", help="name, name:tag or name@id")
    parser.add_argument("folder", metavar="DIR", help="a new or empty folder")

    parser = commands.add("ls", _ls, "list the refs in the store", "snapfs ls weights")
    parser.add_argument("name", metavar="NAME", nargs="?", help="list only this name's tags")

    parser = commands.add(
        "prefetch", _prefetch, "bring a snapshot into this worker's cache", "snapfs prefetch model"
    )
    parser.add_argument("ref", metavar="REF", help="name, name:tag or name@id")
    parser.add_argument("--hot", action="store_true", help="only its working set")


def _publish(args: argparse.Namespace) -> None:
    with trace.Timeline(args.trace), output.progress("publishing") as progress:
        done = client(args).publish(
            args.ref,
            args.path,
            rootfs=args.rootfs,
            memory=args.memory,
            dereference=args.dereference,
            progress=progress,
        )
    output.published(args, done)


def _extract(args: argparse.Namespace) -> None:
    with output.progress("extracting") as progress:
        done = client(args).extract(args.ref, args.folder, progress=progress)
    size = text.size(done["bytes"])
    output.result(args, done, f"extracted {done['ref']} into {args.folder}: {size}")


def _ls(args: argparse.Namespace) -> None:
    found = client(args).ls(args.name)
    rows = [
        (
            row["ref"],
            row["kind"],
            "-" if row["bytes"] is None else text.size(row["bytes"]),
            row["created"] or "-",
            row["id"] or "-",
        )
        for row in found
    ]
    output.table(args, found, ("REF", "KIND", "SIZE", "CREATED", "ID"), rows)


def _prefetch(args: argparse.Namespace) -> None:
    with output.progress("fetching") as progress:
        done = client(args).prefetch(args.ref, hot=args.hot, progress=progress)
    size = text.size(done["fetched_bytes"])
    did = "prefetched" if done["cached"] else "kept only part of"
    output.result(args, done, f"{did} {done['ref']} ({done['id']}): {size} fetched")
