"""tag, history, rm, gc, verify and copy."""

import argparse
from collections.abc import Iterator

from snapfs.api.maintenance import GRACE, Verified
from snapfs.cli import output
from snapfs.cli.command import Commands, client
from snapfs.text import size

# How many files are printed for each damaged snapshot. `--json` lists them all.
FILES_SHOWN = 20


def register(commands: Commands) -> None:
    parser = commands.add(
        "tag", _tag, "give a snapshot another name", "snapfs tag model:v2 model:stable"
    )
    parser.add_argument("ref", metavar="REF", help="name, name:tag or name@id")
    parser.add_argument("new", metavar="NEW", help="name or name:tag")

    parser = commands.add(
        "history", _history, "list the snapshots that a ref has named", "snapfs history model"
    )
    parser.add_argument("ref", metavar="REF", help="name or name:tag, even a removed one")

    parser = commands.add("rm", _rm, "remove a name; gc frees the data later", "snapfs rm model:v1")
    parser.add_argument("ref", metavar="REF", help="name, name:tag, or name@id for all its tags")
    parser.add_argument(
        "--companions", action="store_true", help="also the tags that run and serve put beside it"
    )

    parser = commands.add(
        "gc", _gc, "delete the data that no name uses", "snapfs gc --dry-run --grace 3d"
    )
    parser.add_argument("--dry-run", action="store_true", help="only list what would be deleted")
    parser.add_argument(
        "--grace",
        metavar="TIME",
        default=GRACE,
        help=f"how long unused data is kept (default {GRACE})",
    )
    parser.add_argument(
        "--unused",
        metavar="TIME",
        help="also remove the refs of run, serve and pods that nobody has started for this long",
    )

    parser = commands.add(
        "verify", _verify, "check a snapshot or the whole store", "snapfs verify --quick model"
    )
    parser.add_argument("ref", metavar="REF", nargs="?", help="without it, the whole store")
    depth = parser.add_mutually_exclusive_group()
    depth.add_argument("--quick", action="store_true", help="check the structure, and read no data")
    depth.add_argument("--full", action="store_true", help="check every byte (the default)")

    parser = commands.add(
        "copy", _copy, "send a snapshot to another store", "snapfs copy model s3://bucket/models"
    )
    parser.add_argument("ref", metavar="REF", help="name, name:tag or name:tag@id")
    parser.add_argument("target", metavar="STORE_URL", help="a directory or s3://bucket/prefix")
    for side, store in (("from", "this store"), ("to", "STORE_URL")):
        key = parser.add_mutually_exclusive_group()
        key.add_argument(f"--{side}-key-file", metavar="FILE", help=f"the key of {store}")
        key.add_argument(f"--{side}-key-command", metavar="COMMAND", help="prints that key")
        key.add_argument(f"--{side}-plain", action="store_true", help=f"{store} is not encrypted")


def _tag(args: argparse.Namespace) -> None:
    done = client(args).tag(args.ref, args.new)
    output.result(args, done, f"{done['ref']} {done['id']}")


def _history(args: argparse.Namespace) -> None:
    found = client(args).history(args.ref)
    rows = [
        (
            row["kind"],
            "-" if row["bytes"] is None else size(row["bytes"]),
            row["created"],
            row["until"] or "current",
            row["id"],
        )
        for row in found
    ]
    output.table(args, found, ("KIND", "SIZE", "CREATED", "UNTIL", "ID"), rows)


def _rm(args: argparse.Namespace) -> None:
    done = client(args).rm(args.ref, companions=args.companions)
    output.result(args, done, *(f"removed {ref}" for ref in done["refs"]))


def _gc(args: argparse.Namespace) -> None:
    done = client(args).gc(grace=args.grace, unused=args.unused, dry_run=args.dry_run)
    removed = "would remove" if done["dry_run"] else "removed"
    output.result(
        args,
        done,
        *(
            f"{removed} unused ref {ref}, whose data stays for the grace period"
            for ref in done["refs"]
        ),
        *(f"{removed} snapshot {id}" for id in done["snapshots"]),
        f"{removed} {_count(done['packs'], 'pack')} and "
        f"{_count(done['unfinished'], 'unfinished write')}: {size(done['freed_bytes'])}",
        f"{size(done['kept_bytes'])} stay: {size(done['dead_bytes'])} of it is dead space in packs "
        f"that are in use, and {size(done['waiting_bytes'])} waits for the grace period",
        f"index: {_count(done['segments_before'], 'segment')} before, {done['segments_after']} "
        f"after, {_count(done['reindexed_packs'], 'pack')} reindexed",
    )


def _verify(args: argparse.Namespace) -> int:
    with output.progress("verifying") as progress:
        done = client(args).verify(args.ref, quick=args.quick, progress=progress)
    output.result(args, done, *_findings(done, args.quick))
    if not done["ok"]:
        output.note(
            f"snapfs: {_count(len(done['damaged']), 'snapshot')} damaged. To repair one, publish "
            "the same data again, or copy it from another store."
        )
    return int(not done["ok"])


def _findings(done: Verified, quick: bool) -> Iterator[str]:
    for problem in done["problems"]:
        yield f"{problem['key']}: {problem['problem']}"
    for damaged in done["damaged"]:
        yield f"damaged: {', '.join(damaged['refs'])} {damaged['id'] or ''}".rstrip()
        files = damaged["files"]
        yield from (f"  {path}" for path in files[:FILES_SHOWN])
        if len(files) > FILES_SHOWN:
            yield f"  and {len(files) - FILES_SHOWN} more, which --json lists"
        if damaged["metadata"]:
            yield "  some metadata is lost, and with it the names of more files"
    if done["reindexed_packs"]:
        yield f"rebuilt the index of {_count(done['reindexed_packs'], 'pack')}"
    depth = "by structure" if quick else f"by content ({size(done['checked_bytes'])})"
    sound = "every snapshot is whole" if done["snapshots"] else "there is no snapshot here"
    verdict = sound if done["ok"] else "found damage"
    checked = f"{_count(done['snapshots'], 'snapshot')} and {_count(done['packs'], 'pack')}"
    yield f"checked {checked} {depth}: {verdict}"


def _copy(args: argparse.Namespace) -> None:
    keys = {name: value for name, value in vars(args).items() if name.startswith(("from_", "to_"))}
    with output.progress("copying") as progress:
        done = client(args).copy(args.ref, args.target, progress=progress, **keys)
    output.published(args, done)


def _count(number: int, thing: str) -> str:
    return f"{number} {thing}{'' if number == 1 else 's'}"
