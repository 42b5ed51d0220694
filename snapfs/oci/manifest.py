"""The documents of an image: its index, its manifest and its configuration."""

import os
import posixpath
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

from snapfs.errors import UnsupportedError
from snapfs.oci.blobs import Blobs, MissingBlobError
from snapfs.oci.flatten import LayerError
from snapfs.oci.layer import Layer
from snapfs.oci.stream import is_digest
from snapfs.text import printable

# Docker itself stops at 127 layers, and an index lists a dozen platforms.
MAX_LAYERS = 1000
MAX_MANIFESTS = 1000

_OCI, _DOCKER = "application/vnd.oci.image.", "application/vnd.docker."
INDEXES = (_OCI + "index.v1+json", _DOCKER + "distribution.manifest.list.v2+json")
MANIFESTS = (_OCI + "manifest.v1+json", _DOCKER + "distribution.manifest.v2+json")
CONFIGS = (_OCI + "config.v1+json", _DOCKER + "container.image.v1+json")
_LAYERS = (
    *(
        f"{_OCI}layer.{kind}v1.tar{compression}"
        for kind in ("", "nondistributable.")
        for compression in ("", "+gzip", "+zstd")
    ),
    *(
        f"{_DOCKER}image.rootfs.{kind}diff.tar{compression}"
        for kind in ("", "foreign.")
        for compression in ("", ".gzip", ".zstd")
    ),
)
_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64", "i686": "386", "armv7l": "arm"}
# For 32-bit ARM, the variants that armv7l can run, the best first. Of any other architecture the
# lowest variant is taken, which all of its processors can run.
_ARM_VARIANTS = ("v7", "", "v6", "v5")

Json = dict[str, Any]
ReadDocument = Callable[[Json], Any]  # Returns the checked JSON that a descriptor points at.


class Image(NamedTuple):
    id: str  # The digest of its configuration, which holds the digests of its layers.
    settings: Json
    layers: list[Layer]


def this_platform() -> str:
    machine = os.uname().machine
    return f"linux/{_ARCHITECTURES.get(machine, machine)}"


def choose(top: Json, read: ReadDocument) -> Json:
    """Return this platform's manifest, of those that the descriptor `top` is or leads to.

    A configuration is read only for an entry of an index that doesn't state its platform.
    """
    others = []
    for _, item in manifests_in(read, [top]):
        if "platform" in item and (platform := platform_of(item["platform"])) != this_platform():
            others.append(platform)
            continue
        manifest: Json = read_as(read, item, MANIFESTS)
        if item is top or "platform" in item:
            _blob(manifest["config"], CONFIGS)
            return manifest
        if is_artifact(manifest):
            continue
        if (platform := platform_of(read_as(read, manifest["config"], CONFIGS))) == this_platform():
            return manifest
        others.append(platform)
    raise wrong_platform(others)


def is_artifact(manifest: Json) -> bool:
    """Say whether a manifest is that of a signature or the like, which an index may list too."""
    return manifest["config"].get("mediaType") not in CONFIGS


def image_of(manifest: Json, read: ReadDocument, blobs: Blobs) -> Image:
    config = read_as(read, manifest["config"], CONFIGS)
    if (platform := platform_of(config)) != this_platform():
        raise wrong_platform([platform])
    layers = [(_blob(layer, _LAYERS), layer["size"]) for layer in manifest["layers"] or []]
    return assemble(blobs, manifest["config"]["digest"], config, layers)


@contextmanager
def checking_fields() -> Iterator[None]:
    try:
        yield
    except (AttributeError, KeyError, TypeError) as error:
        raise LayerError(f"its manifest lacks a field or has a wrong one ({error})") from error


def manifests_in(read: ReadDocument, items: list[Json]) -> Iterator[tuple[Json, Json]]:
    """Yield (item, manifest) for each manifest that one of `items` is or leads to."""
    waiting = [(item, item) for item in reversed(items)]
    for _ in range(MAX_MANIFESTS):
        if not waiting:
            return
        top, item = waiting.pop()
        if item.get("mediaType") in INDEXES:
            listed = sorted(read_as(read, item, INDEXES)["manifests"], key=_preference)
            waiting += [(top, inner) for inner in reversed(listed)]
        else:
            yield top, item
    raise LayerError(f"it lists more than {MAX_MANIFESTS:,} manifests, which is the limit")


