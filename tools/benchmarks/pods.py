"""GPT-2's pod on an empty node, through containerd's CRI, with the calls that kubelet makes."""

import json
import sys
import time
from collections import defaultdict
from contextlib import contextmanager

from snapfs.node import images
from tools import registry
from tools.benchmarks.containers import BuiltImage
from tools.benchmarks.lab import (
    TIMEOUT,
    Comparison,
    LinkLab,
    Result,
    Target,
    Trial,
    callers_settings,
    expect,
)
from tools.benchmarks.workload import ask
from tools.link import PROFILES, Link
from tools.nodes.containerd import Containerd
from tools.nodes.node import Node, until

OURS, RUN = "snapfs's pod", "`snapfs run`"
TUNED, DEFAULTS = "runc's pod, containerd tuned", "runc's pod, containerd's defaults"
FIRST, RECORDING = "snapfs's first pod ever", "snapfs's pod, while it records"
PORT = 8000
READY = f"http://localhost:{PORT}/answer"
# The chart's admission policy adds the second annotation, by which containerd picks a snapshotter.
ANNOTATIONS = {"snapfs.io/ready": READY, "io.containerd.cri.runtime-handler": "snapfs"}
SNAPSHOTTER = "/run/snapfs/snapshotter.sock"

# A layer comes in parallel ranges, so that the first can use the whole link and be unpacked while
# the rest arrive. containerd also decompresses with igzip, which `tools/setup bench` installs.
TUNING = """
[plugins."io.containerd.transfer.v1.local"]
max_concurrent_downloads = 4
concurrent_layer_fetch_buffer = 33554432
[plugins."io.containerd.snapshotter.v1.overlayfs"]
mount_options = ["volatile"]
"""
WITHOUT_TUNING = {"CONTAINERD_DISABLE_IGZIP": "1", "CONTAINERD_DISABLE_PIGZ": "1"}

# This runs in the node, and prints the seconds that each of some programs took for `state`.
_STATE = """
import json, subprocess, sys, time
container, *programs = sys.argv[1:]
seconds = {program: [] for program in programs}
for program in programs * 50:
    start = time.perf_counter()
    subprocess.check_output([program, "--root", "/run/containerd/runc/k8s.io", "state", container])
    seconds[program].append(time.perf_counter() - start)
print(json.dumps(seconds))
"""


