"""GPU state in checkpoints and restores: the `step`, and the `fill` that brings it back fast."""
