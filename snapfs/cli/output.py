"""Prints results to stdout and everything else to stderr, with control characters escaped."""

import argparse
import json
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from snapfs.results import Progress, Published
from snapfs.text import printable, size


def result(args: argparse.Namespace, value: object, *lines: str) -> None:
    """Print `value` for `--json`, and otherwise `lines`."""
    if args.json:
        print(json.dumps(value))
    else:
        for line in lines:
            print(printable(line))


def table(
    args: argparse.Namespace,
    value: object,
    header: Sequence[str] | None,
    rows: Sequence[Sequence[str]],
) -> None:
    """Print `value` for `--json`, columns on a terminal, and bare tab-separated rows in a pipe."""
    cells = [[printable(cell) for cell in row] for row in rows]
    if args.json:
        result(args, value)
    elif sys.stdout.isatty():
        cells = [list(header), *cells] if header else cells
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        for row in cells:
            print("  ".join(map(str.ljust, row, widths)).rstrip())
    else:
        for row in cells:
            print("\t".join(row))


def published(args: argparse.Namespace, done: Published) -> None:
    new, total, sent = size(done["new_bytes"]), size(done["bytes"]), size(done["uploaded_bytes"])
    result(args, done, f"{done['ref']} {done['id']}: {new} of {total} new, {sent} uploaded")


def note(message: str) -> None:
    print("\n".join(map(printable, message.split("\n"))), file=sys.stderr)


@contextmanager
def progress(label: str) -> Iterator[Progress | None]:
    """Show a bar while the block runs, if stderr is a terminal."""
    if not sys.stderr.isatty():
        yield None
        return
    from tqdm import tqdm

    with tqdm(desc=label, unit="B", unit_scale=True, unit_divisor=1024, leave=False) as bar:

        def update(done: int, total: int | None) -> None:
            bar.total = total
            bar.update(done - bar.n)

        yield update
