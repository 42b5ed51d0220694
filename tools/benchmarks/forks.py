"""The memory and the start of a server with forked workers, lazily and with --eager."""

import psutil

from tools.benchmarks.lab import Comparison, LinkLab, Result, Target, Trial, expect, wait_until
from tools.benchmarks.workload import Workload

WAYS = {"snapfs": (), "snapfs `--eager`": ("--eager",)}
CASES = {
    "16 idle workers that were forked before the snapshot": ("before", "/ping"),
    "16 idle workers that are forked right after the restore": ("after", "/fork"),
    "The same workers, once each has read the 256 MiB": ("after", "/fork", "/read"),
}


def forks(lab: LinkLab):
    server = Workload(lab, "prefork_server.py")
    with server.running("/ping") as pid:
        server.checkpoint(pid, "after")
        server.right |= {route: server.ask(route) for route in ("/fork", "/read")}
        lab.snapfs("checkpoint", "before", "--pid", pid)
    for title, (ref, *routes) in CASES.items():
        sizes = {name: Result(name) for name in WAYS}
        contenders = {
            name: _contender(server, [ref, *flags], routes, sizes[name])
            for name, flags in WAYS.items()
        }
        yield Comparison(f"{title}: time", lab.race("worker", contenders))
        lazy, eager = sizes.values()
        target = Target("memory over `--eager`", lazy.median / eager.median, at_most=1.3)
        yield Comparison(f"{title}: memory", sizes, [] if "/read" in routes else [target], "MiB")


def _contender(server: Workload, arguments: list[str], routes: list[str], size: Result):
    def contender(trial: Trial) -> None:
        with trial.timed():
            started = trial.snapfs("restore", *arguments, "--detach")
            trial.cleanup.callback(trial.snapfs, "stop", started["replica"], "--grace=0")
            trial.watch(started["supervisor_pid"])
            for route in routes:
                expect(server.ask(route), server.right[route])
        wait_until(trial.is_filled, "the fill")
        first = psutil.Process(started["pid"])
        family = [first, *first.children()]
        size.values.append(sum(each.memory_full_info().pss for each in family) / 2**20)

    return contender
