"""A server that speaks first, and then returns whatever it is sent."""

import socketserver


class Handler(socketserver.BaseRequestHandler):
    def handle(self):
        self.request.sendall(b"hello\n")
        while data := self.request.recv(1 << 16):
            self.request.sendall(data)
        self.request.sendall(b"bye\n")


socketserver.ThreadingTCPServer(("", 7), Handler).serve_forever()
