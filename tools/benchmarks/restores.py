"""Time to a process's first correct answer."""

from tools.benchmarks import peers
from tools.benchmarks.lab import Comparison, LinkLab, Target
from tools.benchmarks.workload import Workload

RECORDED, UNRECORDED = "snapfs, recorded", "snapfs, not recorded"
DOWNLOAD = "download, then `criu restore`"
GENERATIONS = 30


def heap(lab: LinkLab):
    server = Workload(lab, "heap_server.py", 1024)
    results, warm = _restores(server, peers.CACHING, "1 GiB heap")
    sooner = results[DOWNLOAD].median / results[RECORDED].median
    target = Target("sooner than download plus restore", sooner, at_least=5)
    yield Comparison("1 GiB heap, of which the answer needs 1/16", results, [target], chart=True)
    yield warm


def gpt2(lab: LinkLab):
    server = Workload(lab, "gpt2_server.py")
    results, warm = _restores(server, peers.CACHED_STREAMING, "GPT-2")
    ours = results[RECORDED].median
    targets = [
        Target("sooner than download plus restore", results[DOWNLOAD].median / ours, at_least=1.3),
        Target("over the floor", ours / results["floor"].median, at_most=1.3),
    ]
    yield Comparison("GPT-2 behind HTTP", results, targets, chart=True)
    yield warm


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
    server = Workload(lab, "heap_server.py", 1024)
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


def _restores(server: Workload, lazy_settings: list[str], title: str):
    """Return the results from an empty cache, and the comparison from a warm one."""
    lab = server.lab
    with server.running("/answer") as pid:
        images = server.dump(pid, "images")
        # Make two snapshots, since a working set belongs to a snapshot id.
        for ref in ("recorded", "plain"):
            server.checkpoint(pid, ref)
    peers.upload(lab, images, "images")
    server.record("recorded")
    ours = {RECORDED: server.restore("recorded"), "snapfs, not recorded": server.restore("plain")}
    cold = lab.race("worker", ours | server.from_store("images", lazy_settings))
    cold["floor"] = server.floor("recorded")
    warm = lab.race(
        "worker",
        {
            "snapfs, warm cache": server.restore("recorded", warm=True),
            "`criu restore` from local disk": server.stock(lambda _: images),
        },
    )
    cached, local = warm.values()
    target = Target("time over plain CRIU", cached.median / local.median, at_most=1)
    return cold, Comparison(f"{title}, with the data on the worker", warm, [target])
