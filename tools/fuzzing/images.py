"""Fuzzing targets for the parsers of CRIU's images and of container images."""

import gzip
import hashlib
import io
import json
import socket
import tarfile

import zstandard

from snapfs.errors import SnapfsError
from snapfs.oci import flatten, layer, manifest, saved
from snapfs.restore.criu import images, pagemaps, ports
from snapfs.restore.criu.fields import (
    MAP_ANONYMOUS,
    MAP_PRIVATE,
    PE_LAZY,
    PE_PRESENT,
    TCP_LISTEN,
    FdTypes,
    FileEntry,
    InetSkEntry,
    MmEntry,
    PagemapEntry,
    PagemapHead,
    PstreeEntry,
    VmaEntry,
)
from snapfs.restore.criu.protobuf import encode
from snapfs.restore.errors import ImageError
from tools.fuzzing import Target
from tools.fuzzing.stored import CUT

# A few bytes of a compressed layer can expand to gigabytes. That is valid, but too slow to fuzz.
MOST_BLOCKS = 200


def files(data):
    for file in images.parse_files(data):
        if file.type == FdTypes.INETSK:
            ports._bound(file.details)


def criu(parse, kind, *messages):
    return Target(parse, (ImageError,), [images.build(kind, map(encode, messages))])


def layers(data):
    flat = flatten.Flattener()
    for stored in data.split(CUT):
        members = []
        for entry, blocks in layer.entries(layer.Layer("", [stored].__iter__, len(stored))):
            members.append(flatten.Member(entry, 1))
            if any(count > MOST_BLOCKS for count, _ in enumerate(blocks)):
                return
        flat.apply(members, True)
    for entry, _ in flat:
        assert b".." not in entry.path.split(b"/") and not entry.path.startswith(b"/")


def tar_headers(data):
    """Like `layers`, with each header's checksum corrected first."""
    blocks = [bytearray(data[at : at + 512].ljust(512, b"\0")) for at in range(0, len(data), 512)]
    for block in blocks:
        if block[257:262] == b"ustar":
            block[148:156] = b"%06o\0 " % (sum(block[:148]) + sum(block[156:]) + 256)
    layers(b"".join(blocks) + bytes(1024))


def tar(form, *members):
    with tarfile.open(fileobj=(out := io.BytesIO()), mode="w", format=form) as archive:
        for name, kind, more in members:
            header = tarfile.TarInfo(name)
            header.type = kind
            for field, value in more.items():
                setattr(header, field, value)
            archive.addfile(header, io.BytesIO(b"x" * header.size))
        return out.getvalue() + bytes(1024)


class Documents:
    """An image's JSON files. In each, `@` stands for the digest of the next."""

    def __init__(self, first, data):
        self._files, digest = {}, ""
        for text in reversed(data.split(CUT)):
            text = text.replace(b"@", digest.encode())
            digest = hashlib.sha256(text).hexdigest()
            self._files[f"blobs/sha256/{digest}"] = self._files[first] = text

    def size(self, name):
        return len(self._files[name]) if name in self._files else None

    def offset(self, name):
        return 0

    def read(self, name):
        yield self._files[name]


def documents(first, *seed):
    return Target(
        lambda data: saved.find_image(Documents(first, data), None),
        (SnapfsError,),
        [CUT.join(json.dumps(part).encode() for part in seed)],
    )


def _link(kind):
    return {"mediaType": f"application/vnd.oci.image.{kind}", "digest": "sha256:@", "size": 2}


_PAX = {"SCHILY.xattr.user.a": "b", "mtime": "1.5"}
_LOWER = tar(
    tarfile.PAX_FORMAT,
    ("d/a", tarfile.REGTYPE, {"size": 3, "pax_headers": _PAX}),
    ("h", tarfile.LNKTYPE, {"linkname": "/d/a"}),
    ("s", tarfile.SYMTYPE, {"linkname": "d"}),
)
_UPPER = tar(
    tarfile.GNU_FORMAT,
    ("s/.wh.a", tarfile.REGTYPE, {}),
    ("d/.wh..wh..opq", tarfile.REGTYPE, {}),
    ("c" * 120, tarfile.CHRTYPE, {"devmajor": 1}),
)
_SPARSE = {"GNU.sparse.map": "0,1,9,2", "GNU.sparse.size": "20"}
_HOLES = tar(tarfile.PAX_FORMAT, ("f", tarfile.REGTYPE, {"size": 3, "pax_headers": _SPARSE}))
_PLATFORM = dict(zip(("os", "architecture"), manifest.this_platform().split("/"), strict=False))
_CONFIG = _PLATFORM | {
    "rootfs": {"diff_ids": ["sha256:@"]},
    "config": {"Cmd": ["a"], "Env": ["A=b"], "User": "a"},
}
_PROCESS = {PstreeEntry.PID: 7, PstreeEntry.PGID: 7, PstreeEntry.SID: 7, PstreeEntry.THREADS: 8}
_RUN = {
    PagemapEntry.VADDR: 4096,
    PagemapEntry.COMPAT_NR_PAGES: 2,
    PagemapEntry.FLAGS: PE_PRESENT | PE_LAZY,
    PagemapEntry.NR_PAGES: 2,
}
_LISTENER = {
    InetSkEntry.FAMILY: socket.AF_INET,
    InetSkEntry.TYPE: socket.SOCK_STREAM,
    InetSkEntry.STATE: TCP_LISTEN,
    InetSkEntry.SRC_PORT: 80,
    InetSkEntry.SRC_ADDR: 1,
}
_MAPPING = {VmaEntry.START: 4096, VmaEntry.END: 8192, VmaEntry.FLAGS: MAP_PRIVATE | MAP_ANONYMOUS}

TARGETS = {
    "criu-pstree": criu(images.parse_tree, "pstree", _PROCESS),
    "criu-pagemap": criu(images.parse_pagemap, "pagemap", {PagemapHead.PAGES_ID: 1}, _RUN),
    "criu-files": criu(
        files,
        "files",
        {FileEntry.TYPE: FdTypes.INETSK, FileEntry.ID: 1, FileEntry.ISK: encode(_LISTENER)},
        {FileEntry.TYPE: FdTypes.REG, FileEntry.REG: b""},
    ),
    "criu-mm": criu(
        pagemaps.parse_lazy_mappings, "mm", {MmEntry.EXE_FILE_ID: 1, MmEntry.VMAS: encode(_MAPPING)}
    ),
    "layers": Target(
        layers,
        (SnapfsError,),
        [_LOWER + CUT + _UPPER, gzip.compress(_LOWER, mtime=0) + CUT + zstandard.compress(_UPPER)],
    ),
    "tar-headers": Target(
        tar_headers, (SnapfsError,), [t[:-1024] for t in (_LOWER, _UPPER, _HOLES)]
    ),
    "oci-layout": documents(
        "index.json",
        {"manifests": [_link("manifest.v1+json") | {"platform": _PLATFORM, "annotations": {}}]},
        {"config": _link("config.v1+json"), "layers": []},
        _CONFIG | {"rootfs": {}},
    ),
    "docker-archive": documents(
        "manifest.json",
        [{"Config": "blobs/sha256/@", "RepoTags": ["a:b"], "Layers": ["blobs/sha256/@"]}],
        _CONFIG,
        {},
    ),
}
