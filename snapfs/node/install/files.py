"""Writing the node's files, which other processes may be reading."""

import json
import os
import re
import tempfile
from collections.abc import Iterable
from pathlib import Path


def write(path: Path, data: bytes, mode: int = 0o600) -> bool:
    """Replace a file in one step, and return whether it changed. It keeps its owner and mode."""
    path = path.resolve()
    old = path.stat() if path.exists() else None
    if old and path.read_bytes() == data:
        return False
    fd, draft = tempfile.mkstemp(dir=path.parent, prefix=".snapfs-")
    try:
        with open(fd, "wb") as file:
            if old:
                os.fchown(fd, old.st_uid, old.st_gid)
            os.fchmod(fd, old.st_mode if old else mode)
            file.write(data)
            file.flush()
            os.fsync(fd)
        os.replace(draft, path)
    finally:
        Path(draft).unlink(missing_ok=True)
    return True


def toml_key(parts: Iterable[str]) -> str:
    plain = re.compile(r"[\w-]+", re.ASCII)
    return ".".join(part if plain.fullmatch(part) else _toml_value(part) for part in parts)


def toml_line(key: str, value: object) -> str:
    return f"{toml_key([key])} = {_toml_value(value)}"


def _toml_value(value: object) -> str:
    if isinstance(value, dict):
        return f"{{{', '.join(toml_line(key, item) for key, item in value.items())}}}"
    if isinstance(value, list):
        return f"[{', '.join(map(_toml_value, value))}]"
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")