class Pods:
    """The contenders. Each gets a new node, on which only the daemons and the pause image are."""

    def __init__(self, lab: LinkLab) -> None:
        self.lab, self._built = lab, BuiltImage()
        server = lab.cleanup.enter_context(registry.running(lab.folder / "registry"))
        server.push(self._built.spec.removeprefix("oci:"), "gpt2:latest")
        self._pulls = lab.cleanup.enter_context(Link(server.port, **PROFILES["worker"]))
        lab.other_links.append(self._pulls)
        self.image = f"127.0.0.1:{self._pulls.port}/gpt2:latest"
        self.second, self.commands = {}, {}
        self.phases = defaultdict(dict)
        self._right = None

    def first_pod(self, trial: Trial) -> None:
        """Start cold, and stay until the snapshot and the image are in the store."""
        containerd = self._with_snapfs(trial)
        container = self._start(trial, containerd, "snapfs")
        with self._phase(trial, "then, until the snapshot is stored"):
            container.wait_for_log("snapfs: stored snapshot", TIMEOUT)
        with self._phase(trial, "then, until the image is stored"):
            ref = str(images.ref_of(self._built.chain))
            until(lambda: self._is_stored(ref), "the image in the store", TIMEOUT, interval=1)

    def recording_pod(self, trial: Trial) -> None:
        container = self._restore(trial, self._with_snapfs(trial))
        container.wait_for_log("snapfs: stored the working set", TIMEOUT)
        self._await_silence()

    def restored_pod(self, trial: Trial) -> None:
        containerd = self._with_snapfs(trial)
        container = self._restore(trial, containerd)
        self._await_silence()
        with self._second_pod(trial) as second:
            self._restore(second, containerd)
        self._await_silence()
        timing = containerd.node.run(
            sys.executable, "-c", _STATE, container.id, "snapfs-runc", "runc"
        )
        for program, seconds in json.loads(timing.stdout).items():
            result = self.commands.setdefault(program, Result(f"{program} state"))
            result.values += [each * 1000 for each in seconds]

    def tuned_pod(self, trial: Trial) -> None:
        containerd = self._containerd(trial, self._node(trial), config=TUNING)
        self._start(trial, containerd, "runc")
        with self._second_pod(trial) as second:
            self._start(second, containerd, "runc")

    def default_pod(self, trial: Trial) -> None:
        self._start(trial, self._containerd(trial, self._node(trial), env=WITHOUT_TUNING), "runc")

    def prepare_run(self) -> None:
        """Give `snapfs run` a snapshot with a working set. This bypasses the store's link."""
        with self.lab.trial() as trial:
            node = self._node(trial)
            node.reach(self.lab.server.port)
            node.env |= self.lab.server.environment()
            for command in (self._run_command(), ("restore", "gpt2", "--record", "--ready", READY)):
                started = json.loads(
                    node.run("snapfs", *command, "--detach", "--json", timeout=TIMEOUT).stdout
                )
                node.run("snapfs", "stop", started["replica"], "--grace=0")

    def run(self, trial: Trial) -> None:
        node = self._node(trial)
        with trial.timed():
            command = *self._run_command(), "--restore-only", *trial.tracing()
            process = node.start("run", "snapfs", *command)
            with node.network():
                self._check(ask(PORT, "/answer", process))

    def _run_command(self) -> tuple[str, ...]:
        return "run", "gpt2", "--rootfs", f"docker://{self.image}", "--ready", READY

    def _node(self, trial: Trial) -> Node:
        node = trial.cleanup.enter_context(Node(trial.folder / "node"))
        node.reach(self.lab.link.port, self._pulls.port)
        node.env |= callers_settings() | self.lab.measured_env | {
            "SNAPFS_STORE": self.lab.store,
            "SNAPFS_STATE": "/var/lib/snapfs",
            "SNAPFS_CACHE": "/var/cache/snapfs",
        }  # fmt: skip
        return node

    def _containerd(self, trial: Trial, node: Node, **options) -> Containerd:
        containerd = trial.cleanup.enter_context(Containerd(node, **options))
        containerd.registry(self._pulls.port)
        return containerd

    def _with_snapfs(self, trial: Trial) -> Containerd:
        node = self._node(trial)
        service = node.start("snapfs-node", "snapfs", "node", f"--socket={SNAPSHOTTER}")
        service.wait_for(node.path(SNAPSHOTTER).exists)
        if self.lab.traces:
            logs = self.lab.traces / f"{trial.result.file_name}.log"
            logs.parent.mkdir(parents=True, exist_ok=True)
            script = "tail -n +1 /var/log/*.log /var/log/pods/*/*/*.log"
            trial.cleanup.callback(
                lambda: logs.write_text(node.run("sh", "-c", script, check=False).stdout)
            )
        return self._containerd(trial, node, snapshotter=SNAPSHOTTER)

    def _start(self, trial: Trial, containerd: Containerd, handler: str):
        annotations = ANNOTATIONS if handler == "snapfs" else {}
        name = f"gpt2-{trial.folder.name}".replace("_", "0")
        with trial.timed():
            with self._phase(trial, "sandbox"):
                pod = containerd.cri.pod(name, handler=handler, annotations=annotations)
            with self._phase(trial, "pull"):
                if not containerd.cri.image(self.image):
                    pod.pull(self.image)
            with self._phase(trial, "create"):
                container = pod.create(self.image)
            with self._phase(trial, "start"):
                container.start()
            with self._phase(trial, "answer"), pod.network():  # It listens only on loopback.
                self._check(ask(PORT, "/answer"))
        return container

    def _restore(self, trial: Trial, containerd: Containerd):
        container = self._start(trial, containerd, "snapfs")
        container.wait_for_log("snapfs: restored", 10)
        layers = {layer.name for layer in self._built.layers}
        pulled = {request.path.rpartition(":")[2] for request in self._pulls.requests()}
        if layers & pulled:
            raise AssertionError("containerd pulled a layer from the registry")
        return container

    def _second_pod(self, trial: Trial):
        name = f"{trial.result.name}, second on its node"
        return self.lab.trial(self.second.setdefault(name, Result(name)))

    @contextmanager
    def _phase(self, trial: Trial, phase: str):
        start = time.perf_counter()
        yield
        result = Result(f"{trial.result.name}: {phase}")
        result = self.phases[trial.result.name].setdefault(phase, result)
        result.values.append(time.perf_counter() - start)

    def _check(self, answer: str) -> None:
        self._right = self._right or answer  # The first answer is a cold start's.
        expect(answer, self._right)

    def _is_stored(self, ref: str) -> bool:
        return any(row["ref"] == ref for row in self.lab.snapfs("ls"))

    def _await_silence(self) -> None:
        """Wait until the node has fetched and stored all that it wants to."""
        before = None
        while before != (before := self.lab.link.counters()):
            time.sleep(2)


def pod(lab: LinkLab):
    pods = Pods(lab)
    lab.link.shape(**PROFILES["worker"])
    # These two fill the store for the others, so they run once, whatever `--only` says.
    once = {name: Result(name) for name in (FIRST, RECORDING)}
    for result, contender in zip(once.values(), (pods.first_pod, pods.recording_pod), strict=True):
        with lab.trial(result) as trial:
            contender(trial)
        print(f"  {result.name}: {result.median:.3f}", file=sys.stderr, flush=True)
    contenders = {
        OURS: pods.restored_pod,
        RUN: pods.run,
        TUNED: pods.tuned_pod,
        DEFAULTS: pods.default_pod,
    }
    results = lab.race("worker", contenders | lab.prepare(pods.prepare_run, RUN))
    ours = results[OURS].median
    pulled = min(
        (results[name].median for name in (TUNED, DEFAULTS) if results[name].values),
        default=float("nan"),
    )
    targets = [
        Target("sooner than the quicker pod that is pulled", pulled / ours, at_least=4),
        Target("later than `snapfs run`", ours - results[RUN].median, at_most=0.5, unit=" s"),
    ]
    yield Comparison("GPT-2's pod on an empty node", results, targets, chart=True)
    yield Comparison("GPT-2's pod, in other cases", once | pods.second)
    shown = (pods.phases[name].values() for name in (OURS, TUNED, FIRST))
    yield Comparison(
        "The phases of GPT-2's pod", {each.name: each for row in shown for each in row}
    )
    if pods.commands:
        added = pods.commands["snapfs-runc"].median - pods.commands["runc"].median
        target = Target("added by the wrapper", added, at_most=20, unit=" ms")
        yield Comparison("A command that `snapfs-runc` passes on", pods.commands, [target], "ms")
