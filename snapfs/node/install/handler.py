"""Adding snapfs's handler to the text of containerd's configuration, and taking it out. No I/O.

Each added line ends with a comment, and a line that is replaced stays in the file as a comment. So
removal needs no backup, gives back the same bytes, and keeps what was edited in between.
"""

import tomllib
from collections.abc import Mapping
from typing import Any, NamedTuple

from snapfs.errors import SnapfsError
from snapfs.node.install.files import toml_key, toml_line

NAME = "snapfs"
ANNOTATIONS = "snapfs.io/*"
ADDED = " # Added by snapfs."
REPLACED = "# Replaced by snapfs: "
# The snapshotter learns a layer's chain id from the annotations. The layers are kept because an
# image that another snapshotter has pulled must be unpacked once more.
SWITCHES = "disable_snapshot_annotations", "discard_unpacked_layers"

Table = dict[str, Any]
Key = tuple[str, ...]

PROXY: Key = "proxy_plugins", NAME
_CRI: Key = "plugins", "io.containerd.grpc.v1.cri", "containerd"
_RUNTIME: Key = "plugins", "io.containerd.cri.v1.runtime", "containerd"
_IMAGES: Key = "plugins", "io.containerd.cri.v1.images"
# containerd 2.0 and 2.1 choose the snapshotter of a pull by this table alone. They read it in a
# file of version 2 too, where containerd 1.7 ignores it.
PLATFORM: Key = *_IMAGES, "runtime_platforms", NAME
_OWN = PROXY, PLATFORM, (*_CRI, "runtimes", NAME), (*_RUNTIME, "runtimes", NAME)


class HandlerPaths(NamedTuple):
    wrapper: str
    socket: str
    layers: str


def lookup(config: Mapping[str, Any], key: Key) -> Table:
    for part in key:
        config = config.get(part, {})
    return dict(config)


def runtimes_key(version: int) -> Key:
    return *(_CRI if version < 3 else _RUNTIME), "runtimes"


def images_key(version: int) -> Key:
    return _CRI if version < 3 else _IMAGES


def runtimes(dump: Table) -> Table:
    """Return the handlers in the output of `containerd config dump`."""
    return lookup(dump, runtimes_key(dump["version"]))


def base(dump: Table, inherit: str) -> Table:
    """Return the settings of the handler that snapfs's handler starts from."""
    found = runtimes(dump).get(inherit, {})
    if inherit == NAME or "runc" not in found.get("runtime_type", ""):
        raise SnapfsError(
            f"containerd has no handler {inherit!r} that uses the runc shim. Set the value "
            f"containerd.inherit to one that does. Its handlers are: {', '.join(runtimes(dump))}."
        )
    return _without_empty(found)


def parse(text: str) -> Table:
    try:
        return tomllib.loads(text.removeprefix("\ufeff"))
    except tomllib.TOMLDecodeError as error:
        raise SnapfsError(f"it is not valid TOML: {error}.") from None


def add(text: str, dump: Table, inherit: str, paths: HandlerPaths, version: int = 2) -> str:
    """Return `text` with the handler. `version` is for a file that doesn't say its own."""
    text = remove(text)
    own = parse(text)
    bom, lines = text[: text.startswith("\ufeff")], text.removeprefix("\ufeff").split("\n")
    if own.get("version", 0) >= 2:
        version = own["version"]
    elif "version" in own or own.get("plugins"):
        raise SnapfsError(
            "it has version 1 of the format. Convert it with `containerd config migrate`, or to "
            "version 2 by hand."
        )
    else:
        lines.insert(0, f"version = {version}{ADDED}")

    tables: dict[Key, Table] = {}
    if not _set_in_table(lines, images_key(version), switches := dict.fromkeys(SWITCHES, False)):
        tables[images_key(version)] = switches
    key = runtimes_key(version)
    if dump["version"] < 3 and not lookup(own, key):
        # containerd 1.7 forgets its built-in handler as soon as the file names another.
        tables |= {(*key, n): _without_empty(t) for n, t in runtimes(dump).items() if n != NAME}
    handler: Table = base(dump, inherit) | {"snapshotter": NAME}
    for name in ("pod_annotations", "container_annotations"):
        handler[name] = list(dict.fromkeys([*handler.get(name, []), ANNOTATIONS]))
    handler["options"] = handler.get("options", {}) | {"BinaryName": paths.wrapper}
    tables[*key, NAME] = handler
    tables[PLATFORM] = {"snapshotter": NAME}
    tables[PROXY] = {"type": "snapshot", "address": paths.socket, "exports": {"root": paths.layers}}

    end = len(lines) - (lines[-1] == "")
    lines[end:end] = [line + ADDED for item in tables.items() for line in _table_lines(*item)]
    try:
        parse(text := bom + "\n".join(lines))
    except SnapfsError:
        raise SnapfsError(
            "it has the settings of the CRI plugin as inline tables or dotted keys, which can't be "
            "added to. Give each table a [header] of its own."
        ) from None
    return text


