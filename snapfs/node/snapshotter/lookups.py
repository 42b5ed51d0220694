"""Finding layers in the store, in few round trips and within a bounded time.

containerd asks for one layer at a time, which would cost two round trips for each. So at the first
one, the image's other chain ids are read from containerd, and all are looked up together. The top
layer is the one that containers will use, so its metadata and working set start to stream at once.
"""

import logging
import math
import threading
import time
from concurrent.futures import Future
from contextlib import suppress

from snapfs.errors import SnapfsError, UnavailableError
from snapfs.format.ref import Ref
from snapfs.mount import orders
from snapfs.node import containerd
from snapfs.node.images import NAME, ref_of
from snapfs.node.snapshotter.mount import Mount

log = logging.getLogger(__name__)

# How long a call of containerd's waits for the store. This allows for new connections to another
# continent, and is still short beside a pull.
WAIT_SECONDS = 3.0
# After the store has been too slow, it isn't asked for this long, so that a pull waits only once.
PAUSE_SECONDS = 10.0
# An answer that was fetched ahead is used for this long.
ANSWER_SECONDS = 30.0
# How long the sight of a snapshot in the store saves a container from waiting for another. No
# collection is as quick as the first figure. The second spans the time from a pull to a container.
SEEN_SECONDS, JUST_SEEN_SECONDS = 600.0, 5.0
# The most layers that are looked up together. An overlay takes few more.
MAX_AHEAD = 128
# How many connections `warm` opens, and how long it trusts them. The store's client drops one that
# has been idle for 15 s.
WARM_CONNECTIONS, WARM_SECONDS = 8, 5.0
# No store has this ref, so looking it up only shows that the store answers.
NO_IMAGE = Ref(NAME, "none")


class Lookups:
    def __init__(self, mount: Mount, containerd_socket: str) -> None:
        self._mount, self._containerd = mount, containerd_socket
        self._lock = threading.Lock()
        self._ahead: dict[str, tuple[float, Future[str]]] = {}  # By chain id, with its expiry.
        self._seen: dict[str, float] = {}  # When the store last had each snapshot.
        self._paused_until = self._warm_until = 0.0

    def find(self, chain: str, namespace: str = "", manifest: str = "") -> str:
        """Return the id of a layer's snapshot. Raise `NotFoundError` if the store has none."""
        self._refuse_if_paused()
        self._mount.ensure()
        if not (answer := self._take(chain)):
            chains = self._chains_from(chain, namespace, manifest)
            answers = {top: self._order("stream", ref_of(top)) for top in chains[-1:]}
            answers |= {lower: self._order("find", ref_of(lower)) for lower in chains[:-1]}
            answer = answers.pop(chain, None) or self._order("find", ref_of(chain))
            expiry = time.monotonic() + ANSWER_SECONDS
            with self._lock:
                self._ahead |= {other: (expiry, early) for other, early in answers.items()}
        return self._wait(answer)

    def stream(self, id: str, *, is_in_use: bool) -> None:
        """Start to fetch what a container will need, and check that the store can supply the rest.

        Raise `NotFoundError` if the snapshot is gone, and another error if the store is down.
        """
        self._mount.ensure()
        self._order("stream", ref := Ref(NAME, id=id))
        age = time.monotonic() - self._seen.get(id, -math.inf)
        if age > (SEEN_SECONDS if is_in_use else JUST_SEEN_SECONDS):
            self._refuse_if_paused()
            self._wait(self._order("find", ref))

    def warm(self) -> None:
        """Have the mount open connections and fetch credentials, because a pull may follow."""
        if (now := time.monotonic()) > max(self._warm_until, self._paused_until):
            self._warm_until = now + WARM_SECONDS
            for _ in range(WARM_CONNECTIONS):
                self._order("find", NO_IMAGE)

    def _refuse_if_paused(self) -> None:
        if time.monotonic() < self._paused_until:
            raise UnavailableError("the store has just failed to answer in time.")

    def _take(self, chain: str) -> Future[str] | None:
        with self._lock:
            now = time.monotonic()
            self._ahead = {key: item for key, item in self._ahead.items() if now < item[0]}
            return self._ahead.pop(chain)[1] if chain in self._ahead else None

    def _chains_from(self, chain: str, namespace: str, manifest: str) -> list[str]:
        """Return this chain id and those above it in the image, or none if they aren't known.

        An image can set the label that names the manifest. That does no harm, since it only
        decides what is looked up early.
        """
        if not manifest:
            return []
        try:
            chains = containerd.chains_of_manifest(self._containerd, namespace, manifest)
        except SnapfsError as error:
            log.warning("looking layers up one by one, which is slower: %s", error)
            return []
        return chains[chains.index(chain) :][:MAX_AHEAD] if chain in chains else []

    def _order(self, verb: orders.Verb, ref: Ref) -> Future[str]:
        answer = orders.give_soon(self._mount.path, verb, ref)
        if verb == "find" or not ref.id:  # The cache alone can open a snapshot by its id.
            answer.add_done_callback(self._note_sight)
        return answer

    def _note_sight(self, answer: Future[str]) -> None:
        if not answer.exception():
            with self._lock:
                now = time.monotonic()
                recent = {id: at for id, at in self._seen.items() if now < at + SEEN_SECONDS}
                self._seen = recent | {answer.result(): now}

    def _wait(self, answer: Future[str]) -> str:
        with suppress(TimeoutError):
            return answer.result(WAIT_SECONDS)
        self._paused_until = time.monotonic() + PAUSE_SECONDS
        with self._lock:
            self._ahead.clear()
        raise UnavailableError(f"the store didn't answer within {WAIT_SECONDS:g} s.")
