"""Streams, bytes and the OpenAPI document work in a restored replica, with no further import."""

import urllib.request

MODEL = """
    import sys, threading
    from snapfs import app

    class Model:
        @app.before_snapshot
        def note(self): self.modules = set(sys.modules)

        @app.method
        def split(self, data: bytes, size: int):
            assert threading.current_thread() is threading.main_thread()
            for at in range(0, len(data), size):
                yield data[at : at + size]

        @app.method
        async def reverse(self, data: bytes): return data[::-1]

        @app.method
        def imported(self): return sorted(set(sys.modules) - self.modules)
"""


def test_a_restored_replica_streams_and_describes_itself(serve, write):
    def post(path, body, accept):
        url = f"http://127.0.0.1:{served.port}/{path}"
        with urllib.request.urlopen(urllib.request.Request(url, body, {"Accept": accept})) as got:
            return got.read()

    write("model.py", MODEL)
    serve("model.py:Model")
    served = serve("model.py:Model")
    assert served["restored"]
    before = served.call("imported")
    assert (
        post("split?size=2", b"\xff\0\1", "text/event-stream")
        == b'data: "/wA="\n\ndata: "AQ=="\n\n'
    )
    assert post("reverse", b"\xff\0", "*/*") == b"\0\xff"
    assert "/split" in served.request("openapi.json")[1]["paths"]
    assert served.call("imported") == before
