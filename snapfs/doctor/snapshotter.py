"""Checks of lazy images: containerd's settings for pulls, `snapfs node`, and its mount."""

import os
from collections.abc import Iterator
from contextlib import suppress

from snapfs.doctor.finding import Finding, finding
from snapfs.errors import NotFoundError, SnapfsError
from snapfs.mount import mountinfo, orders
from snapfs.node import containerd
from snapfs.node.install import handler
from snapfs.node.install.files import toml_key
from snapfs.node.install.handler import NAME, PLATFORM, PROXY, Table
from snapfs.node.snapshotter.lookups import NO_IMAGE

# A mount that works gives up on the store after 5 s, and says so.
TIMEOUT = 10.0

_EFFECTS = {
    "disable_snapshot_annotations": "each layer takes round trips of its own, or is downloaded",
    "discard_unpacked_layers": "a pod can't use an image that another runtime has pulled",
}
_SERVICE = "Start `snapfs node` on the node itself, or look at the log of its pod."


def check(address: str, release: tuple[int, ...], chosen: str, dump: Table) -> Iterator[Finding]:
    """`chosen` is the snapshotter that the handler names, if it names one."""
    pulls = handler.lookup(dump, handler.images_key(dump["version"]))
    proxy = handler.lookup(dump, PROXY)
    if (chosen := chosen or pulls.get("snapshotter", "")) != NAME:
        detail = f"the handler uses {chosen or 'overlayfs'}, so images are downloaded as usual"
        fix = f'Set snapshotter = "{NAME}" in the handler, and run `snapfs node`.'
        yield finding("snapshotter", "absent", detail, fix)
        return
    yield (service := _service(address, proxy))
    yield from _pulls(release, pulls, dump)
    if service["status"] == "ok":
        yield _mount(proxy.get("exports", {}).get("root", ""))


def _service(address: str, proxy: Table) -> Finding:
    socket = proxy.get("address", "")
    if proxy.get("type") != "snapshot" or containerd.snapshotter_failure(address, NAME):
        detail = f"containerd hasn't loaded a snapshotter {NAME}, so no pod of the handler starts"
        fix = (
            f'Give it a table [{toml_key(PROXY)}] with type = "snapshot" and the address of '
            "`snapfs node`, and restart containerd."
        )
        return finding("snapshotter", "problem", detail, fix)
    if failure := containerd.snapshotter_failure(socket, NAME):
        detail = f"nothing answers at {socket}, so no pod of the handler starts: {failure}"
        return finding("snapshotter", "problem", detail, _SERVICE)
    return finding("snapshotter", "ok", f"answers at {socket}")


def _pulls(release: tuple[int, ...], pulls: Table, dump: Table) -> list[Finding]:
    table = toml_key(handler.images_key(dump["version"]))
    faults = [
        (f"{name} is on, so {_EFFECTS[name]}", f"Set {name} = false in [{table}]")
        for name in handler.SWITCHES
        if pulls.get(name)
    ]
    target = handler.lookup(dump, PLATFORM).get("snapshotter") or pulls.get("snapshotter")
    if (2, 0) <= release < (2, 3) and target != NAME:  # The others follow the handler.
        fix = f'Set snapshotter = "{NAME}" in [{toml_key(PLATFORM)}]'
        faults.append((f"the handler's images are pulled into {target}, and never lazily", fix))
    return [
        finding("pulls", "problem", detail, f"{fix}, and restart containerd.")
        for detail, fix in faults
    ] or [finding("pulls", "ok", "lazy for a pod with io.containerd.cri.runtime-handler: snapfs")]


def _mount(layers: str) -> Finding:
    if not os.path.isdir(layers):
        detail = "containerd doesn't know the folder of the layers, which kubelet asks it for"
        fix = f'Set root = "STATE/node/layers" in [{toml_key(PROXY)}.exports], with your `state`.'
        return finding("images", "warning", detail, fix)
    path = os.path.join(os.path.dirname(os.path.realpath(layers)), "images")
    if not mountinfo.at(path):
        return finding("images", "problem", f"nothing is mounted at {path}", _SERVICE)
    try:
        with suppress(NotFoundError):
            orders.give_soon(path, "find", NO_IMAGE).result(TIMEOUT)
    except TimeoutError:
        fix = "Kill its server, whose keeper then starts another."
        return finding("images", "problem", f"the mount at {path} hangs", fix)
    except SnapfsError as error:
        fix = "Check the store and the credentials of `snapfs node`, and restart it."
        return finding("images", "problem", f"images can't come from the store: {error}", fix)
    return finding("images", "ok", f"the mount at {path} reaches the store")
