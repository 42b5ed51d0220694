"""Checks that the store can be reached, and measures its speed.

The only object that the checks write is an empty pin, which protects no data from `gc`.
"""

import os
import statistics
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

from snapfs.doctor import keys as key_checks
from snapfs.doctor.finding import Finding, failure, finding
from snapfs.doctor.worker import unwritable
from snapfs.errors import SnapfsError, StoreError
from snapfs.format import keys
from snapfs.format.ref import Ref
from snapfs.format.slot import MARKER
from snapfs.repository import Repository
from snapfs.settings import Settings

# A higher latency gets a warning. S3 in the same region answers in 10 to 50 ms, and a start waits
# for five requests in sequence.
SLOW_SECONDS = 0.1
PINGS = 5
# A throughput below this many bytes a second gets a warning. Even one connection to S3 is faster.
SLOW_RATE = 50e6
# The test of throughput reads as a restore does, for at most this many ranges and seconds.
CONNECTIONS, RANGE, RANGES, SECONDS = 16, 8 << 20, 32, 3.0
# With fewer bytes than this, the test of throughput would only measure the latency again.
ENOUGH = 32 << 20


def check(settings: Settings, ref: Ref | None) -> Iterator[Finding]:
    try:
        with Repository.open(settings) as repository:
            latency = _latency(repository)
            encryption = key_checks.encryption(repository)
            # A pin of the wrong kind must not be written, and no head can be read.
            if encryption["status"] != "problem":
                yield _access(repository)
                yield _latency_finding(latency)
                yield _throughput(repository, ref)
            yield encryption
            yield from key_checks.signatures(repository, ref)
    except SnapfsError as error:
        yield failure("store", error)


def _latency_finding(latency: float) -> Finding:
    detail = f"{latency * 1000:.1f} ms to the first byte"
    if latency > SLOW_SECONDS:
        return finding("latency", "warning", detail, "Use a store in this worker's region.")
    return finding("latency", "ok", detail)


def _latency(repository: Repository) -> float:
    times = []
    for _ in range(1 + PINGS):
        start = time.monotonic()
        repository.encryption.has_marker()  # This request needs no key.
        times.append(time.monotonic() - start)
    # The first request is left out, because it also had to find credentials and connect.
    return statistics.median(times[1:])


def _access(repository: Repository) -> Finding:
    if not repository.is_writable:
        return finding(
            "store", "ok", f"{repository.url} answers, and is read-only as HTTP always is"
        )
    has_refs = any(listed.key != MARKER.key for listed in repository.list(keys.REFS))
    holds = f"{repository.url} has {'refs' if has_refs else 'no refs yet'}"
    refusal = None
    if repository.is_local and not os.path.exists(repository.url):
        refusal = unwritable(repository.url)
    else:
        try:
            repository.pins.pin([])
        except StoreError as error:
            refusal = str(error).partition(". ")[0]
    if refusal:
        fix = "That is enough to read. To publish, or to pin what runs for days, allow writes."
        return finding("store", "warning", f"{holds}, but {refusal}", fix)
    return finding("store", "ok", f"{holds}, and takes writes")


def _throughput(repository: Repository, ref: Ref | None) -> Finding:
    ranges = list(islice(_ranges(repository, ref), RANGES))
    if sum(length for _, _, length in ranges) < ENOUGH:
        fix = f"Give --ref a snapshot of over {ENOUGH >> 20} MiB."
        return finding("throughput", "absent", "not measured: found too little to read", fix)
    start = time.monotonic()

    def read(wanted: tuple[str, int, int]) -> int:
        done, length = 0, wanted[2]
        if time.monotonic() < start + SECONDS:
            with repository.packs.open_raw(*wanted) as stream:
                while done < length and time.monotonic() < start + SECONDS:
                    done += len(stream.read(min(length - done, 256 << 10)))
        return done

    with ThreadPoolExecutor(CONNECTIONS) as pool:
        rate = sum(pool.map(read, ranges)) / (time.monotonic() - start)
    detail = f"{rate / 1e6:,.0f} MB/s on {min(len(ranges), CONNECTIONS)} connections"
    if rate < SLOW_RATE:
        fix = "Use a nearer store or a cache in front of it, or `snapfs prefetch` ahead of need."
        return finding("throughput", "warning", detail, fix)
    return finding("throughput", "ok", detail)


def _ranges(repository: Repository, ref: Ref | None) -> Iterator[tuple[str, int, int]]:
    packs: Iterator[tuple[str, int]] = iter(())
    if ref:
        head = repository.refs.head(repository.refs.read(ref))
        packs = ((pack, repository.packs.size(pack)) for pack in head.packs)
    elif repository.is_writable:
        listing = repository.list(keys.PACKS)
        packs = ((listed.key.removeprefix(keys.PACKS), listed.size) for listed in listing)
    for pack, size in packs:
        yield from ((pack, at, min(RANGE, size - at)) for at in range(0, size, RANGE))
