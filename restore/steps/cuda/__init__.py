"""GPU state in checkpoints and restores. `step` calls the driver, and `fill` fetches the state."""
