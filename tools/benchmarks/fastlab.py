"""The lab of the fast profile: everything on a RAM disk, and a bucket behind TLS with no limit."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path

from tools import servers
from tools.benchmarks import bucket, peers
from tools.benchmarks.lab import Lab, ram_disk
from tools.benchmarks.weights import BLOCK, Weights

# The name of the weights' snapshot, and of the folder in the bucket that has them as they are.
WEIGHTS = "weights"


class FastLab(Lab):
    """Preparation uses the store as a directory. Trials reach the same store as s3://."""

    def __init__(self, gib: float, folder: Path, stack: ExitStack, *options) -> None:
        super().__init__(folder, stack, *options)
        self.size = int(gib * 2**30) // BLOCK * BLOCK
        self.deadline = 60 + 15 * gib
        # A key of `peers.FAST_DOWNLOADS`. The race against `extract` puts its winner here.
        self.best_download = next(iter(peers.FAST_DOWNLOADS))
        self.link = stack.enter_context(bucket.serving(folder / "server"))
        self.bucket, self.objects = bucket.NAME, self.link.objects
        self.link.tls.trust(self.env)
        self.env |= servers.environment(self.link.endpoint)
        self.env["SNAPFS_STORE"] = str(self.objects / "snapfs")
        self.env.setdefault("SNAPFS_CACHE_SIZE", str(max(20 << 30, 2 * self.size)))
        self.measured_env = {"SNAPFS_STORE": f"s3://{self.bucket}/snapfs"}

    @cached_property
    def weights(self) -> Weights:
        weights = Weights(self.objects / WEIGHTS / "model.bin", self.size)
        self.link.list_once(WEIGHTS)
        return weights

    @cached_property
    def published(self) -> dict:
        """The result of publishing the weights, which happens at the first use of this."""
        return self.snapfs("publish", WEIGHTS, self.weights.path.parent)


@contextmanager
def open_fast_lab(gib: float, runs: int, only=(), traces=None) -> Iterator[FastLab]:
    with ram_disk() as folder, ExitStack() as stack:
        yield FastLab(gib, folder, stack, runs, only, traces)