def remove(text: str) -> str:
    """Return `text` without the handler, even if another tool has dropped the comments."""
    kept, inside = [], False
    for line in text.removeprefix("\ufeff").split("\n"):
        if header := _header(line):
            inside = any(header[: len(key)] == key for key in _OWN)
        is_setting = line.strip() and not line.lstrip().startswith("#")
        if not (line.rstrip("\r").endswith(ADDED) or (inside and is_setting)):
            kept.append(line.removeprefix(REPLACED))
    return text[: text.startswith("\ufeff")] + "\n".join(kept)


def other_changes(before: Table, after: Table) -> list[str]:
    """Return the settings that differ between two dumps, apart from those that snapfs sets."""
    # containerd 1.7 lists each file that it has imported, so a new file changes that list.
    own = (*_OWN, ("imports",), *((*images_key(after["version"]), name) for name in SWITCHES))
    old, new = (_flat(_without_empty(dump)) for dump in (before, after))
    changed = (key for key in old.keys() | new.keys() if old.get(key) != new.get(key))
    return sorted(toml_key(key) for key in changed if not any(key[: len(k)] == k for k in own))


def _set_in_table(lines: list[str], key: Key, settings: Table) -> bool:
    """Set keys under a table's header, and return False if no line is that header."""
    headers = list(map(_header, lines))
    if key not in headers:
        return False
    start = headers.index(key) + 1
    missing = dict(settings)
    for index in range(start, len(lines)):
        if headers[index]:
            break
        for name, value in _alone(lines[index]).items():
            if name in settings and value == settings[name]:
                del missing[name]
            elif name in settings:
                lines[index] = REPLACED + lines[index]
    lines[start:start] = [toml_line(*item) + ADDED for item in missing.items()]
    return True


def _alone(line: str) -> Table:
    """Return what a line means by itself, which is nothing for a part of a longer value."""
    try:
        return tomllib.loads(f"{line}\n")
    except tomllib.TOMLDecodeError:
        return {}


def _header(line: str) -> Key:
    key: Key = ()
    table: object = _alone(line) if line.lstrip().startswith("[") else {}
    while isinstance(table, dict) and table:
        ((name, table),) = table.items()
        key += (name,)
    return key


def _table_lines(key: Key, table: Table) -> list[str]:
    inner = {name: value for name, value in table.items() if isinstance(value, dict)}
    lines = [toml_line(name, value) for name, value in table.items() if name not in inner]
    below = [line for name, value in inner.items() for line in _table_lines((*key, name), value)]
    return [f"[{toml_key(key)}]", *lines, *below]


def _without_empty(table: Table) -> Table:
    """Drop what a dump lists only because Go has a zero value for it."""
    items = ((k, _without_empty(v) if isinstance(v, dict) else v) for k, v in table.items())
    return {name: value for name, value in items if value}


def _flat(table: Table, above: Key = ()) -> dict[Key, object]:
    flat: dict[Key, object] = {}
    for name, value in table.items():
        key = *above, name
        flat |= _flat(value, key) if isinstance(value, dict) else {key: value}
    return flat
