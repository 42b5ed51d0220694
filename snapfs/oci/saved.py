"""Finding one image in an OCI layout, or in an archive that `docker save` wrote."""

import os
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from typing import Any

from snapfs.errors import NotFoundError, UnsupportedError
from snapfs.oci import manifest
from snapfs.oci.blobs import Blobs, MissingBlobError, open_blobs, read_json
from snapfs.oci.flatten import LayerError
from snapfs.oci.manifest import CONFIGS, MANIFESTS, Image, Json, platform_of, this_platform
from snapfs.text import printable

_PREFIXES = ("oci", "oci-archive", "docker-archive")
_NAMES = ("org.opencontainers.image.ref.name", "io.containerd.image.name")

# The images for this platform, each with its variant, such as v7.
_Candidates = Iterator[tuple[Image, str | None]]


def image_at(spec: str) -> Image | None:
    """Return the image that a value of --rootfs names, or None for a plain directory or tar."""
    prefix, _, rest = spec.partition(":")
    if prefix not in _PREFIXES or not rest:
        if not os.path.exists(spec):
            raise NotFoundError(
                "there is no such file or directory. Give a directory, a tar file, oci:DIR[:TAG] "
                "or docker-archive:FILE. For an image in a registry, give docker://HOST/NAME:TAG."
            )
        return None
    # Paths and tags may both hold colons: the path is the longest prefix that exists.
    path = rest
    while not os.path.exists(path):
        path, colon, _ = path.rpartition(":")
        if not colon:
            raise NotFoundError("there is no such file or directory. Check the path.")
    return find_image(open_blobs(path), rest[len(path) + 1 :] or None)


def find_image(blobs: Blobs, tag: str | None) -> Image:
    others: list[str] = []  # The platforms of the images that were skipped.
    has_index = blobs.size("index.json") is not None
    with manifest.checking_fields():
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
        raise manifest.wrong_platform(others)
    return image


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
        return read_json(blobs, manifest.blob_name(digest), digest)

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
    for top, item in manifest.manifests_in(read, _tagged(listed, names, tag)):
        if top is matched:  # Within one image's own index, the first match wins.
            continue
        if "platform" in item and (platform := platform_of(item["platform"])) != this_platform():
            others.append(platform)  # Its blobs may well be missing.
            continue
        found = manifest.read_as(read, item, MANIFESTS)
        if item is not top and manifest.is_artifact(found):
            continue
        config = manifest.read_as(read, found["config"], CONFIGS)
        if (platform := platform_of(config)) != this_platform():
            others.append(platform)
            continue
        image, matched = manifest.image_of(found, read, blobs), top
        yield image, item.get("platform", config).get("variant")


def _saved_images(blobs: Blobs, tag: str | None, others: list[str]) -> _Candidates:
    listed = read_json(blobs, "manifest.json")
    for item in _tagged(listed, [item.get("RepoTags") or [] for item in listed], tag):
        digest = manifest.digest_in(item["Config"].removesuffix(".json"))
        if digest is None:
            raise LayerError(f"{printable(item['Config'])} is not named by its digest")
        config = read_json(blobs, item["Config"], digest)
        if (platform := platform_of(config)) == this_platform():
            image = manifest.assemble(
                blobs, digest, config, [(name, None) for name in item["Layers"] or []]
            )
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