def _preference(item: Json) -> tuple[int, str]:
    """Order the entries of an index by how well their variants suit this machine."""
    variant = str((item.get("platform") or {}).get("variant") or "")
    if this_platform() != "linux/arm":
        return 0, "" if variant in ("v1", "v8") else variant  # Those are the defaults.
    return (*_ARM_VARIANTS, variant).index(variant), variant


def assemble(
    blobs: Blobs, digest: str, config: Json, stored: list[tuple[str, int | None]]
) -> Image:
    diff_ids = config["rootfs"].get("diff_ids") or []
    if len(stored) > MAX_LAYERS:
        raise LayerError(f"it has more than {MAX_LAYERS:,} layers, which is the limit")
    if len(diff_ids) != len(stored):
        raise LayerError(f"it lists {len(stored)} layers, but {len(diff_ids)} diff ids")
    layers = []
    for number, ((blob, promised), diff_id) in enumerate(zip(stored, diff_ids, strict=True), 1):
        name, size = f"layer {number} ({printable(blob[:33])}...)", blobs.size(blob)
        if size is None:
            raise MissingBlobError(f"{name} is missing")
        if promised is not None and size != promised:
            state = "truncated" if size < promised else "too long"
            raise LayerError(f"{name} is {state}: it has {size:,} bytes, not {promised:,}")
        own = digest_in(blob) if blob.startswith("blobs/") else None
        read = partial(blobs.read, blob)
        layers.append(Layer(name, read, size, own, str(diff_id), blobs.offset(blob)))
    return Image(digest, _settings(config.get("config") or {}), layers)


def _settings(config: Json) -> Json:
    settings: Json = {}
    for key, field, kind in (
        ("entrypoint", "Entrypoint", list),
        ("command", "Cmd", list),
        ("env", "Env", list),
        ("user", "User", str),
        ("workdir", "WorkingDir", str),
    ):
        if value := config.get(field):
            if not isinstance(value, kind) or not all(isinstance(part, str) for part in value):
                raise TypeError(field)
            settings[key] = value
    return settings


def _blob(item: Json, media_types: tuple[str, ...]) -> str:
    if item.get("mediaType") not in media_types:
        raise UnsupportedError(
            f"it uses the media type {printable(str(item.get('mediaType')))}, which snapfs doesn't "
            "know. Export it as an ordinary, unencrypted OCI or Docker image."
        )
    if not is_digest(item["digest"]):
        raise LayerError(f"{printable(item['digest'][:80])} is not a sha256 or sha512 digest")
    return blob_name(item["digest"])


def blob_name(digest: str) -> str:
    return "blobs/" + digest.replace(":", "/")


def read_as(read: ReadDocument, item: Json, media_types: tuple[str, ...]) -> Any:
    _blob(item, media_types)
    return read(item)


def digest_in(name: str) -> str | None:
    """Return the digest that a name such as `blobs/sha256/HEX`, `sha256:HEX` or `HEX` promises."""
    value = posixpath.basename(name).rpartition(":")[2]
    return next(filter(is_digest, (f"sha256:{value}", f"sha512:{value}")), None)


def platform_of(fields: Json) -> str:
    system, architecture = fields.get("os"), fields.get("architecture")
    if not system and not architecture:
        return this_platform()
    return f"{system}/{_ARCHITECTURES.get(str(architecture), architecture)}"


def wrong_platform(platforms: list[str]) -> UnsupportedError:
    # Attestations are listed as images for unknown/unknown.
    found = printable(", ".join(sorted(set(platforms) - {"unknown/unknown"}))) or "no platform"
    return UnsupportedError(
        f"it is for {found}, and this machine is {this_platform()}. "
        f"Build or pull it with --platform {this_platform()}."
    )
