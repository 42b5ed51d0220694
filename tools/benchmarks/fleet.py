"""Eight workers with empty caches start one snapshot at once, behind the nginx cache."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

from tools import nginx
from tools.benchmarks import files
from tools.benchmarks.lab import Comparison, LinkLab, Target, Trial

WORKERS = 8


def fleet(lab: LinkLab):
    packages = files.torch_packages(lab)
    lab.snapfs("publish", "torch", packages)
    with lab.trial() as trial:
        files.load_torch(trial, files.mount(trial, "torch", "--record"))
    nginx.allow_anonymous_reads(lab.server, lab.store)

    def start(trial: Trial, count: int, cached: bool) -> None:
        if cached:
            cache = nginx.cache(trial.folder / "nginx", lab.link.port)
            trial.env["SNAPFS_STORE"] = lab.store.replace(
                "s3:/", trial.cleanup.enter_context(cache)
            )

        def work(number: int) -> None:
            cache = trial.folder / f"cache{number}"
            point = files.mount(trial, "torch", "--cache", cache, name=f"worker{number}")
            files.load_torch(trial, point)

        with trial.timed(), ThreadPoolExecutor(count) as pool:
            list(pool.map(work, range(count)))

    results = lab.race(
        "worker",
        {
            "snapfs, 1 worker": partial(start, count=1, cached=False),
            f"snapfs, {WORKERS} workers": partial(start, count=WORKERS, cached=False),
            f"snapfs, {WORKERS} workers behind nginx": partial(start, count=WORKERS, cached=True),
        },
    )
    one, _, many = (max(result.moved_bytes, default=float("nan")) for result in results.values())
    target = Target("bytes from the store, over one worker's", many / one, at_most=1.3)
    yield Comparison("A fleet mounts one snapshot and imports torch", results, [target])
