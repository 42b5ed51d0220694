"""What the chart tells the installer. An annotation of its pod holds this as JSON."""

import re
from itertools import permutations
from pathlib import Path
from typing import Any

import msgspec

from snapfs.errors import UsageError

CONTAINERD_SOCKET = "/run/containerd/containerd.sock"


class ContainerdValues(msgspec.Struct, rename="camel", forbid_unknown_fields=True):
    socket: str = CONTAINERD_SOCKET
    configure: bool = True
    file: str = ""  # The file to edit, if that is not the one that containerd was started with.
    inherit: str = "runc"  # The handler whose settings snapfs's handler starts from.
    restart: list[str] = msgspec.field(default_factory=["systemctl", "restart", "containerd"].copy)
    restart_seconds: float = 120


class InstallValues(msgspec.Struct, rename="camel", forbid_unknown_fields=True):
    settings: dict[str, Any]
    root: str = "/opt/snapfs"
    state: str = "/var/lib/snapfs"
    cache: str = "/var/cache/snapfs"
    socket: str = "/run/snapfs/snapshotter.sock"
    env: dict[str, str] = {}
    metrics: str = ""
    # The pod's folders at which the Secrets are mounted. The first has the store's credentials.
    secret: str = ""
    key_secret: str = ""
    signing_secret: str = ""
    key_command: str = ""
    allowed_signers: str = ""  # The text of that file.
    remove: bool = False
    containerd: ContainerdValues = msgspec.field(default_factory=ContainerdValues)


def read(path: Path) -> InstallValues:
    try:
        values = msgspec.json.decode(path.read_bytes(), type=InstallValues)
    except msgspec.DecodeError as error:
        raise UsageError(
            f"the chart's values are wrong: {error}. Use a chart and an image of one version."
        ) from None
    folders = values.root, values.state, values.cache
    for name in (*folders, values.socket):
        # These paths end up in #! lines and in overlayfs's options, which have no quoting.
        if not re.fullmatch(r"(/[\w@+-][\w.@+-]*|/\.[\w@+-][\w.@+-]*)+", name) or len(name) > 80:
            raise UsageError(
                f"{name[:100]!r} can't be a path of snapfs on the node. Give an absolute path of "
                "up to 80 letters, digits and _.@+- without a slash at its end."
            )
    if any(Path(one).is_relative_to(other) for one, other in permutations(folders, 2)):
        raise UsageError("the values paths.root, paths.state and cache.folder must not overlap.")
    for name in values.env:
        if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
            raise UsageError(f"{name[:100]!r} in the value env is not the name of a variable.")
    return values
