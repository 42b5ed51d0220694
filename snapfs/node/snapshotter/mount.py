"""The node's one mount of images, which outlives the service.

A service adopts the mount that it finds, if that runs the same release with the same settings and
credentials. Otherwise it takes that one off the path, and starts another. An overlay holds its
lower folders by itself, so the old mount serves its pods until the last one ends, and then exits.
"""

import hashlib
import logging
import os
import sys
import threading
import time
from contextlib import suppress

import snapfs.version
from snapfs.errors import NotFoundError, SnapfsError
from snapfs.mount import control, mountinfo
from snapfs.mount.plan import MountPlan
from snapfs.settings import Settings

log = logging.getLogger(__name__)

# After a start has failed, calls fail at once for this many seconds, so that no pull waits for it.
RETRY_SECONDS = 10.0
# The variables that say how to reach the store, beside the settings.
_VARIABLES = ("AWS_", "SSL_CERT_", "HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY")


class Mount:
    def __init__(self, settings: Settings, folder: str) -> None:
        self.path = os.path.join(folder, "images")
        self._settings = settings
        self._generation = _generation(settings)
        # The service holds the metrics' port, so the mount writes a file, which it passes on.
        self.metrics = os.path.join(folder, "metrics", self._generation)
        self._lock = threading.Lock()
        self._failure: tuple[float, SnapfsError] | None = None

    def ensure(self) -> None:
        """Adopt the mount, or start it: at first, after a reboot, or if its keeper was killed."""
        with self._lock:
            with suppress(SnapfsError):  # A later release may have written the status.
                facts = control.running(self._settings.state, self.path)
                if facts and facts.node == self._generation and not facts.ended:
                    return
            if self._failure and time.monotonic() < self._failure[0]:
                raise self._failure[1].with_traceback(None)
            try:
                self._start()
            except (SnapfsError, OSError) as error:
                failure = SnapfsError(f"can't mount the images: {error}")
                self._failure = time.monotonic() + RETRY_SECONDS, failure
                raise failure from error

    def stop(self) -> bool:
        """Take the mount off its path, and say whether there was one."""
        try:
            control.unmount(self._settings.state, self.path, lazy=True)
        except NotFoundError:
            return False
        # A pod with a hostPath of / has a private copy of the mount, which would keep the server
        # running for ever. Removing the mountpoint detaches it in every mount namespace.
        with suppress(OSError):
            os.rmdir(self.path)
        return True

    def _start(self) -> None:
        if self.stop():
            log.info("replacing the mount at %s; its pods keep the old one", self.path)
        if not mountinfo.at(self.path):
            os.makedirs(self.path, 0o700, exist_ok=True)
        with suppress(FileNotFoundError), os.scandir(os.path.dirname(self.metrics)) as others:
            for other in others:
                with suppress(OSError):  # A mount that still runs has its file there.
                    os.rmdir(other)
        settings = self._settings
        if settings.metrics:
            os.makedirs(self.metrics, exist_ok=True)
            settings = settings._replace(metrics=self.metrics)
        plan = MountPlan(
            settings=settings,
            ref=None,
            path=self.path,
            detach=True,
            record=False,
            trace=None,
            allow_other=True,  # Pods run as any user. The folder above keeps out all but root.
            node=self._generation,
        )
        with control.start(plan):
            log.info("mounted the images at %s", self.path)


def _generation(settings: Settings) -> str:
    """Return a digest of all that a running mount can't change about itself."""
    release = snapfs.version.__version__, os.path.realpath(snapfs.__file__), sys.executable
    chosen = settings._replace(
        metrics=str(bool(settings.metrics)), publish_images=True, hooks={}, file=""
    )
    variables = sorted(
        item for item in os.environ.items() if item[0].upper().startswith(_VARIABLES)
    )
    return hashlib.sha256(repr((release, chosen, variables)).encode()).hexdigest()[:16]
