"""Ports for workloads that bind them late, or that release them between a dump and a restore.

A port from `bind(0)` can go to any other socket in the meantime. So these lie below the kernel's
ephemeral range, which starts at 32768, and each pytest-xdist worker has its own share of them.
"""

import os
import random
import socket
from contextlib import suppress

WORKER = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
WORKERS = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1"))
_SHARE = range(20_000 + WORKER, 30_000, WORKERS)
# The order is random, so that two runs of the suite on one machine don't pick the same ports.
_unused = iter(random.SystemRandom().sample(_SHARE, len(_SHARE)))


def free_port():
    for port in _unused:
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise AssertionError("this worker has used all of its ports")
