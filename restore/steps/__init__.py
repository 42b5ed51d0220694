"""The implementations of `Step`: host checks, reseeding, hooks, files, the GPU, limits, uplink."""
