"""Greedy decoding of a transformers model, with a KV cache, `torch.compile` and CUDA graphs.

This module doesn't use snapfs. Each answer carries a digest of its logits and the number of graphs
compiled so far, so a caller can check that a replica computes the same bits and recompiles nothing.
"""

import hashlib
import math

import torch
from torch._inductor.async_compile import shutdown_compile_workers
from transformers import AutoModelForCausalLM

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# A CUDA graph replays one shape, so the input of every step is padded to this many tokens.
WINDOW = 128
NEW_TOKENS = 4
# The positions in a slot of the cache: the longest sequence, and the padding of its last step.
CONTEXT = 2 * WINDOW


def load_model(name: str) -> torch.nn.Module:
    """Load a model from a folder or from the hub, and move it to the GPU."""
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16).to(DEVICE)


def allocate_cache(model: torch.nn.Module, gib: float) -> torch.Tensor:
    """Return a KV cache with as many slots as fit in `gib`, and at least one."""
    config = model.config
    head = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    slot = config.num_hidden_layers, 2, 1, config.num_key_value_heads, CONTEXT, head
    slots = max(1, int(gib * 2**30) // (math.prod(slot) * model.dtype.itemsize))
    return torch.zeros(slots, *slot, dtype=model.dtype, device=DEVICE)


class Slot:
    """One sequence's keys and values, with the method that the attention layers call."""

    def __init__(self, layers: tuple[torch.Tensor, ...], positions: torch.Tensor) -> None:
        self.layers, self.positions = list(layers), positions

    def update(self, keys: torch.Tensor, values: torch.Tensor, layer: int, *args, **kwargs):
        new = torch.stack([keys, values])
        self.layers[layer] = self.layers[layer].index_copy(3, self.positions, new)
        return self.layers[layer].unbind()


class Decoder:
    def __init__(self, model: torch.nn.Module, cache: torch.Tensor) -> None:
        self.model, self.cache, self.requests = model, cache, 0
        self.compiled_step = torch.compile(self.step, mode="reduce-overhead")
        self.generate([0])  # The first step compiles, and the next ones record the CUDA graph.
        # The compiler's worker processes are idle from here on, and each holds a copy of torch.
        shutdown_compile_workers()

    def step(self, window, positions, last, layers):
        """Return the logits at index `last` of the window, and the slot's new keys and values.

        It changes none of its inputs. A CUDA graph can change an input only at a fixed address, and
        each slot has a different one.
        """
        slot = Slot(layers, positions)
        mask = torch.arange(CONTEXT, device=DEVICE) <= positions[:, None]
        inputs = window[None], mask[None, None], positions[None], slot
        output = self.model(*inputs, use_cache=False, logits_to_keep=last)
        return output.logits[0, 0].float(), slot.layers

    @torch.inference_mode()
    def generate(self, prompt: list[int]) -> dict[str, object]:
        vocabulary = range(self.model.config.vocab_size)
        if not 0 < len(prompt) <= WINDOW - NEW_TOKENS or not all(t in vocabulary for t in prompt):
            raise ValueError(f"give 1 to {WINDOW - NEW_TOKENS} tokens, each in {vocabulary}")
        self.requests += 1
        slot = self.cache[self.requests % len(self.cache)].zero_()
        tokens, cached, digest = list(prompt), 0, hashlib.sha256()
        for _ in range(NEW_TOKENS):
            new = tokens[cached:]
            logits, layers = self.compiled_step(
                torch.tensor(new + [0] * (WINDOW - len(new)), device=DEVICE),
                torch.arange(cached, cached + WINDOW, device=DEVICE),
                torch.tensor([len(new) - 1], device=DEVICE),
                torch.unbind_copy(slot),
            )
            torch.stack(layers, out=slot)
            cached, logits = len(tokens), logits.cpu().numpy()
            digest.update(logits.tobytes())
            tokens.append(int(logits.argmax()))
        counters = torch._dynamo.utils.counters
        return {
            "tokens": tokens[len(prompt) :],
            "logits": digest.hexdigest(),
            "compiled_graphs": counters["stats"]["unique_graphs"],
            "cuda_graphs": DEVICE == "cuda" and not counters["inductor"]["cudagraph_skips"],
            "weights": getattr(self.model.config, "origin", "given"),
        }
