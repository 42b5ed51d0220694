"""A language model behind HTTP: bf16 weights on a GPU, `torch.compile` and CUDA graphs.

    python gpu_server.py weights 2b /data/2b     # download the weights, or make random ones
    python gpu_server.py serve /data/2b --port 8000
    curl localhost:8000/9707,11,847,829,374      # a prompt, as tokens

It stands for a program that knows nothing of snapfs. With `--blocks`, it serves the class in llm.py
instead, which is the same model inside `app.weights()` and `app.scratch()`.
"""

import argparse
import json
import os
from http.server import BaseHTTPRequestHandler, HTTPServer

import torch
from decoder import DEVICE, Decoder, allocate_cache, load_model
from transformers import AutoConfig, AutoModelForCausalLM

# The published model of each size, and its shape, for hosts that can't download it.
SHAPE = "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads"
MODELS = {
    "tiny": (None, "qwen2", (256, 512, 2, 4, 2)),
    "2b": ("Qwen/Qwen3-1.7B", "qwen3", (2048, 6144, 28, 16, 8)),
    "7b": ("Qwen/Qwen2.5-7B", "qwen2", (3584, 18944, 28, 28, 4)),
}


def save_weights(size: str, folder: str) -> None:
    name, family, shape = MODELS[size]
    try:
        model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16) if name else None
    except OSError:
        model = None
    origin = "random" if model is None else name
    if model is None:
        config = AutoConfig.for_model(family, **dict(zip(SHAPE.split(), shape, strict=True)))
        torch.manual_seed(0)
        with torch.device(DEVICE):
            model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.config.origin = origin
    model.save_pretrained(folder)
    print(json.dumps({"weights": origin, "parameters": model.num_parameters()}))


def build(folder: str, cache_gib: float, blocks: bool):
    """Return an object whose `generate` method answers a prompt."""
    if blocks:
        from llm import Model  # Only this import brings in snapfs.

        return Model(folder, cache_gib)
    model = load_model(folder)
    return Decoder(model, allocate_cache(model, cache_gib))


def serve(model, port: int) -> None:
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            try:
                prompt = [int(word) for word in self.path[1:].split(",")]
                status, reply = 200, model.generate(prompt)
            except ValueError as error:
                status, reply = 400, {"error": f"{error}. Ask like this: GET /9707,11,847"}
            body = json.dumps(reply).encode()
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    server = HTTPServer(("127.0.0.1", port), Handler)
    print(f"process {os.getpid()} serves on port {server.server_port}", flush=True)
    server.serve_forever()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    commands = parser.add_subparsers(dest="command", required=True)
    weights = commands.add_parser("weights")
    weights.add_argument("size", choices=MODELS)
    weights.add_argument("folder")
    serving = commands.add_parser("serve")
    serving.add_argument("folder")
    serving.add_argument("--port", type=int, default=8000)
    serving.add_argument("--cache-gib", type=float, default=0, help="the KV cache (one slot)")
    serving.add_argument("--blocks", action="store_true", help="serve the class in llm.py")
    args = parser.parse_args()
    if args.command == "weights":
        save_weights(args.size, args.folder)
    else:
        serve(build(args.folder, args.cache_gib, args.blocks), args.port)
