"""A pod's workload. POST / evaluates a Python expression in it, and GET / is its ready check.

Its first argument, if any, is code that runs before it listens.
"""

import json
import os
import signal
import socket
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

BORN = os.urandom(8).hex()  # Two processes share this only if they come from one snapshot.
NAMES = {"os": os, "sys": sys, "socket": socket, "Path": Path, "BORN": BORN}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self._reply("ready")

    def do_POST(self):
        code = self.rfile.read(int(self.headers["Content-Length"]))
        try:
            self._reply(eval(code, NAMES))
        except OSError as error:
            self._reply(type(error).__name__)

    def _reply(self, value):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(value).encode())

    def log_message(self, *_):
        pass


class Server(HTTPServer):
    def server_bind(self):  # The usual one asks a name server for this host's name.
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self.socket.bind(self.server_address)


signal.signal(signal.SIGTERM, lambda *_: os._exit(42))
print("setting up", flush=True)
exec("".join(sys.argv[1:2]), NAMES)
Server(("", 8000), Handler).serve_forever()
