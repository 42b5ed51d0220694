"""A language model behind HTTP: bf16 weights on a GPU, `torch.compile` and CUDA graphs.

    python gpu_server.py weights 2b /data/2b     # download the weights, or make random ones
    python gpu_server.py serve /data/2b --port 8000
    curl localhost:8000/9707,11,847,829,374      # a prompt, as tokens

It doesn't use snapfs. Each answer carries a digest of its logits and the number of graphs compiled
so far. A caller can thus check that a replica computes the same bits and recompiles nothing.
"""

import argparse
import hashlib
import json
import os
from http.server import BaseHTTPRequestHandler, HTTPServer

import torch
from torch._inductor.async_compile import shutdown_compile_workers
from transformers import AutoConfig, AutoModelForCausalLM

# A CUDA graph replays one shape, so every prompt is padded to this many tokens.
WINDOW = 128
NEW_TOKENS = 4

# The published model of each size, and its shape, for hosts that can't download it.
SHAPE = "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads"
MODELS = {
    "tiny": (None, "qwen2", (256, 512, 2, 4, 2)),
    "2b": ("Qwen/Qwen3-1.7B", "qwen3", (2048, 6144, 28, 16, 8)),
    "7b": ("Qwen/Qwen2.5-7B", "qwen2", (3584, 18944, 28, 28, 4)),
}
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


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


class Model:
    def __init__(self, folder: str) -> None:
        self.model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).to(DEVICE)
        self.forward = torch.compile(self.logits, mode="reduce-overhead")
        self.answer([0])  # The first call compiles, and the next ones record the CUDA graph.

    def logits(self, window: torch.Tensor, last: torch.Tensor) -> torch.Tensor:
        return self.model(window, use_cache=False, logits_to_keep=last).logits[0, 0].float()

    @torch.inference_mode()
    def answer(self, prompt: list[int]) -> dict[str, object]:
        vocabulary = range(self.model.config.vocab_size)
        if not 0 < len(prompt) <= WINDOW - NEW_TOKENS or not all(t in vocabulary for t in prompt):
            raise ValueError(f"give 1 to {WINDOW - NEW_TOKENS} tokens, each in {vocabulary}")
        tokens, digest = list(prompt), hashlib.sha256()
        for _ in range(NEW_TOKENS):
            window = torch.tensor([tokens + [0] * (WINDOW - len(tokens))], device=DEVICE)
            logits = self.forward(window, torch.tensor([len(tokens) - 1], device=DEVICE)).cpu()
            digest.update(logits.numpy().tobytes())
            tokens.append(int(logits.numpy().argmax()))
        counters = torch._dynamo.utils.counters
        return {
            "tokens": tokens[len(prompt) :],
            "logits": digest.hexdigest(),
            "compiled_graphs": counters["stats"]["unique_graphs"],
            "cuda_graphs": DEVICE == "cuda" and not counters["inductor"]["cudagraph_skips"],
            "weights": getattr(self.model.config, "origin", "given"),
        }


def serve(folder: str, port: int) -> None:
    model = Model(folder)
    # The compiler's worker processes are idle from here on, and each holds its own copy of torch.
    shutdown_compile_workers()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            try:
                status, reply = 200, model.answer([int(word) for word in self.path[1:].split(",")])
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
    args = parser.parse_args()
    if args.command == "weights":
        save_weights(args.size, args.folder)
    else:
        serve(args.folder, args.port)
