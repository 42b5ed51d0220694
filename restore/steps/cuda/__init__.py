"""GPU state in checkpoints and restores. `step` orders the work of the other modules."""
