"""A server that answers each request with the next bytes of every one of its OpenSSL generators.

    drawer.py PORT LIBCRYPTO...

It has a forked worker. Both processes have two threads, and each thread draws from the public and
the private generator of each library, in the default library context and in one of its own.
"""

import ctypes
import http.server
import os
import sys
from concurrent.futures import ThreadPoolExecutor


def load(path):
    library = ctypes.CDLL(path)
    library.OSSL_LIB_CTX_new.restype = ctypes.c_void_p
    return [(library, ctypes.c_void_p(context)) for context in (None, library.OSSL_LIB_CTX_new())]


def draw():
    values, buffer = [], ctypes.create_string_buffer(16)
    for library, context in contexts:
        for function in (library.RAND_bytes_ex, library.RAND_priv_bytes_ex):
            assert function(context, buffer, ctypes.c_size_t(16), 0) == 1
            values.append(buffer.raw.hex())
    return values


def draw_on_both_threads():
    return " ".join(draw() + thread.submit(draw).result())


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        body = b""
        if self.path == "/draw":
            os.write(ask, b".")
            body = draw_on_both_threads().encode() + b" " + os.read(answers, 4096)
        self.send_response(200)
        self.end_headers()
        self.wfile.write(body)


contexts = [context for path in sys.argv[2:] for context in load(path)]
draw()
(requests, ask), (answers, answer) = os.pipe(), os.pipe()
is_worker = os.fork() == 0
thread = ThreadPoolExecutor(1)
if is_worker:
    os.close(ask)
    while os.read(requests, 1):
        os.write(answer, draw_on_both_threads().encode())
else:
    http.server.HTTPServer(("127.0.0.1", int(sys.argv[1])), Handler).serve_forever()
