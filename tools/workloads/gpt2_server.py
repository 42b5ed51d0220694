"""GPT-2 behind HTTP, with real weights, in torch on the CPU.

    python gpt2_server.py PORT

    GET /answer[?prompt=TEXT&tokens=N]   the greedy continuation, as text
    GET /ping                            touches no weights

It prints "ready" once it is warm and listens.
"""

import sys
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import parse_qsl, urlsplit

import huggingface_hub
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "openai-community/gpt2"
PROMPT, TOKENS = "The fastest way to start a program is", 4
MAX_TOKENS = 256


def load(kind, file):
    """Ask the network only for what is not on disk yet, so that a cold start isn't slowed."""
    # Check the cache explicitly. Trying offline first and catching the error would not work,
    # because a tokenizer whose files are missing loads as an empty one.
    on_disk = isinstance(huggingface_hub.try_to_load_from_cache(MODEL, file), str)
    return kind.from_pretrained(MODEL, local_files_only=on_disk)


class Model:
    def __init__(self):
        self._model = load(AutoModelForCausalLM, "model.safetensors").eval()
        self._tokenizer = load(AutoTokenizer, "tokenizer.json")
        huggingface_hub.close_session()  # Stock CRIU doesn't dump an open connection.
        # Copy the weights into anonymous memory. They are loaded as a mapping of their file, and a
        # mapped file is not part of a snapshot.
        for tensor in (*self._model.parameters(), *self._model.buffers()):
            tensor.data = tensor.data.clone()

    def answer(self, prompt=PROMPT, tokens=TOKENS):
        inputs = self._tokenizer(prompt, return_tensors="pt", truncation=True, max_length=512)
        with torch.inference_mode():
            output = self._model.generate(
                **inputs,
                max_new_tokens=min(int(tokens), MAX_TOKENS),
                do_sample=False,
                pad_token_id=self._tokenizer.eos_token_id,
            )
        return self._tokenizer.decode(output[0])


def main(port):
    model = Model()
    model.answer()
    routes = {"/answer": model.answer, "/ping": str}

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            url = urlsplit(self.path)
            try:
                route = routes.get(url.path)
                status, text = (200, route(**dict(parse_qsl(url.query)))) if route else (404, "")
            except (TypeError, ValueError) as error:
                status, text = 400, str(error)
            self.send_response(status)
            self.send_header("Content-Length", str(len(body := text.encode())))
            self.end_headers()
            self.wfile.write(body)

    with HTTPServer(("127.0.0.1", port), Handler) as server:
        print("ready", flush=True)
        server.serve_forever()


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(int(sys.argv[1]))
