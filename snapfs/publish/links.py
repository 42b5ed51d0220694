"""Symbolic links in a tree on disk: which of them lead out of it, and how one is followed."""

import errno
import logging
import os
import stat
from collections import Counter
from collections.abc import Collection, Mapping

from snapfs.errors import NotFoundError, SnapfsError
from snapfs.text import printable

log = logging.getLogger(__name__)

MAX_HOPS = 40  # The kernel gives up on a path after this many links.
SHOWN = 3  # Enough links to recognize the pattern in one line.
# How often a folder may be copied for the links to it. Two links at each of 30 levels would make
# a billion copies without any loop. This limit keeps a snapshot to a multiple of what is on disk,
# and is far above what a real tree with a shared folder needs.
MAX_COPIES = 1000


def warn_of_outward(tree: bytes, links: Mapping[bytes, bytes]) -> None:
    """Warn of links that lead out of a tree. `links` maps each link's path in it to the target."""
    if not (outward := [path for path in links if _leads_out(path, links)]):
        return
    named = ", ".join(f"{printable(path)} -> {printable(links[path])}" for path in outward[:SHOWN])
    log.warning(
        "%s out of %s: %s%s. The snapshot holds only the links, which may dangle where it is "
        "used. Add --dereference to publish what they point to.",
        "1 link leads" if len(outward) == 1 else f"{len(outward)} links lead",
        printable(tree),
        named,
        f" and {len(outward) - SHOWN} more" if len(outward) > SHOWN else "",
    )


def _leads_out(path: bytes, links: Mapping[bytes, bytes]) -> bool:
    """Resolve a link as the kernel would in a mount of the tree.

    A target that is absolute, or that climbs above the root and comes back, depends on where the
    tree lies. It leads out even if it names a file of the tree today.
    """
    *here, name = path.split(b"/")
    ahead, hops = [name], 0
    while ahead and hops <= MAX_HOPS:
        name = ahead.pop()
        if name == b"..":
            if not here:
                return True
            here.pop()
        elif target := links.get(b"/".join([*here, name])):
            if target.startswith(b"/"):
                return True
            ahead += reversed(target.split(b"/"))
            hops += 1
        elif name not in (b"", b"."):
            here.append(name)
    return False


class Follower:
    """Follows the links of one walk, and refuses those that would make it endless."""

    def __init__(self, own: Collection[bytes]) -> None:
        """`own` has the real paths of the folders that snapfs writes to."""
        self._own = own
        self._copies: Counter[bytes] = Counter()

    def follow(self, link: bytes, trail: Collection[bytes]) -> tuple[bytes, os.stat_result]:
        """Return the real path and the status of what a link points to.

        `trail` has the links that the walk followed on its way here. In those paths and in `link`,
        only the last component is a symbolic link.
        """
        try:
            found = os.stat(link)
            real = os.path.realpath(link, strict=True)
        except OSError as error:
            if error.errno == errno.ELOOP:
                raise _refusal(link, f"is in a loop, or a chain of over {MAX_HOPS} links") from None
            if error.errno in (errno.ENOENT, errno.ENOTDIR):
                raise _refusal(link, "points to nothing", NotFoundError) from None
            raise
        for folder in self._own:
            if is_inside(real, folder):
                raise _refusal(link, f"leads into {printable(folder)}, which snapfs writes to")
        if stat.S_ISDIR(found.st_mode):
            if any(is_inside(passed, real) for passed in (*trail, link)):
                raise _refusal(link, "is in a loop: it points to a folder that leads back to it")
            self._copies[real] += 1
            if self._copies[real] > MAX_COPIES:
                raise _refusal(link, f"points to a folder that has {MAX_COPIES} copies already")
        return real, found


def is_inside(path: bytes, folder: bytes) -> bool:
    return path.startswith(os.path.join(folder, b""))


def _refusal(link: bytes, cause: str, kind: type[SnapfsError] = SnapfsError) -> SnapfsError:
    return kind(
        f"the link {printable(link)} -> {printable(os.readlink(link))} {cause}. "
        "Change or remove it, or publish without --dereference."
    )
