"""The process that publishes layers. It answers each job on stdin with a line on stdout.

It runs at a low priority, and its memory and its hold on the GIL are not the service's.
"""

import os
import stat
import sys
import threading
import time
from contextlib import suppress

from snapfs import protocol, tuning
from snapfs.errors import CorruptError, NotFoundError, SnapfsError
from snapfs.format import description
from snapfs.format.ref import Ref
from snapfs.node.images import NAME, ref_of
from snapfs.node.snapshotter.layers import holding
from snapfs.node.snapshotter.publishing import Done, LayerJob
from snapfs.oci.layer import HOST_XATTRS
from snapfs.oci.upper import overlaid
from snapfs.publish import tree
from snapfs.publish.writer import Writer
from snapfs.reader import Reader
from snapfs.restore.description import Description, ImageSettings
from snapfs.telemetry import logs


def publish(job: LayerJob) -> Done:
    """Store the layer, flattened with all below it, unless the store has it in good order."""
    ref = ref_of(job.chain)
    with holding(job.folder), Reader(job.settings) as reader:
        if _is_stored(reader, ref):
            return Done()
        files = os.path.join(job.folder, "fs")
        if job.parent_chain:
            parent = Ref(NAME, id=job.parent_id) if job.parent_id else ref_of(job.parent_chain)
            flat = overlaid(reader.open(parent, hot=False), b"rootfs", files)
        else:
            flat = _lowest(tree.Scan(files))
        described = description.to_json(Description(image=ImageSettings()))
        with Writer(job.settings) as writer:
            done = tree.publish_tree(writer, ref, tree.merge({b"rootfs": flat}), described)
    return Done(uploaded_bytes=done["uploaded_bytes"])


def _is_stored(reader: Reader, ref: Ref) -> bool:
    with suppress(NotFoundError, CorruptError):
        snapshot = reader.open(ref, hot=False)
        if reader.repository.records.damaged_packs().intersection(snapshot.head.packs):
            return False  # Publishing it again is the repair.
        return snapshot.head.kind == "image" and snapshot.find(b"rootfs") is not None
    return False


def _lowest(layer: tree.Tree) -> tree.Tree:
    """Show a layer as an overlay does when nothing lies below it."""
    for entry, load in layer:
        if not (stat.S_ISCHR(entry.mode) and entry.device == (0, 0)):  # That is a whiteout.
            xattrs = tuple(item for item in entry.xattrs if not item[0].startswith(HOST_XATTRS))
            yield entry._replace(xattrs=xattrs), load


def main() -> None:
    def end_with(service: int) -> None:
        while os.getppid() == service:
            time.sleep(1)
        os._exit(1)

    threading.Thread(target=end_with, args=[os.getppid()], daemon=True).start()
    tuning.for_any_process()
    for line in sys.stdin.buffer:
        job = protocol.decode(line, LayerJob)
        logs.configure(job.settings)
        try:
            done = publish(job)
        except SnapfsError as error:
            done = Done.of(error)
        except OSError as error:
            done = Done.of(SnapfsError(str(error)))
        sys.stdout.buffer.write(protocol.encode(done))
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    main()
