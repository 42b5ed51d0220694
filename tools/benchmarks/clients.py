"""Compare snapfs's HTTP client with obstore and `http.client`, on ranged GETs over TLS.

    pip install obstore
    python -m tools.benchmarks.clients

Each run is a new process that reads from nginx on this machine, as one of snapfs's workers would.
The clients take turns, and the table has the medians. Only the client's CPU time is counted.
"""

import json
import os
import sys
import threading
import time
from collections.abc import Callable

KEY = "object"
OBJECT_BYTES = 64 << 20
RANGE_BYTES, SMALL_BYTES = 8 << 20, 4 << 10
# A reader decodes each chunk as it arrives, so a client that can stream is read in such pieces.
CHUNK_BYTES = 256 << 10
THREADS, RANGES_PER_THREAD, SMALL_REQUESTS = 8, 16, 500

# Fetches the range with this offset and length, and returns the number of bytes that arrived.
Fetch = Callable[[int, int], int]


def snapfs_client() -> Fetch:
    from snapfs.store import open_store

    store = open_store("s3://bucket")

    def fetch(offset: int, length: int) -> int:
        with store.stream(KEY, offset, length) as stream:
            return _read_in_chunks(stream.read, length)

    return fetch


def standard_client() -> Fetch:
    """This client neither signs nor retries, so its figures are the best that it could reach."""
    import http.client
    import ssl

    host = os.environ["AWS_ENDPOINT_URL"].removeprefix("https://")
    context, own = ssl.create_default_context(), threading.local()

    def fetch(offset: int, length: int) -> int:
        if not hasattr(own, "connection"):
            own.connection = http.client.HTTPSConnection(host, timeout=10, context=context)
        headers = {"Range": f"bytes={offset}-{offset + length - 1}"}
        own.connection.request("GET", f"/bucket/{KEY}", headers=headers)
        with own.connection.getresponse() as response:
            return _read_in_chunks(response.read, length)

    return fetch


def obstore_client() -> Fetch:
    """Each range is fetched with one call, which gathers it into one buffer."""
    from obstore.store import S3Store

    store = S3Store("bucket")
    return lambda offset, length: len(store.get_range(KEY, start=offset, length=length))


def obstore_streaming_client() -> Fetch:
    from obstore.store import S3Store

    store = S3Store("bucket")

    def fetch(offset: int, length: int) -> int:
        reply = store.get(KEY, options={"range": (offset, offset + length)})
        return sum(map(len, reply.stream(min_chunk_size=CHUNK_BYTES)))

    return fetch


CLIENTS = {
    "snapfs": snapfs_client,
    "http.client": standard_client,
    "obstore": obstore_client,
    "obstore, streaming": obstore_streaming_client,
}


def _read_in_chunks(read: Callable[[int], bytes], length: int) -> int:
    return sum(len(read(min(CHUNK_BYTES, length - at))) for at in range(0, length, CHUNK_BYTES))


def measure(name: str) -> dict[str, float]:
    """Measure one client. The process must not have imported it yet."""
    started = time.process_time()
    fetch = CLIENTS[name]()
    imported = time.process_time()
    fetch(0, SMALL_BYTES)
    connected = time.process_time()

    from concurrent.futures import ThreadPoolExecutor
    from statistics import median

    from snapfs import tuning

    tuning.for_serving()
    latencies = []
    for number in range(SMALL_REQUESTS):
        before = time.perf_counter()
        fetch(number * SMALL_BYTES, SMALL_BYTES)
        latencies.append(time.perf_counter() - before)

    offsets = [n * RANGE_BYTES % OBJECT_BYTES for n in range(THREADS * RANGES_PER_THREAD)]
    with ThreadPoolExecutor(THREADS) as pool:
        wall, cpu = time.perf_counter(), time.process_time()
        moved = sum(pool.map(lambda offset: fetch(offset, RANGE_BYTES), offsets))
        wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    if moved != len(offsets) * RANGE_BYTES:
        raise RuntimeError(f"{name} returned {moved} bytes, which is not what was asked for")
    return {
        "GB/s": moved / wall / 1e9,
        "CPU s/GiB": cpu / moved * (1 << 30),
        "4 KiB GET, ms": median(latencies) * 1e3,
        "Import, CPU ms": (imported - started) * 1e3,
        "First GET, CPU ms": (connected - imported) * 1e3,
    }


def compare(names: list[str], rounds: int) -> dict[str, list[dict[str, float]]]:
    import subprocess
    import tempfile
    from pathlib import Path

    from tools.benchmarks import bucket

    runs: dict[str, list[dict[str, float]]] = {name: [] for name in names}
    with tempfile.TemporaryDirectory() as folder, bucket.serving(Path(folder, "s3")) as server:
        (server.objects / KEY).write_bytes(os.urandom(OBJECT_BYTES))
        # None of the caller's keys, proxies or authorities may reach a client.
        environment = {
            "AWS_ACCESS_KEY_ID": "benchmark",
            "AWS_SECRET_ACCESS_KEY": "benchmark",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_ENDPOINT_URL": server.endpoint,
            "AWS_REGION": "us-east-1",
            "HOME": folder,
        }
        server.tls.trust(environment)
        for name in names * rounds:
            command = [sys.executable, "-m", __spec__.name, "--measure", name]
            runs[name].append(json.loads(subprocess.check_output(command, env=environment)))
    return runs


def main() -> None:
    import argparse
    from importlib.util import find_spec
    from statistics import median

    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--rounds", type=int, default=5, help="runs of each client (default: 5)")
    rounds = parser.parse_args().rounds
    if rounds < 1:
        parser.error("--rounds must be at least 1")
    names = [*CLIENTS]
    if not find_spec("obstore"):
        print("obstore is left out. Add it with `pip install obstore`.", file=sys.stderr)
        names = [name for name in names if not name.startswith("obstore")]
    runs = compare(names, rounds)
    columns = [*runs["snapfs"][0]]
    print(f"| Client | {' | '.join(columns)} |\n|---|{'---|' * len(columns)}")
    for name, results in runs.items():
        medians = (median(result[column] for result in results) for column in columns)
        print(f"| {name} | {' | '.join(f'{value:.2f}' for value in medians)} |")


if __name__ == "__main__":
    # A measured process imports as little as it can, so that no client finds its modules loaded.
    if sys.argv[1:2] == ["--measure"]:
        print(json.dumps(measure(sys.argv[2])))
    else:
        main()
