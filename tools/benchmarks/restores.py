"""Time to a process's first correct answer."""

from pathlib import Path

from tools.benchmarks import peers
from tools.benchmarks.lab import Comparison, LinkLab, Result, Target
from tools.benchmarks.workload import Workload

RECORDED, UNRECORDED = "snapfs, recorded", "snapfs, not recorded"
DOWNLOAD = "download, then `criu restore`"
OTHER, RECORDING = "snapfs, asked for other pages than were recorded", "snapfs, while it records"
WARM, LOCAL = "snapfs, warm cache", "`criu restore` from local disk"
HEAP_MIB = 1024
GENERATIONS = 30


def heap(lab: LinkLab):
    server = Workload(lab, "heap_server.py", HEAP_MIB)
    images = _prepare(server, "/answer", "/other")
    results = _from_empty_cache(
        server, peers.CACHING, {OTHER: server.restore("recorded", "/other")}
    )

    def sooner(what: str, name: str, at_least: float) -> Target:
        ratio = results[DOWNLOAD].median / results[name].median
        return Target(f"{what}, sooner than download plus restore", ratio, at_least=at_least)

    targets = [
        sooner("recorded", RECORDED, 5),
        sooner("not recorded", UNRECORDED, 2),
        sooner("asked for other pages", OTHER, 2),
        _cost_of_recording(results),
    ]
    yield Comparison("1 GiB heap, of which the answer needs 1/16", results, targets, chart=True)
    yield _from_warm_cache(server, images, "1 GiB heap", at_most=1)


def gpt2(lab: LinkLab):
    server = Workload(lab, "gpt2_server.py")
    images = _prepare(server, "/answer")
    results = _from_empty_cache(server, peers.CACHED_STREAMING, {})
    ours = results[RECORDED].median
    targets = [
        Target("sooner than download plus restore", results[DOWNLOAD].median / ours, at_least=1.3),
        Target("over the floor", ours / results["floor"].median, at_most=1.3),
        _cost_of_recording(results),
    ]
    yield Comparison("GPT-2 behind HTTP", results, targets, chart=True)
    yield _from_warm_cache(server, images, "GPT-2", at_most=1.1)


def whole_heap(lab: LinkLab):
    server = Workload(lab, "heap_server.py", HEAP_MIB)
    with server.running("/check") as pid:
        images = server.dump(pid, "images")
        server.checkpoint(pid, "recorded")
    server.record("recorded", "/check")
    yield _from_warm_cache(server, images, "1 GiB heap that is read whole", 1.1, "/check")


def large_heap(lab: LinkLab):
    contenders = {}
    for gib in (1, 10):
        server, ref = Workload(lab, "heap_server.py", gib << 10), f"heap{gib}"
        with server.running("/answer") as pid:
            server.checkpoint(pid, ref)
        server.record(ref)
        contenders[f"snapfs, {gib} GiB"] = server.restore(ref)
    results = lab.race("worker", contenders)
    small, large = results.values()
    target = Target("time for 10 GiB over 1 GiB", large.median / small.median, at_most=1.3)
    yield Comparison("Ten times the heap, the same working set", results, [target])


def generations(lab: LinkLab):
    server = Workload(lab, "heap_server.py", HEAP_MIB)
    first_answer, every_page = {}, {}
    with server.running("/ping") as pid:
        for generation in range(1, GENERATIONS + 1):
            server.checkpoint(pid, ref := f"heap:{generation}")
            if generation in (1, GENERATIONS):
                server.right = {route: server.ask(route) for route in ("/answer", "/check")}
                name = f"snapfs, generation {generation}"
                first_answer[name] = server.restore(ref)
                every_page[name] = server.restore(ref, "/check")
            server.ask("/churn")
    for title, contenders in (("every page", every_page), ("first answer, recorded", first_answer)):
        for generation in (1, GENERATIONS) if contenders is first_answer else ():
            server.record(f"heap:{generation}")
        results = lab.race("worker", contenders)
        first, last = results.values()
        target = Target("the last over the first", last.median / first.median, at_most=1.2)
        yield Comparison(f"{GENERATIONS} generations of a 1 GiB heap: {title}", results, [target])


def _prepare(server: Workload, *routes: str) -> Path:
    """Make the snapshots `recorded` and `plain`, upload CRIU's own images, and return those."""
    with server.running(*routes) as pid:
        images = server.dump(pid, "images")
        # Make two snapshots, since a working set belongs to a snapshot id.
        for ref in ("recorded", "plain"):
            server.checkpoint(pid, ref)
    peers.upload(server.lab, images, "images")
    server.record("recorded")
    return images


def _from_empty_cache(server: Workload, lazy_settings: list[str], more: dict) -> dict[str, Result]:
    ours = {RECORDED: server.restore("recorded"), UNRECORDED: server.restore("plain"), **more}
    ours[RECORDING] = server.recording("plain")
    results = server.lab.race("worker", ours | server.from_store("images", lazy_settings))
    return results | {"floor": server.floor("recorded")}


def _cost_of_recording(results: dict[str, Result]) -> Target:
    ratio = results[RECORDING].median / results[UNRECORDED].median
    return Target("a recording restore, over an unrecorded one", ratio, at_most=1.5)


def _from_warm_cache(
    server: Workload, images: Path, title: str, at_most: float, route: str = "/answer"
) -> Comparison:
    contenders = {
        WARM: server.restore("recorded", route, warm=True),
        LOCAL: server.stock(lambda _: images, route=route),
    }
    results = server.lab.race("worker", contenders)
    ratio = results[WARM].median / results[LOCAL].median
    target = Target("time over plain CRIU", ratio, at_most=at_most)
    return Comparison(f"{title}, with the data on the worker", results, [target])
