"""Finding snapfs's own secrets in a dump: its keys, and credentials for writing to the store.

The search covers all bytes of the dump, not just each process's environment. So it finds a secret
in any process, in a gVisor sandbox, under any name, and after the workload has copied it or cleared
the variable.
"""

import logging
import os
import re
from collections.abc import Iterable, Iterator
from itertools import chain
from mmap import ACCESS_READ, mmap

from snapfs.crypto.secrets import key_secrets
from snapfs.errors import SnapfsError
from snapfs.repository import Repository
from snapfs.settings import Settings

log = logging.getLogger(__name__)

# A shorter secret occurs in memory by chance, so it counts only as the whole value of a variable.
SHORTEST_SECRET = 8
# The data is searched in windows of this size, which take about 1 ms each. A search holds the GIL,
# and the supervisor must keep serving its mount meanwhile.
WINDOW = 4 << 20
# The variable's name is looked for up to this many bytes before a secret, since the secret may be
# only part of the value, as in a URL.
NAME_DISTANCE = 1024


def refuse_keys(
    settings: Settings,
    folders: Iterable[str],
    variables: Iterable[str] = (),
    *,
    dereference: bool = False,
) -> None:
    """Raise if a dump holds this worker's key or its signing key. Call this before the upload."""
    secrets = key_secrets(settings)
    for data in _contents(folders, variables, dereference) if secrets else ():
        for secret, name in secrets.items():
            for variable in _holders(data, secret.encode()):
                where = f", in {variable.decode()}" if variable else ""
                raise SnapfsError(
                    f"the workload holds {name}{where}, which no snapshot may hold. Start the "
                    "workload without it."
                )


def warn_if_exposed(
    repository: Repository,
    folders: Iterable[str],
    variables: Iterable[str] = (),
    *,
    dereference: bool = False,
) -> None:
    """Search a dump's folders, and the `NAME=value` entries that its description will hold."""
    secrets = {os.fsencode(secret): name for secret, name in repository.own_secrets().items()}
    if not secrets:
        return
    names: dict[bytes, set[bytes]] = {}
    for data in _contents(folders, variables, dereference):
        for secret in secrets:
            for name in _holders(data, secret):
                names.setdefault(secret, set()).add(name)
    places: set[str] = set()
    for secret, found in names.items():
        named = {name.decode() for name in found if name and not any(s in name for s in secrets)}
        places |= named or {f"a copy of {secrets[secret]}"}
    if places:
        log.warning(
            "the snapshot holds snapfs's own credentials (%s), and whoever can read it can use "
            "them. Replace them, and `snapfs rm` the snapshot before its next start. Then keep "
            "the new ones from the workload: start it with --clean-env, or move them to a profile "
            "and set aws_profile, and pass them with neither --env nor --setup-env.",
            ", ".join(sorted(places)),
        )


def _contents(
    folders: Iterable[str], variables: Iterable[str], dereference: bool
) -> Iterator[bytes | mmap]:
    yield b"".join(os.fsencode(entry) + b"\0" for entry in variables)
    walks = (os.walk(folder, followlinks=dereference) for folder in folders)
    for parent, _, names in chain.from_iterable(walks):
        for path in (os.path.join(parent, name) for name in names):
            is_stored = dereference or not os.path.islink(path)
            if is_stored and os.path.isfile(path) and os.path.getsize(path):
                with open(path, "rb") as file, mmap(file.fileno(), 0, access=ACCESS_READ) as data:
                    yield data


def _holders(data: bytes | mmap, secret: bytes) -> Iterator[bytes]:
    """For each copy of `secret`, yield the name of the variable that holds it, or b"" if none."""
    is_short = len(secret) < SHORTEST_SECRET and not secret.endswith(b"@")
    wanted = b"=" + secret + b"\0" if is_short else secret
    for window in range(0, len(data), WINDOW):
        at, end = window, window + WINDOW + len(wanted) - 1
        while (at := data.find(wanted, at, end)) >= 0:
            before = data[max(at - NAME_DISTANCE, 0) : at + is_short].rpartition(b"\0")[2]
            if variable := re.match(rb"([A-Za-z_]\w{0,99})=", before):
                yield variable[1]
            elif not is_short:
                yield b""
            at += len(wanted)
