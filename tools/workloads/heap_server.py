"""A server with a large random heap, of which one answer needs only a little.

    python heap_server.py PORT MIB

    GET /answer   checks the same 64 MiB at any size, as scattered 1 MiB regions; gives a digest
    GET /other    the same, with 64 MiB that /answer doesn't touch
    GET /check    checks every page; gives a digest
    GET /churn    rewrites 0.2% of the pages, scattered; gives the generation
    GET /pause    gives the seconds for which it was frozen at most, since the last such request
    GET /ping     touches no heap

If a region doesn't hold what was written, the reply has status 500. All random data is seeded, so
the answers depend only on the size and on the number of churns. It prints "ready" once it listens.
"""

import mmap
import random
import sys
import threading
import time
import zlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

PAGE, REGION = 4096, 1 << 20
ANSWER_REGIONS = 64
CHURN = 0.002  # About one chunk in eight then holds a changed page.
BEAT = 0.005


class Heap:
    def __init__(self, regions):
        self._random = random.Random(regions)
        self._memory = memoryview(mmap.mmap(-1, regions * REGION, mmap.MAP_PRIVATE))
        for index in range(regions):
            self._region(index)[:] = self._random.randbytes(REGION)
        self._sums = [zlib.crc32(self._region(index)) for index in range(regions)]
        self._hot = self._random.sample(range(regions), min(ANSWER_REGIONS, regions))
        rest = sorted(set(range(regions)) - set(self._hot))
        self._other = random.Random(0).sample(rest, min(ANSWER_REGIONS, len(rest)))
        self._generation = 0

    def answer(self):
        return self._digest(self._hot)

    def other(self):
        return self._digest(self._other)

    def check(self):
        return self._digest(range(len(self._sums)))

    def churn(self):
        # The checksums are recomputed below, which would hide a page that is already wrong.
        self.check()
        pages = len(self._memory) // PAGE
        for page in self._random.sample(range(pages), int(pages * CHURN)):
            self._memory[page * PAGE : (page + 1) * PAGE] = self._random.randbytes(PAGE)
        self._sums = [zlib.crc32(self._region(index)) for index in range(len(self._sums))]
        self._generation += 1
        return str(self._generation)

    def _region(self, index):
        return self._memory[index * REGION : (index + 1) * REGION]

    def _digest(self, indexes):
        digest = 0
        for index in indexes:
            if (found := zlib.crc32(self._region(index))) != self._sums[index]:
                raise ValueError(f"region {index} is wrong")
            digest = zlib.crc32(found.to_bytes(4), digest)
        return f"{digest:08x}"


class Heartbeat:
    """A thread that notes the longest gap between its wake-ups. The first request starts it."""

    def __init__(self):
        self._thread = threading.Thread(target=self._beat, daemon=True)
        self._longest = 0

    def pause(self):
        if not self._thread.is_alive():
            self._thread.start()
        time.sleep(4 * BEAT)  # This lets the thread note a pause that has only just ended.
        longest, self._longest = self._longest, 0
        return str(longest)

    def _beat(self):
        last = time.monotonic()
        while True:
            time.sleep(BEAT)
            now = time.monotonic()
            self._longest, last = max(self._longest, now - last), now


def main(port, mebibytes):
    heap = Heap(mebibytes)
    routes = {"/answer": heap.answer, "/check": heap.check, "/churn": heap.churn, "/ping": str}
    routes |= {"/other": heap.other, "/pause": Heartbeat().pause}

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            try:
                status, text = (200, routes[self.path]()) if self.path in routes else (404, "")
            except ValueError as error:
                status, text = 500, str(error)
            self.send_response(status)
            self.send_header("Content-Length", str(len(text)))
            self.end_headers()
            self.wfile.write(text.encode())

    with ThreadingHTTPServer(("127.0.0.1", port), Handler) as server:
        print("ready", flush=True)
        server.serve_forever()


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(*map(int, sys.argv[1:]))
