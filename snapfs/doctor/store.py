"""Can the store be reached, and how fast? The only write is an empty pin, which keeps nothing."""

import os
import statistics
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from itertools import islice

from snapfs import pins, refs
from snapfs.doctor.finding import Finding, finding
from snapfs.doctor.worker import unwritable
from snapfs.errors import NotFoundError, SnapfsError, StoreError
from snapfs.format import keys, limits
from snapfs.format.ref import Ref
from snapfs.store import open_store
from snapfs.store.base import ReadableStore, Store

# S3 in the same region answers in 10 to 50 ms, and a start waits for five answers in a row.
SLOW_SECONDS = 0.1
PINGS = 5
# Less than one connection to S3 brings, in bytes a second.
SLOW_RATE = 50e6
# The test of throughput reads as a restore does, for at most this many ranges and seconds.
CONNECTIONS, RANGE, RANGES, SECONDS = 16, 8 << 20, 32, 3.0
# With fewer bytes than this, it would measure the latency again.
ENOUGH = 32 << 20


def check(
    url: str, ref: Ref | None, retry_deadline: float | None = None, profile: str = ""
) -> Iterator[Finding]:
    try:
        with closing(open_store(url, retry_deadline, profile)) as store:
            latency = _latency(store)
            yield _access(store)
            detail = f"{latency * 1000:.1f} ms to the first byte"
            if latency > SLOW_SECONDS:
                yield finding("latency", "warning", detail, "Use a store in this worker's region.")
            else:
                yield finding("latency", "ok", detail)
            yield _throughput(store, ref)
    except SnapfsError as error:
        cause, _, way_out = str(error).rpartition(". ")
        yield finding("store", "problem", cause or way_out, cause and way_out)


def _latency(store: ReadableStore) -> float:
    times = []
    for _ in range(1 + PINGS):
        start = time.monotonic()
        with suppress(NotFoundError):
            store.get(Ref(keys.fresh_name()).key, limit=limits.RECORD)
        times.append(time.monotonic() - start)
    return statistics.median(times[1:])  # The first one also found credentials, and connected.


def _access(store: ReadableStore) -> Finding:
    if not isinstance(store, Store):
        return finding("store", "ok", f"{store.url} answers, and is read-only as HTTP always is")
    holds = f"{store.url} has {'refs' if any(store.list(keys.REFS)) else 'no refs yet'}"
    refusal = None
    if store.local and not os.path.exists(store.url):
        refusal = unwritable(store.url)
    else:
        try:
            pins.pin(store, [])
        except StoreError as error:
            refusal = str(error).partition(". ")[0]
    if refusal:
        fix = "That is enough to read. To publish, or to pin what runs for days, allow writes."
        return finding("store", "warning", f"{holds}, but {refusal}", fix)
    return finding("store", "ok", f"{holds}, and takes writes")


def _throughput(store: ReadableStore, ref: Ref | None) -> Finding:
    ranges = list(islice(_ranges(store, ref), RANGES))
    if sum(length for _, _, length in ranges) < ENOUGH:
        fix = f"Give --ref a snapshot of over {ENOUGH >> 20} MiB."
        return finding("throughput", "absent", "not measured: found too little to read", fix)
    start = time.monotonic()

    def read(wanted: tuple[str, int, int]) -> int:
        done, length = 0, wanted[2]
        if time.monotonic() < start + SECONDS:
            with store.stream(*wanted) as stream:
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


def _ranges(store: ReadableStore, ref: Ref | None) -> Iterator[tuple[str, int, int]]:
    packs: Iterator[tuple[str, int]] = iter(())
    if ref:
        named = (keys.PACKS + pack for pack in refs.head(store, refs.resolve(store, ref)).packs)
        packs = ((key, store.tail(key, 1)[1]) for key in named)
    elif isinstance(store, Store):
        packs = ((listed.key, listed.size) for listed in store.list(keys.PACKS))
    for key, size in packs:
        yield from ((key, at, min(RANGE, size - at)) for at in range(0, size, RANGE))
