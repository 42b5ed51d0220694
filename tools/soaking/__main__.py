"""Kill snapfs at random and restore replicas, on MinIO behind a link that breaks requests.

It fails on a wrong byte, a hang, an error, or a leak of descriptors, memory, mounts, processes
or objects.
"""

import argparse
import json
import os
import random
import sys
import tempfile
import threading
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from snapfs import Client, tuning
from snapfs.repository import starts
from tools import servers
from tools.link import Link
from tools.soaking.bulk import BulkReads
from tools.soaking.kills import CheckpointKills, StoreKills
from tools.soaking.reads import CallingRestores, Mount, Restores
from tools.soaking.rig import Rig, footprint, require

# The chance of each fault, for every request. A stall costs seconds, so it is rarer.
FAULTS = dict.fromkeys(
    ("throttle", "error", "reset", "cut", "flip", "flip_upload", "lose_reply", "ignore_range"), 0.01
) | {"stall": 0.0005, "stall_body": 0.0005}
# How many of every hundred kills hit these. The rest hit publish, copy, gc, tag and rm.
CHECKPOINTS, PAGERS, SERVERS = 4, 2, 3
# What pools of idle connections and the allocator may add without a leak. One descriptor, or
# 100 KB, for each kill would be far more.
SLACK = {"descriptors": 40, "MiB": 48}


def kill_at_random(rig, total, seed, footprints):
    draw = random.Random(seed)
    with ExitStack() as stack:
        store = StoreKills(rig, seed)
        checkpoints = CheckpointKills(rig, seed, stack)
        lasting = Mount(rig, seed, "lasting", stack)
        dying = Mount(rig, seed, "dying", stack, 8 << 20)
        kinds = [checkpoints, dying, store], [CHECKPOINTS, SERVERS, 100 - CHECKPOINTS - SERVERS]
        watched = {"the soak's own process": os.getpid(), "a mount's server": lasting.server}
        done = 0
        while done < total and len(rig.failures) < 50:
            with rig.round(f"kill {done}"):
                if done >= total // 10 and not footprints:
                    footprints.update({name: [footprint(pid)] for name, pid in watched.items()})
                lasting.read()
                if draw.choices(*kinds)[0].attempt():
                    done += 1
                    if done % 100 == 0:
                        print(f"{done} kills, {rig.counts['restores']} restores", file=sys.stderr)
                        store.verify()
        for name, pid in watched.items():
            footprints.setdefault(name, [footprint(pid)]).append(footprint(pid))
        for check in (store.verify, checkpoints.verify, store.empty):
            with rig.round("at the end"):
                check()


def restore_repeatedly(rig, total, kills, calling, bulk, seed):
    plain = Restores(rig, seed).restore
    rounds = [plain] * total + [partial(plain, kill=True)] * kills
    rounds += [CallingRestores(rig, seed).restore] * calling
    rounds += [BulkReads(rig, seed).read] * bulk if bulk else []
    random.Random(seed).shuffle(rounds)
    for number, restore in enumerate(rounds):
        with rig.round(f"restore {number}"):
            restore()


def check_leaks(rig, link, footprints):
    def others():
        return [process for process in rig.processes() if process.pid != link.pid]

    for name, (before, after) in footprints.items():
        for what, slack in SLACK.items():
            with rig.round("leaks"):
                require(after[what] <= before[what] + slack, f"{name}: {before} became {after}")
    with rig.round("leaks"):
        require(not rig.mounts(), f"mounts are left: {rig.mounts()}")
        require(not Client().ps(), f"replicas are left: {Client().ps()}")
        # The process that notes a start may outlive its replica, but only by this long.
        deadline = time.monotonic() + starts.CLAIM + 10
        while others() and time.monotonic() < deadline:
            time.sleep(0.1)
        left = [process.cmdline() for process in others()]
        require(not left, f"processes are left: {left}")


def main():
    parser = argparse.ArgumentParser(prog="tools/soak", description=__doc__)
    parser.add_argument("--kills", type=int, default=1000)
    parser.add_argument("--restores", type=int, default=200)
    parser.add_argument("--calling", type=int, default=100, help="restores with memory calls")
    parser.add_argument("--bulk", type=int, default=30, help="large reads by worker processes")
    parser.add_argument("--encrypt", action="store_true", help="use encrypted, signed stores")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if os.geteuid():
        parser.error("checkpoints and restores need root. Run it with sudo.")
    # This keeps to one malloc arena. Others can't return all freed memory.
    tuning.for_any_process()
    began, footprints = time.monotonic(), {}
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(None, "soak-", "/var/tmp")))
        for name in [name for name in os.environ if name.startswith(("SNAPFS_", "AWS_"))]:
            del os.environ[name]
        os.environ.update(SNAPFS_CACHE=f"{folder}/cache", SNAPFS_STATE=f"{folder}/state")
        os.environ.update(
            SNAPFS_CONFIG=os.devnull, AWS_CONFIG_FILE=os.devnull, no_proxy="127.0.0.1"
        )
        server = stack.enter_context(servers.minio(folder / "minio"))
        link = stack.enter_context(Link(server.port))
        os.environ.update(server.environment(link.endpoint))
        rig = Rig(folder, server)
        if args.encrypt:
            rig.encrypt_and_sign()
        for fault, chance in FAULTS.items():
            link.inject(fault, None, chance=chance)

        def lane(work, *arguments):
            with rig.round(work.__name__):
                work(rig, *arguments)

        pagers = args.kills * PAGERS // 100
        restoring = restore_repeatedly, args.restores, pagers, args.calling, args.bulk, args.seed
        beside = threading.Thread(target=lane, args=restoring, daemon=True)
        beside.start()
        lane(kill_at_random, args.kills - pagers, args.seed, footprints)
        beside.join()
        check_leaks(rig, link, footprints)
        counters = link.counters()
    report = dict(sorted(rig.counts.items())) | {
        "requests": counters.requests,
        "faults": counters.faults,
        "after a tenth, and at the end": footprints,
        "seconds": round(time.monotonic() - began),
        "failures": rig.failures,
    }
    print(json.dumps(report, indent=2))
    return bool(rig.failures)


if __name__ == "__main__":
    sys.exit(main())
