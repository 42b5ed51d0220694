"""Builders for small layers, OCI layouts and `docker save` archives."""

import gzip
import hashlib
import io
import json
import tarfile

from snapfs.oci.manifest import this_platform

OCI = "application/vnd.oci.image."
ARCHITECTURE = this_platform().partition("/")[2]


def member(name, kind=tarfile.REGTYPE, data=b"", **fields):
    header = tarfile.TarInfo(name)
    header.type, header.size, header.mtime = kind, len(data), 1_000_000
    header.mode = 0o644 if kind == tarfile.REGTYPE else 0o755
    for field, value in fields.items():
        setattr(header, field, value)
    return header, data


def file(name, data=b"", **fields):
    return member(name, data=data, **fields)


def folder(name, **fields):
    return member(name, tarfile.DIRTYPE, **fields)


def symlink(name, target):
    return member(name, tarfile.SYMTYPE, linkname=target)


def hardlink(name, target):
    return member(name, tarfile.LNKTYPE, linkname=target)


def tar(*members):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", encoding="utf-8") as archive:
        for header, data in members:
            archive.addfile(header, io.BytesIO(data))
    return buffer.getvalue()


def digest(data):
    return "sha256:" + hashlib.sha256(data).hexdigest()


def configuration(layers, architecture=ARCHITECTURE, **settings):
    rootfs = {"type": "layers", "diff_ids": [digest(layer) for layer in layers]}
    return {"os": "linux", "architecture": architecture, "config": settings, "rootfs": rootfs}


class Layout:
    def __init__(self, path):
        self.path = path
        self.tagged = []
        (path / "blobs/sha256").mkdir(parents=True)
        (path / "oci-layout").write_text('{"imageLayoutVersion": "1.0.0"}')

    def __str__(self):
        return f"oci:{self.path}"

    def file_of(self, data):
        return self.path / "blobs" / digest(data).replace(":", "/")

    def blob(self, kind, data):
        data = data if isinstance(data, bytes) else json.dumps(data).encode()
        self.file_of(data).write_bytes(data)
        return {"mediaType": OCI + kind, "digest": digest(data), "size": len(data)}

    def manifest(self, layers, kind="layer.v1.tar+gzip", compress=None, config=None, **settings):
        compress = compress or (lambda layer: gzip.compress(layer, 1, mtime=0))
        manifest = {
            "schemaVersion": 2,
            "config": self.blob("config.v1+json", config or configuration(layers, **settings)),
            "layers": [self.blob(kind, compress(layer)) for layer in layers],
        }
        return self.blob("manifest.v1+json", manifest)

    def tag(self, item, name="latest"):
        names = {"org.opencontainers.image.ref.name": name} if name else {}
        self.tagged.append(item | {"annotations": names})
        index = {"schemaVersion": 2, "manifests": self.tagged}
        (self.path / "index.json").write_text(json.dumps(index))
        return self

    def add(self, *layers, tag="latest", **options):
        return self.tag(self.manifest(layers, **options), tag)


def docker_save(layers, new, **settings):
    """The archive of Docker 25 and later if `new`, else the one with a folder for each layer."""
    config = json.dumps(configuration(layers, **settings)).encode()
    if new:
        *names, config_name = (f"blobs/sha256/{digest(data)[7:]}" for data in (*layers, config))
    else:
        names = [f"{number:064x}/layer.tar" for number in range(len(layers))]
        config_name = f"{digest(config)[7:]}.json"
    members = [file(config_name, config), file("repositories", b"{}")]
    for name, layer in zip(names, layers, strict=True):
        first = names[layers.index(layer)]
        members.append(file(name, layer) if name == first else symlink(name, f"../{first}"))
    manifest = [{"Config": config_name, "RepoTags": ["app:v1"], "Layers": names}]
    return tar(*members, file("manifest.json", json.dumps(manifest).encode()))
