"""The implementations of `Step`: host checks, reseeding, hooks and the GPU."""
