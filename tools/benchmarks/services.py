"""A service with `--idle`: how soon it wakes, what it holds asleep, and what its proxy costs."""

import shutil
import time
from functools import partial

import psutil

from tools import nginx, servers
from tools.benchmarks import load
from tools.benchmarks.lab import WORKLOADS, Comparison, LinkLab, Result, Target, Trial, expect
from tools.benchmarks.serving import BODY, COLD, WARM, Embedder

IDLE = 1.0
LOAD_SECONDS, CLIENTS = 3.0, 8
ASLEEP = "snapfs, asleep, warm cache"
DIRECT, PROXIED, NGINX = "snapfs serve", "snapfs serve --idle", "snapfs serve behind nginx"

_PROXY = """
access_log off;
upstream replica {{ server 127.0.0.1:{inner}; keepalive 64; keepalive_requests 1000000; }}
server {{
    listen 127.0.0.1:{outer};
    keepalive_requests 1000000;
    location / {{
        proxy_pass http://replica; proxy_http_version 1.1; proxy_set_header Connection "";
    }}
}}
"""


def sleep(lab: LinkLab):
    model = Embedder(lab)
    yield from _waking(lab, model)
    example = model.words[:3], "/similarity", BODY
    constant = ("serve", "constant", f"{WORKLOADS}/constant.py:Constant"), "/answer", b""
    yield _rates(lab, "all-MiniLM-L6-v2", *example, keep=True, least=0.9)
    yield _rates(lab, "all-MiniLM-L6-v2", *example, keep=False, least=0.9)
    yield _rates(lab, "a method that does nothing", *constant, keep=True)
    yield _rates(lab, "a method that does nothing", *constant, keep=False)


def _waking(lab: LinkLab, model: Embedder):
    held = Result("snapfs, asleep")

    def wake(trial: Trial, is_warm: bool) -> None:
        model.fill_cache(trial)
        started = trial.result_of(trial.start_replica(*model.words, "--idle", IDLE, watch=False))
        for is_timed in (False, True):  # Memory is measured after the service has served.
            while trial.snapfs("ps")[0]["state"] != "sleeping":
                time.sleep(IDLE / 2)
            if not is_timed:
                expect(model.ask(), [model.right])
        time.sleep(IDLE)  # The process that notes the start in the store ends meanwhile.
        held.values.append(psutil.Process(started["supervisor_pid"]).memory_info().rss / 2**20)
        if not is_warm:
            shutil.rmtree(trial.folder / "cache")
        with trial.timed():
            expect(model.ask(), [model.right])

    contenders = {
        ASLEEP: partial(wake, is_warm=True),
        "snapfs, asleep, empty cache": partial(wake, is_warm=False),
        WARM: model.warm,
        COLD: model.cold,
    }
    results = lab.race("worker", contenders)
    ratio = results[COLD].median / results[ASLEEP].median
    target = Target("sooner than a cold start, from a warm cache", ratio, at_least=10)
    yield Comparison("Waking all-MiniLM-L6-v2, first answer", results, [target])
    target = Target("the most", max(held.values, default=float("nan")), at_most=40, unit=" MiB")
    title = "Resident memory of that service while it sleeps"
    yield Comparison(title, {held.name: held}, [target], unit="MiB")


def _rates(lab: LinkLab, what: str, words, path: str, body: bytes, *, keep: bool, least=None):
    def measure(trial: Trial, way: str) -> None:
        inner, outer = servers.free_ports(2)
        trial.env["SNAPFS_CACHE"] = lab.env["SNAPFS_CACHE"]
        flags = ["--idle=1h"] if way == PROXIED else []
        trial.result_of(trial.start_replica(*words, "--port", inner, *flags, watch=False))
        right = load.ask(inner, path, body)
        while not trial.is_filled():
            time.sleep(0.2)
        if way == NGINX:
            site = _PROXY.format(inner=inner, outer=outer)
            trial.cleanup.enter_context(nginx.running(trial.folder / "nginx", site, outer))
        port = outer if way == NGINX else inner
        rate = partial(load.rate, port, path, body, right, clients=CLIENTS, keep=keep)
        rate(seconds=LOAD_SECONDS / 3)
        trial.result.values.append(rate(seconds=LOAD_SECONDS))

    results = lab.race(None, {way: partial(measure, way=way) for way in (DIRECT, PROXIED, NGINX)})
    ratio = results[PROXIED].median / results[DIRECT].median
    targets = [Target("rate with `--idle`, over that without", ratio, least)] if least else []
    title = f"Requests to {what}, on {'kept' if keep else 'new'} connections"
    return Comparison(title, results, targets, unit="requests/s")
