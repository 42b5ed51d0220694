"""Warning that a dump holds snapfs's own credentials, with which a reader could write the store.

The dump's bytes are searched, and not each process's environment. So a secret is found in any
process, in a gVisor sandbox, under any name, and after the workload has copied or cleared it.
"""

import logging
import os
import re
from collections.abc import Iterable, Iterator
from itertools import chain
from mmap import ACCESS_READ, mmap

from snapfs.repository import Repository

log = logging.getLogger(__name__)

# A shorter secret occurs in memory by chance, so it counts only as the whole value of a variable.
SHORTEST_SECRET = 8
# A search holds the GIL, and a supervisor serves its mount meanwhile. This takes about 1 ms.
WINDOW = 4 << 20
# How far before a secret the name of its variable is looked for: the secret may be inside a URL.
NAME_DISTANCE = 1024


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
    """For each copy of `secret`, yield the name of the variable that holds it, or no bytes."""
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
