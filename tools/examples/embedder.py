"""Sentence embeddings with all-MiniLM-L6-v2, as a class.

snapfs serve embedder tools/examples/embedder.py:Embedder --port 8000
curl localhost:8000/similarity -d '{"first": "A cat sleeps.", "second": "A kitten naps."}'
"""

from huggingface_hub import close_session
from sentence_transformers import SentenceTransformer

from snapfs import app


class Embedder:
    def __init__(self):
        self.model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
        self.model.encode(["Warm up, so that no replica has to."])

    @app.before_snapshot
    def disconnect(self):
        close_session()  # Close the connection to the model hub, which no replica could use.

    @app.after_restore
    def greet(self):
        print("This is replica", app.replica_id())

    @app.method
    def embed(self, texts: list[str]):
        return self.model.encode(texts)

    @app.method
    def similarity(self, first: str, second: str):
        vectors = self.model.encode([first, second], normalize_embeddings=True)
        return float(vectors[0] @ vectors[1])
