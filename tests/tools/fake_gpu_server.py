"""The commands of tools/examples/gpu_server.py, with a context on the fake driver as the model."""

import json
import os
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

SIZE = 8 << 20


def serve(weights: bytes, port: int) -> None:
    sys.path.insert(0, str(Path(__file__).parents[1] / "gpu"))
    from fake.context import Context

    context = Context(weights, set())

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(
                json.dumps({"logits": context.compute(), "cuda_graphs": True}).encode()
            )

    HTTPServer(("127.0.0.1", port), Handler).serve_forever()


match sys.argv[1:]:
    case "weights", _, folder:
        os.mkdir(folder)
        Path(folder, "weights").write_bytes(os.urandom(SIZE))
        print(json.dumps({"weights": "random", "parameters": SIZE // 2}))
    case "serve", folder, "--port", port, *flags:
        if os.environ.get("FAILING_FLAG") in flags:
            sys.exit("this start was told to fail")
        serve(Path(folder, "weights").read_bytes(), int(port))
