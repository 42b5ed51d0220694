"""How a node's service has its mount's server look an image up, or start to stream one.

An order is the name of an extended attribute of the mount's root, and its value is the answer. So
an order needs no socket, proves that the mount works, and is repeated if the server is replaced.
"""

import os
import threading
from concurrent.futures import Future
from typing import Literal

from snapfs import protocol
from snapfs.errors import SnapfsError
from snapfs.format.ref import Ref

# "find" reads an image's ref and its head. "stream" also fetches its metadata and working set.
Verb = Literal["find", "stream"]

PREFIX = b"trusted.snapfs."


class Answer(protocol.Outcome, kw_only=True):
    id: str = ""


def give(mountpoint: str, verb: Verb, ref: Ref) -> str:
    """Return the id of the image's snapshot, or raise what the server met."""
    try:
        value = os.getxattr(mountpoint, PREFIX + f"{verb}.{ref}".encode())
    except OSError as error:
        raise SnapfsError(f"the mount at {mountpoint} doesn't answer: {error.strerror}.") from None
    answer: Answer = protocol.decode(value, Answer)
    answer.check()
    return answer.id


def give_soon(mountpoint: str, verb: Verb, ref: Ref) -> Future[str]:
    """Give an order on a thread that nobody has to wait for, since a server may hang."""
    answer: Future[str] = Future()

    def run() -> None:
        try:
            answer.set_result(give(mountpoint, verb, ref))
        except Exception as error:
            answer.set_exception(error)

    threading.Thread(target=run, name=verb, daemon=True).start()
    return answer
