"""Turning a stack of layers into one tree.

Nothing is unpacked to disk. The layers' entries are flattened in memory, and only then are the
lower layers read again for the files that survived: so what a layer deletes, such as a build's
secrets, never reaches the store. The top layer is read only once, so a plain tar may be a pipe.
"""

import stat
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING

from snapfs.errors import UsageError
from snapfs.oci.flatten import Flattener, LayerError, Member, check_count
from snapfs.oci.layer import Layer, entries

if TYPE_CHECKING:
    from snapfs.publish.content import Content
    from snapfs.publish.tree import Tree
    from snapfs.publish.writer import Writer

_EntryIndex = tuple[int, int]  # Which layer, and which of its entries.


def tree_of(layers: list[Layer], writer: "Writer", whiteouts: bool) -> "Tree":
    # Each layer is read once, however often it occurs, and in the order of its archive: a
    # compressed one can't be read from the middle.
    firsts: dict[tuple[str | None, str | None], int] = {}
    stack = [firsts.setdefault((layer.digest, layer.diff_id), n) for n, layer in enumerate(layers)]
    members: dict[int, list[Member[_EntryIndex]]] = {
        number: [] for number in sorted(firsts.values(), key=lambda number: layers[number].offset)
    }
    contents: dict[_EntryIndex, Content] = {}
    count = 0
    for number in members:
        with _within(layers[number]):
            for position, (entry, data) in enumerate(entries(layers[number])):
                check_count(count := count + 1)
                members[number].append(Member(entry, (number, position)))
                if number == stack[-1] and stat.S_ISREG(entry.mode) and not entry.link:
                    contents[number, position] = writer.write(data)

    flat: Flattener[_EntryIndex] = Flattener()
    for number in stack:
        with _within(layers[number]):
            flat.apply(members[number], whiteouts)
        if not whiteouts:
            _refuse_saved_image({member.entry.path for member in members[number]})

    wanted = {place for entry, place in flat if place and stat.S_ISREG(entry.mode)} - set(contents)
    needed = {number for number, _ in wanted}
    for number in filter(needed.__contains__, members):
        layer = layers[number]
        # The digest of the stored bytes is enough to show that they are the same as before.
        again = layer._replace(diff_id=None) if layer.digest else layer
        with _within(layer):
            for position, (_, data) in enumerate(entries(again, warn=False)):
                if (number, position) in wanted:
                    contents[number, position] = writer.write(data)

    def load(place: _EntryIndex, _: "Writer") -> "Content":
        return contents[place]

    return (
        (entry, partial(load, place) if place and stat.S_ISREG(entry.mode) else None)
        for entry, place in flat
    )


def _refuse_saved_image(paths: set[bytes]) -> None:
    has_layer = any(path.endswith(b"/layer.tar") for path in paths)
    if b"oci-layout" in paths or (b"manifest.json" in paths and has_layer):
        raise UsageError("it is a saved image. Put docker-archive: before its path.")


@contextmanager
def _within(layer: Layer) -> Iterator[None]:
    try:
        yield
    except LayerError as error:
        raise LayerError(f"{layer.name}: {error}" if layer.name else str(error)) from error
