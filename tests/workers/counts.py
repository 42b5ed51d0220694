from snapfs.telemetry import trace


def worker_jobs():
    """Return how many jobs worker processes have done for this process so far."""
    return trace.counters()["worker_jobs"]
