"""Many replicas of one snapshot start at once on one worker, whose cache is empty."""

import math
from functools import partial

from tools.benchmarks.lab import Comparison, LinkLab, Target, Trial, wait_until
from tools.benchmarks.workload import Workload

REPLICAS = 20
# The heap is small, because every replica holds a copy of it.
HEAP_MIB = 64

_HOLD_NETWORK = "unshare", "--net", "sh", "-c", "ip link set lo up && echo up && exec sleep 1d"


def herd(lab: LinkLab):
    server = Workload(lab, "heap_server.py", HEAP_MIB)
    with server.running("/check") as pid:
        server.checkpoint(pid, "heap")
    # The server passes this check only if every page of its heap is right.
    restore = "restore", "heap", "--no-record", "--ready", server.url("/check")

    def start(trial: Trial, count: int) -> None:
        networks = [_network(trial) for _ in range(count)]
        with trial.timed():
            starting = [trial.start_replica(*restore, "--netns", path) for path in networks]
            for process in starting:
                trial.result_of(process)
        # The bytes that arrive after the answers count too.
        wait_until(trial.is_filled, "the fill")
        trial.result.moved_bytes[-1] = lab.link.counters().fetched_bytes

    results = lab.race(
        "worker",
        {
            "snapfs, 1 replica": partial(start, count=1),
            f"snapfs, {REPLICAS} replicas": partial(start, count=REPLICAS),
        },
    )
    one, many = (max(result.moved_bytes, default=math.nan) for result in results.values())
    target = Target("bytes from the store, over one replica's", many / one, at_most=1.2)
    title = f"Replicas of a {HEAP_MIB} MiB heap start at once on one worker, and read every page"
    yield Comparison(title, results, [target])


def _network(trial: Trial) -> str:
    """Return the path of a new network namespace. Replicas need one each, as they share a port."""
    holder = trial.start(*_HOLD_NETWORK, watch=False)
    wait_until(lambda: holder.poll() is not None or holder.log.read_text() == "up\n", "a network")
    if holder.returncode is not None:
        raise RuntimeError("no network namespace could be made")
    return f"/proc/{holder.pid}/ns/net"
