"""Finding one image, its settings and its layers, in a layout, a saved archive or a registry."""

import os
import posixpath
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from typing import Any, NamedTuple

from snapfs.errors import NotFoundError, UnsupportedError
from snapfs.oci.blobs import Blobs, MissingBlobError, read_json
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
_CONFIGS = (_OCI + "config.v1+json", _DOCKER + "container.image.v1+json")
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
_NAMES = ("org.opencontainers.image.ref.name", "io.containerd.image.name")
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


# The images for this platform, each with its variant, such as v7.
_Candidates = Iterator[tuple[Image, str | None]]


def this_platform() -> str:
    machine = os.uname().machine
    return f"linux/{_ARCHITECTURES.get(machine, machine)}"


def find_image(blobs: Blobs, tag: str | None) -> Image:
    others: list[str] = []  # The platforms of the images that were skipped.
    has_index = blobs.size("index.json") is not None
    with checking_fields():
        # A new `docker save` has both. Only manifest.json is there for an image saved by its id.
        if blobs.size("manifest.json") is not None:
            image = _only(_saved_images(blobs, tag, others))
            if not image and has_index:
                # Of several platforms, manifest.json lists one. The index lists them all, even
                # those that were never pulled, and so were not saved.
                with suppress(MissingBlobError):
                    image = _only(_layout_images(blobs, tag, []))
        elif has_index:
            image = _only(_layout_images(blobs, tag, others))
        else:
            raise UnsupportedError(
                "it has no index.json or manifest.json, so it is neither an OCI layout nor the "
                "output of `docker save`. Give a plain directory or tar file without a prefix."
            )
    if image is None:
        raise _wrong_platform(others)
    return image


def choose(top: Json, read: ReadDocument) -> Json:
    """Return this platform's manifest, of those that the descriptor `top` is or leads to.

    A configuration is read only for an entry of an index that doesn't state its platform.
    """
    others = []
    for _, item in _manifests(read, [top]):
        if "platform" in item and (platform := _platform(item["platform"])) != this_platform():
            others.append(platform)
            continue
        manifest: Json = _read(read, item, MANIFESTS)
        _blob(manifest["config"], _CONFIGS)
        if item is top or "platform" in item:
            return manifest
        if (platform := _platform(read(manifest["config"]))) == this_platform():
            return manifest
        others.append(platform)
    raise _wrong_platform(others)


def image_of(manifest: Json, read: ReadDocument, blobs: Blobs) -> Image:
    config = _read(read, manifest["config"], _CONFIGS)
    if (platform := _platform(config)) != this_platform():
        raise _wrong_platform([platform])
    layers = [(_blob(layer, _LAYERS), layer["size"]) for layer in manifest["layers"] or []]
    return _image(blobs, manifest["config"]["digest"], config, layers)


@contextmanager
def checking_fields() -> Iterator[None]:
    try:
        yield
    except (AttributeError, KeyError, TypeError) as error:
        raise LayerError(f"its manifest lacks a field or has a wrong one ({error})") from error


def _only(candidates: _Candidates) -> Image | None:
    """Return the first image. Fail if a different one has the same platform and variant."""
    for first, variant in candidates:
        # The rest may be signatures, or lack their blobs.
        with suppress(LayerError, UnsupportedError):
            if any(image.id != first.id and own == variant for image, own in candidates):
                raise NotFoundError(
                    f"it has several images for {this_platform()}, and no tag tells them apart. "
                    "Save only the one you want, or give each its own tag."
                )
        return first
    return None


def _layout_images(blobs: Blobs, tag: str | None, others: list[str]) -> _Candidates:
    @cache
    def read_once(digest: str) -> Any:
        return read_json(blobs, _name_of(digest), digest)

    def read(item: Json) -> Any:
        return read_once(item["digest"])

    listed = read_json(blobs, "index.json")["manifests"] or []
    names = [
        [item["annotations"][key] for key in _NAMES if key in (item.get("annotations") or ())]
        for item in listed
    ]
    if tag is None and len({item["digest"] for item in listed}) == 1:
        names = [[]] * len(listed)  # It is one image, however many tags it has.
    matched = None
    for top, item in _manifests(read, _tagged(listed, names, tag)):
        if top is matched:  # Within one image's own index, the first match wins.
            continue
        if "platform" in item and (platform := _platform(item["platform"])) != this_platform():
            others.append(platform)  # Its blobs may well be missing.
            continue
        manifest = _read(read, item, MANIFESTS)
        config = _read(read, manifest["config"], _CONFIGS)
        if (platform := _platform(config)) != this_platform():
            others.append(platform)
            continue
        image, matched = image_of(manifest, read, blobs), top
        yield image, item.get("platform", config).get("variant")


