"""The GPU benchmark, which `tools/bench-gpu` runs."""
