"""`inspect`, `diff` and `doctor`."""

import argparse
from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING

from snapfs.api.node import CONTAINERD
from snapfs.cli import output
from snapfs.cli.command import Commands, client
from snapfs.text import size

if TYPE_CHECKING:
    from snapfs.maintenance.results import Inspection, Needs

# How many rows of each list `inspect` prints. --json has more.
ROWS_SHOWN = 5


def register(commands: Commands) -> None:
    parser = commands.add(
        "inspect",
        inspect,
        "show a snapshot's size, its shared data, its working set and what it needs from a host",
        "snapfs inspect model:v2",
    )
    parser.add_argument("ref", metavar="REF", help="name, name:tag or name@id")

    parser = commands.add(
        "diff", diff, "list what changed between two snapshots", "snapfs diff model:v1 model:v2"
    )
    parser.add_argument("old", metavar="REF", help="the old snapshot")
    parser.add_argument("new", metavar="REF", help="the new one")

    parser = commands.add(
        "doctor",
        doctor,
        "check this worker and its store, and say how to fix each problem",
        "snapfs doctor --store s3://bucket/prefix",
    )
    subject = parser.add_mutually_exclusive_group()
    subject.add_argument("--pid", type=int, help="say what would stop this process's checkpoint")
    subject.add_argument("--ref", metavar="REF", help="measure throughput on this snapshot")
    parser.add_argument(
        "--containerd",
        metavar="PATH",
        help=f"the socket of this Kubernetes node, or off (default: {CONTAINERD}, if it exists)",
    )


def inspect(args: argparse.Namespace) -> None:
    found = client(args).inspect(args.ref)
    output.table(args, found, None, list(_facts(found)))


def diff(args: argparse.Namespace) -> None:
    found = client(args).diff(args.old, args.new)
    rows = [
        (row["change"], ",".join(row["what"]) or "-", size(row["new_bytes"]), row["path"])
        for row in found["changes"]
    ]
    output.table(args, found, ("CHANGE", "WHAT", "NEW DATA", "PATH") if rows else None, rows)
    if not args.json:
        counts = Counter(row[0] for row in rows)
        parts = [f"{count} {change}" for change, count in sorted(counts.items())]
        if found["description"]:
            parts.append(f"the description differs in {', '.join(found['description'])}")
        new_data = f"; {size(found['new_bytes'])} of new data"
        output.note(", ".join(parts) + new_data if parts else "no changes")


def doctor(args: argparse.Namespace) -> int:
    findings = client(args).doctor(pid=args.pid, ref=args.ref, containerd=args.containerd)
    rows: list[tuple[str, ...]] = []
    for found in findings:
        rows.append((found["status"], found["check"], found["detail"]))
        if found["fix"]:
            rows.append(("fix", found["check"], found["fix"]))
    output.table(args, findings, None, rows)
    return int(any(found["status"] == "problem" for found in findings))


def _facts(found: "Inspection") -> Iterator[tuple[str, str]]:
    yield from (("ref", found["ref"]), ("id", found["id"]), ("kind", found["kind"]))
    yield "size", f"{size(found['bytes'])} in {_count(found['entries'], 'entry', 'entries')}"
    yield from (("part", f"{size(count)} in {name}/") for name, count in found["parts"].items())
    if found["gpu_bytes"]:
        yield "gpu state", f"{size(found['gpu_bytes'])} of memory/"
    if video := found["gpu_memory"]:
        sharing = f", of which replicas share {size(video['shared'])}" if video["shared"] else ""
        yield "gpu weights", size(video["weights"] + video["shared"]) + sharing
        yield "gpu scratch", f"{size(video['scratch'])}, not stored"
        yield "gpu driver", f"{size(video['driver'])}, which the driver copies"
    yield "zeros", size(found["hole_bytes"])
    yield "distinct", f"{size(found['distinct_bytes'])} in {_count(found['chunks'], 'chunk')}"
    yield "stored", f"{size(found['stored_bytes'])} in {_count(found['packs'], 'pack')}"
    if shared := found["shared"]:
        bound = "" if shared["complete"] else "at least "
        yield "shared", f"{bound}{size(shared['stored_bytes'])} of what is stored"
        for share in shared["snapshots"][:ROWS_SHOWN]:
            yield "shared with", f"{size(share['stored_bytes'])}: {', '.join(share['refs'])}"
    else:
        yield "shared", "unknown: the store can't be listed"
    if hot := found["hot"]:
        stored = size(hot["stored_bytes"])
        yield "hot", f"{size(hot['bytes'])} in {_count(hot['files'], 'file')}, {stored} to fetch"
        for file in hot["largest"][:ROWS_SHOWN]:
            yield "hot file", f"{size(file['bytes'])}: {file['path']}"
    else:
        yield "hot", "no working set: --record makes one"
    if found["needs"]:
        yield from (("needs", need) for need in _needs(found["needs"]))
    for carried in found["carried"][:ROWS_SHOWN]:
        held = f", {size(carried['bytes'])}" if carried["bytes"] else ""
        yield "carries", f"{carried['path']} ({carried['kind']}{held})"
    if (more := len(found["carried"]) - ROWS_SHOWN) > 0:
        yield "carries", f"{_count(more, 'more file')}, which --json lists"
    if found["cloned_generators"] is None:
        yield "cloned", "unknown: take the snapshot again to list the random generators that repeat"
    for generator in found["cloned_generators"] or ():
        place = f" in {generator['file']}" if generator["file"] else ""
        yield "cloned", f"{generator['name']}{place}: {generator['effect']}"
        yield "fix", generator["fix"]


def _needs(needs: "Needs") -> Iterator[str]:
    yield f"the runtime {needs['runtime']}"
    if needs["machine"]:
        yield f"an {needs['machine']} CPU with the features of {needs['cpu']}"
    if needs["memory"]:
        yield f"{size(needs['memory'])} of memory"
    if needs["gpu_driver"]:
        yield f"NVIDIA driver {needs['gpu_driver']}"
    yield from (f"{gpu['model']} with {size(gpu['memory'])} free" for gpu in needs["gpus"])
    yield from (f"a volume at {target}" for target in needs["volumes"])
    yield from (f"the file {path}" for path in needs["files"][:ROWS_SHOWN])
    if len(needs["files"]) > ROWS_SHOWN:
        yield f"{_count(len(needs['files']) - ROWS_SHOWN, 'more file')}, which --json lists"


def _count(number: int, one: str, many: str = "") -> str:
    return f"{number:,} {one if number == 1 else many or one + 's'}"