def _saved_images(blobs: Blobs, tag: str | None, others: list[str]) -> _Candidates:
    listed = read_json(blobs, "manifest.json")
    for item in _tagged(listed, [item.get("RepoTags") or [] for item in listed], tag):
        digest = _digest_in(item["Config"].removesuffix(".json"))
        if digest is None:
            raise LayerError(f"{printable(item['Config'])} is not named by its digest")
        config = read_json(blobs, item["Config"], digest)
        if (platform := _platform(config)) == this_platform():
            image = _image(blobs, digest, config, [(name, None) for name in item["Layers"] or []])
            yield image, config.get("variant")
        else:
            others.append(platform)


def _tagged(listed: list[Json], names: list[list[str]], tag: str | None) -> list[Json]:
    """Return the items with this tag. With no tag, return all if they have the same names."""
    if not listed:
        raise NotFoundError("it holds no image. Build or save the image again.")
    if tag is None and all(own == names[0] for own in names):
        return listed
    wanted = tag or "latest"
    for matches in (wanted.__eq__, lambda name: name.endswith((f":{wanted}", f"/{wanted}"))):
        found = [
            (item, own) for item, own in zip(listed, names, strict=True) if any(map(matches, own))
        ]
        if found and all(own == found[0][1] for _, own in found):
            return [item for item, _ in found]
    known = printable(", ".join(sorted({name for own in names for name in own})[:20]))
    problem = f"it has no single image tagged {printable(tag)}" if tag else "it has several images"
    advice = f"Add one of these after a colon: {known}" if known else "It has no tags: give none."
    raise NotFoundError(f"{problem}. {advice}")


def _manifests(read: ReadDocument, items: list[Json]) -> Iterator[tuple[Json, Json]]:
    """Yield (item, manifest) for each manifest that one of `items` is or leads to."""
    waiting = [(item, item) for item in reversed(items)]
    for _ in range(MAX_MANIFESTS):
        if not waiting:
            return
        top, item = waiting.pop()
        if item.get("mediaType") in INDEXES:
            listed = sorted(_read(read, item, INDEXES)["manifests"], key=_preference)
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


def _image(blobs: Blobs, digest: str, config: Json, stored: list[tuple[str, int | None]]) -> Image:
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
        own = _digest_in(blob) if blob.startswith("blobs/") else None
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
    return _name_of(item["digest"])


def _name_of(digest: str) -> str:
    return "blobs/" + digest.replace(":", "/")


def _read(read: ReadDocument, item: Json, media_types: tuple[str, ...]) -> Any:
    _blob(item, media_types)
    return read(item)


def _digest_in(name: str) -> str | None:
    """Return the digest that a name such as `blobs/sha256/HEX`, `sha256:HEX` or `HEX` promises."""
    value = posixpath.basename(name).rpartition(":")[2]
    return next(filter(is_digest, (f"sha256:{value}", f"sha512:{value}")), None)


def _platform(fields: Json) -> str:
    system, architecture = fields.get("os"), fields.get("architecture")
    if not system and not architecture:
        return this_platform()
    return f"{system}/{_ARCHITECTURES.get(str(architecture), architecture)}"


def _wrong_platform(platforms: list[str]) -> UnsupportedError:
    # Attestations are listed as images for unknown/unknown.
    found = printable(", ".join(sorted(set(platforms) - {"unknown/unknown"}))) or "no platform"
    return UnsupportedError(
        f"it is for {found}, and this machine is {this_platform()}. "
        f"Build or pull it with --platform {this_platform()}."
    )
