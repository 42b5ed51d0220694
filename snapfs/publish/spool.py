"""Copying a tree's files aside, so that their owner may change them while the tree is published."""

import logging
import os
import shutil
import tempfile

from snapfs.publish.files import DiskFile
from snapfs.publish.scan import DiskLoad
from snapfs.publish.tree import Tree

log = logging.getLogger(__name__)

# The copies may take this fraction of the disk's free space, so that other programs keep theirs.
MAX_SHARE = 0.5


def spool(tree: Tree, parent: str) -> tuple[Tree, bool]:
    """Return the same tree, and whether it now reads only copies in a new folder below `parent`.

    Files that come from another snapshot need no copy. Without room, the tree reads the originals.
    """
    items = list(tree)
    files = {
        index: load.file
        for index, (entry, load) in enumerate(items)
        if isinstance(load, DiskLoad) and not entry.link
    }
    needed = sum(file.allocated for file in files.values())
    if needed > shutil.disk_usage(parent).free * MAX_SHARE:
        log.info("%s has no room for copies of %d bytes", parent, needed)
        return items, False
    folder = os.fsencode(tempfile.mkdtemp(dir=os.path.abspath(parent)))
    try:
        copies = {index: _copy(file, b"%s/%d" % (folder, index)) for index, file in files.items()}
    except OSError as error:
        log.info("can't copy files to %s: %s", parent, error)
        shutil.rmtree(folder, ignore_errors=True)
        return items, False
    for index, copy in copies.items():
        items[index] = items[index][0], DiskLoad(copy)
    return items, True


def _copy(file: DiskFile, path: bytes) -> DiskFile:
    with open(path, "xb") as copy:
        for block in file.blocks(0, file.size):
            if isinstance(block, int):
                copy.truncate(copy.seek(block, os.SEEK_CUR))
            else:
                copy.write(block)
    return DiskFile.of(path, os.stat(path))
