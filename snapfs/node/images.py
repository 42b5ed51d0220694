"""How the wrapper and the snapshotter name an image: by the chain id of its layers.

A chain id is a digest over the uncompressed content of a layer and of all layers below it. So it
identifies a root filesystem, whatever the image is called and however it was compressed.
"""

import re

from snapfs.format.ref import Ref

NAME = "node-images"
# The snapshotter writes the image's chain id to this file, beside a container's upper folder.
CHAIN_FILE = "chain"
# Every distribution names its sandbox image like registry.k8s.io/pause or rancher/mirrored-pause.
_PAUSE = re.compile(r".*/([^/:@]*-)?pause(-[^/:@]*)?[:@][^/]*")


def ref_of(chain: str) -> Ref:
    """Return the ref of the snapshot whose `rootfs/` is these layers, flattened."""
    return Ref.parse_name(f"{NAME}:{chain.rpartition(':')[2][:128]}")


def is_pause(name: str) -> bool:
    return bool(_PAUSE.fullmatch(name))
