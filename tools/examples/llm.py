"""A language model on a GPU. Its replicas share the weights, and its KV cache is never stored.

snapfs serve llm tools/examples/llm.py:Model --port 8000 --setup-env MODEL=Qwen/Qwen2.5-7B
curl localhost:8000/generate -d '{"prompt": [9707, 11, 847]}'
"""

import os

from decoder import Decoder, allocate_cache, load_model
from huggingface_hub import close_session

from snapfs import app

MODEL = os.environ.get("MODEL", "Qwen/Qwen3-1.7B")
CACHE_GIB = float(os.environ.get("CACHE_GIB", "24"))


class Model:
    def __init__(self, name: str = MODEL, cache_gib: float = CACHE_GIB):
        with app.weights(shared=True):  # Stored, and streamed straight to the GPU.
            model = load_model(name)
        with app.scratch():  # Never stored. A replica gets zeros.
            cache = allocate_cache(model, cache_gib)
        self.decoder = Decoder(model, cache)  # Compiles, and records the CUDA graph.
        close_session()  # Close the connection to the model hub, which no replica could use.

    @app.method
    def generate(self, prompt: list[int]):
        return self.decoder.generate(prompt)
