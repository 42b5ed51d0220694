"""A restored pod behaves as one that runc has started."""

import json
import os

import pytest

from tests.node.wrapped import STATE, Pods, ask, environment, load_image
from tools.nodes.node import until

HOOKS = """
from snapfs import app
seen = []
app.after_restore(lambda: seen.append((os.environ["POD"], os.environ["HOSTNAME"])))
app.ready()
"""
WRITES = """
import mmap, shutil
Path("/app/deleted").unlink()
shutil.rmtree("/app/replaced")
os.mkdir("/app/replaced")
Path("/app/replaced/new").write_text("new")
os.makedirs("/scratch/deep")
Path("/scratch/deep/file").write_text("in a volume")
os.symlink("/etc", "/scratch/link")
log = open("/tmp/log", "w")
shared = open("/dev/shm/shared", "w+b")
shared.truncate(4096)
mapped = mmap.mmap(shared.fileno(), 4096)
mapped[:5] = b"first"
"""


@pytest.fixture(scope="module", params=[("2", "1.4"), ("1.7", "system")], ids=["new", "old"])
def cluster(request, module_containerd, tmp_path_factory):
    version, runc = request.param
    folder = tmp_path_factory.mktemp("wrapper")
    containerd = module_containerd(version=version, runc=runc, env=environment(folder / "store"))
    return containerd, load_image(containerd, folder / "image")


@pytest.fixture
def pods(cluster):
    with Pods(*cluster) as pods:
        yield pods


def test_a_restored_pod_has_logs_exec_limits_stats_and_exit_codes(pods):
    restores = pods.counted("restored")
    security = {"seccomp": {"profile_type": "RuntimeDefault"}, "no_new_privs": True}
    first = pods.first(memory=300 << 20, security=security)
    second = pods.restored(memory=200 << 20, security=security)
    assert ask(second, "BORN") == ask(first, "BORN")
    assert ask(second, "socket.gethostname()") == second.pod.name != first.pod.name
    assert second.exec("cat", "/proc/sys/kernel/hostname").stdout == f"{second.pod.name}\n"
    assert second.exec("sh", "-c", "exit 3").returncode == 3
    token = "Path('/var/run/secrets/kubernetes.io/serviceaccount/token').read_text()"
    assert ask(second, token) != ask(first, token)

    ask(second, "[print('out', flush=True), print('err', file=open('/dev/stderr', 'w'))]")
    second.wait_for_log("err\n")
    until(lambda: second.logs("stdout") == "out\n")
    assert "out" not in first.logs()
    noted = json.loads(pods.node.path(f"{STATE}/containers/running.json").read_text())["containers"]
    assert noted[-2]["snapshot"] == noted[-1]["snapshot"]

    limits = "Path('/sys/fs/cgroup').glob('**/memory.%s')"
    limit = ask(second, f"[*{limits % 'max'}, *{limits % 'limit_in_bytes'}][0].read_text()")
    assert int(limit) == 200 << 20
    before = second.stats().memory.working_set_bytes.value
    ask(second, "globals().update(more=os.urandom(40 << 20))")
    assert second.stats().memory.working_set_bytes.value > before + (30 << 20)
    assert second.stop() == 42 == first.stop()

    third = pods.restored(pod=second.pod, memory=200 << 20, security=security)  # A restart.
    with pytest.raises(OSError):
        ask(third, "len(b'x' * (400 << 20))")
    assert third.wait() == 137
    until(lambda: pods.counted("restored") == restores + 2)

    pods.close()
    until(lambda: not pods.supervisors(), lambda: str(pods.node.processes()))
    assert os.listdir(pods.node.path(f"{STATE}/containers/replicas")) == []
    assert not [mount for mount in pods.node.mounts() if "/run/containerd" in mount]
    assert not any(pods.node.path("/sys/fs/cgroup").glob(f"**/{second.id}"))


def test_hooks_get_the_pods_own_values(pods):
    def options():
        pod = pods.pod(annotations={})
        return {"pod": pod, "env": {"POD": pod.name, "ADDRESS": pod.ip}}

    first, second = pods.first(HOOKS, **options()), pods.restored(HOOKS, **options())
    assert ask(second, "BORN") == ask(first, "BORN")
    for one in (first, second):
        assert ask(one, "seen") == [[one.pod.name, one.pod.name]]
        assert ask(one, "os.environ['ADDRESS']") == one.pod.ip


def test_a_restored_pod_has_the_files_that_the_first_one_wrote(pods):
    def options():
        pod = pods.pod()
        return {"pod": pod, "mounts": {"/scratch": pod.volume("scratch", {"given": "by init"})}}

    first = pods.first(WRITES, **options())
    ask(first, "[mapped.write(b'later'), Path('/tmp/later').touch()]")
    second = pods.restored(WRITES, **options())
    assert sorted(ask(second, "os.listdir('/app')")) == ["replaced", "server.py"]
    assert ask(second, "os.listdir('/app/replaced')") == ["new"]
    assert ask(second, "os.listdir('/tmp')") == ["log"]
    assert ask(second, "Path('/scratch/deep/file').read_text()") == "in a volume"
    assert ask(second, "os.readlink('/scratch/link')") == "/etc"
    assert ask(second, "mapped[:5].decode()") == "first"
    ask(second, "[mapped.write(b'other'), log.write('line'), log.flush()]")
    assert second.exec("cat", "/dev/shm/shared").stdout.startswith("other")
    assert second.exec("cat", "/tmp/log").stdout == "line"
    assert ask(first, "mapped[:5].decode()") == "later"


def test_a_job_that_ends_at_once_keeps_its_exit_code(pods):
    job = "from snapfs import app; app.ready(); print('done', BORN); sys.exit(7)"
    first = pods.run(job, pods.pod(annotations={}))
    assert first.wait() == 7
    until(lambda: not pods.supervisors())  # The upload goes on after the exit.
    second = pods.restored(job, pods.pod(annotations={}))
    assert second.wait() == 7
    assert second.logs("stdout") == first.logs("stdout").removeprefix("setting up\n")
