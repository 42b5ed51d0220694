"""A server that loads its data and then forks workers: prefork_server.py PORT

It holds 256 MiB of bytes and 300,000 small objects. GET /fork starts 16 workers, each of which does
a little work and then waits. GET /read has every worker hash the 256 MiB.
"""

import hashlib
import multiprocessing
import random
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer

WORKERS = 16

weights = [random.Random(seed).randbytes(16 << 20) for seed in range(16)]
table = {f"key {number}": number for number in range(300_000)}
workers = []


def work(channel):
    channel.send(str(sum(table[f"key {number}"] for number in range(0, len(table), 3000))))
    while channel.recv():
        digest = hashlib.sha256()
        for part in weights:
            digest.update(part)
        channel.send(digest.hexdigest())


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        answers = []
        if self.path == "/fork":
            for _ in range(WORKERS):
                ours, its = multiprocessing.Pipe()
                multiprocessing.get_context("fork").Process(target=work, args=[its]).start()
                workers.append(ours)
            answers = [worker.recv() for worker in workers]
        elif self.path == "/read":
            for worker in workers:
                worker.send(True)
            answers = [worker.recv() for worker in workers]
        self.send_response(200)
        self.end_headers()
        self.wfile.write(" ".join(answers).encode())


HTTPServer(("127.0.0.1", int(sys.argv[1])), Handler).serve_forever()
