"""The names of the GPU benchmark's figures, and the tables and targets that are made of them."""

from tools.benchmarks.lab import Comparison, Result, Target

GIB = 2**30

DIRECTORY, HTTPS = "snapfs, from a directory", "snapfs, over HTTPS"
UNRECORDED = "snapfs, from a directory, without a working set"
SECOND = "snapfs, a second replica on the GPU"
ZEROS = "snapfs, unmodified server, from a directory, without a working set"
PLAIN = "CUDA checkpoint API and plain `criu restore`"
DRIVER = "The driver's restore call in that run"
COLD = "Cold start, with the compiler's disk cache"

SMALL_DIRECTORY = "snapfs, unmodified server without the cache, from a directory"
SMALL_HTTPS = "snapfs, unmodified server without the cache, over HTTPS"

CHECKPOINT = "snapfs checkpoint"
SECOND_CHECKPOINT = "snapfs checkpoint, a second start into the same store"
ZEROS_CHECKPOINT = "snapfs checkpoint, unmodified server"
SMALL_CHECKPOINT = "snapfs checkpoint, unmodified server without the cache"
PLAIN_CHECKPOINT = "CUDA checkpoint API and plain `criu dump`"

OWN_MEMORY = "Host memory of the original process"
PEAK_DIRECTORY = "Host memory at the peak of a restore from a directory"
PEAK_HTTPS = "Host memory at the peak of a restore over HTTPS"
PEAK_UNCACHED = "The same, less the files of the disk cache"
FIRST_VIDEO = "Video memory added by the first replica"
SECOND_VIDEO = "Video memory added by the second replica"

RAW, STORED = "Snapshot, before compression", "Stored for the first start"
ADDED_BY_START = "Added by a second start"
WEIGHT_FILES, ADDED_BY_FILES = "Weight files", "Added by publishing them too"
PLAIN_IMAGE = "Plain CRIU's image"


def comparisons(results: dict[str, Result], model: dict, cache_gib: float) -> list[Comparison]:
    """Return the tables that have rows so far. A target that lacks a figure is NaN."""

    def median(name: str) -> float:
        return results.get(name, Result(name)).median

    def table(title: str, names: list[str], targets: list[Target], unit: str = "s") -> Comparison:
        rows = {name: results[name] for name in names if name in results}
        return Comparison(title, rows, targets, unit)

    def seconds(what: str, name: str, at_most: float) -> Target:
        return Target(what, median(name), at_most=at_most, unit=" s")

    def over_own(what: str, name: str) -> Target:
        return Target(what, median(name) - median(OWN_MEMORY), at_most=4, unit=" GiB")

    weights_gib = 2 * model["parameters"] / GIB  # Two bytes for each bf16 parameter.
    shared = 100 * (median(FIRST_VIDEO) - median(SECOND_VIDEO)) / weights_gib
    remote = median(SMALL_HTTPS) / median(SMALL_DIRECTORY)
    tables = [
        table(
            f"First answer: {model['parameters'] / 1e9:.2f}B parameters, "
            f"{model['weights']} weights, a KV cache of {cache_gib:g} GiB",
            [DIRECTORY, HTTPS, UNRECORDED, SECOND, ZEROS, PLAIN, DRIVER, COLD],
            [
                seconds("From a directory", DIRECTORY, 3.5),
                Target("Sooner than plain CRIU", median(PLAIN) / median(DIRECTORY), at_least=5),
                seconds("Over HTTPS", HTTPS, 4.5),
                seconds("A second replica", SECOND, 1.5),
            ],
        ),
        table(
            "First answer without the KV cache",
            [SMALL_DIRECTORY, SMALL_HTTPS],
            [Target("HTTPS over a directory", remote, at_most=1.15)],
        ),
        table(
            "Checkpoint to a directory",
            [CHECKPOINT, SECOND_CHECKPOINT, ZEROS_CHECKPOINT, SMALL_CHECKPOINT, PLAIN_CHECKPOINT],
            [seconds("Checkpoint", CHECKPOINT, 20)],
        ),
        table(
            "Memory",
            [OWN_MEMORY, PEAK_DIRECTORY, PEAK_HTTPS, PEAK_UNCACHED, FIRST_VIDEO, SECOND_VIDEO],
            [
                over_own("Beyond the process's own, from a directory", PEAK_DIRECTORY),
                over_own("The same over HTTPS, less the disk cache", PEAK_UNCACHED),
                # The margin is for the two CUDA contexts, whose sizes may differ a little.
                Target("Weights that the second replica shares", shared, at_least=95, unit="%"),
            ],
            unit="GiB",
        ),
        table(
            "Bytes stored",
            [RAW, STORED, ADDED_BY_START, WEIGHT_FILES, ADDED_BY_FILES, PLAIN_IMAGE],
            [],
            unit="MiB",
        ),
    ]
    listed = {name for each in tables for name in each.results}
    tables.append(table("Other failures", [name for name in results if name not in listed], []))
    return [each for each in tables if each.results]
