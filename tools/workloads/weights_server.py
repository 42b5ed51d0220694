"""A server that maps a file of weights, as `from_pretrained` does, and reads it as a model would.

python weights_server.py PORT FILE

GET /answer   reads every tensor in order, each with all cores; gives a digest
GET /part     the same, for every sixteenth tensor
"""

import mmap
import os
import sys
import zlib
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer

TENSOR = 32 << 20


def main(port, path):
    with open(path, "rb") as file:
        weights = memoryview(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ))
    pool = ThreadPoolExecutor(threads := len(os.sched_getaffinity(0)))
    share = TENSOR // threads

    def digest(step):
        total = 0
        for start in range(0, len(weights), step * TENSOR):
            rows = (weights[at : at + share] for at in range(start, start + TENSOR, share))
            total = zlib.crc32(repr(list(pool.map(zlib.crc32, rows))).encode(), total)
        return b"%08x" % total

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            body = digest(16 if self.path == "/part" else 1)
            self.send_response(200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    HTTPServer(("127.0.0.1", int(port)), Handler).serve_forever()


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(*sys.argv[1:])
