"""A server that knows nothing of snapfs, and always listens on port 8000."""

import json
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import actions


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        arguments = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        answer = getattr(actions, self.path[1:])(**arguments)
        body = json.dumps(answer | {"client": self.client_address[0]}).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


ThreadingHTTPServer.request_queue_size = 128
ThreadingHTTPServer(("127.0.0.1", 8000), Handler).serve_forever()
