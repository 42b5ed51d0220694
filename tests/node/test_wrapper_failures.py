"""Whatever snapfs can't do, a pod that runc alone could run still runs, and its log says why."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from snapfs.restore.criu import program as criu
from tests.node.wrapped import READY, Pods, ask, environment, load_image
from tools.link import Link
from tools.nodes.containerd import PAUSE
from tools.nodes.node import until

HEAP = "heap = os.urandom(64 << 20); digest = hash(heap)"
# While /run/hold exists, a restore waits with all of its processes in place.
HOLD = """#!/bin/sh
[ "$CRTOOLS_SCRIPT_ACTION" = post-restore ] && [ -e /run/hold ] && echo held >/run/hold || exit 0
while [ -e /run/hold ]; do sleep 0.05; done
"""
USERS = {"mode": "POD", "uids": [{"host_id": 65536, "length": 65536}]}


@pytest.fixture(scope="module")
def shaped(minio):
    with Link(minio.port) as link:
        yield link


@pytest.fixture(scope="module")
def store(minio):
    url = minio.bucket()
    yield url
    minio.remove(url)


@pytest.fixture(scope="module")
def cluster(store, module_containerd, tmp_path_factory, minio, shaped):
    """`store` comes first, so that it is removed only after the node has stopped writing to it."""
    env = environment(store) | minio.environment() | {"AWS_ENDPOINT_URL": shaped.endpoint}
    env |= {"AWS_EC2_METADATA_DISABLED": "true", "SNAPFS_RETRY_DEADLINE": "1s"}
    env |= {"SNAPFS_CACHE_SIZE": "0", "SNAPFS_CRIU": "/usr/local/bin/held-criu"}
    containerd = module_containerd(env=env, runc="1.4")
    containerd.node.write("/usr/local/bin/hold", HOLD, 0o755)
    script = f'#!/bin/sh\nexec {criu.find()} --action-script /usr/local/bin/hold "$@"\n'
    containerd.node.write(env["SNAPFS_CRIU"], script, 0o755)
    containerd.node.reach(int(shaped.endpoint.rpartition(":")[2]))
    return containerd, load_image(containerd, tmp_path_factory.mktemp("image"))


@pytest.fixture
def pods(cluster, shaped):
    with Pods(*cluster) as pods:
        yield pods
        shaped.heal()
        shaped.shape()


@pytest.mark.parametrize(
    ("annotations", "message"),
    [
        ({"snapfs.io/ready": "8000"}, "snapfs.io/ready: '8000' is not a ready check"),
        ({"snapfs.io/ready": "http://db:80/"}, "must ask the container itself"),
        ({"snapfs.io/restore": "pods.other:key"}, "snapfs.io/restore: there is no such annotation"),
        ({"snapfs.io/ready-timeout": "soon\nsnapfs: x"}, "snapfs.io/ready-timeout: "),
    ],
)
def test_a_bad_annotation_is_named(pods, annotations, message):
    before = pods.counted("cold", "annotation")
    log = pods.cold(pod=pods.pod(annotations))
    assert message in log and "\nsnapfs: x" not in log
    assert pods.counted("cold", "annotation") == before + 1


def test_what_can_not_be_restored_runs_under_runc(pods):
    assert "has a terminal" in pods.cold(tty=True)
    shared = pods.pod(security={"namespace_options": {"pid": "POD"}})
    assert "shares its PID namespace" in pods.cold(pod=shared)
    nodes = pods.pod(security={"namespace_options": {"ipc": "NODE"}})
    assert "hostIPC" in pods.cold(pod=nodes)
    segment = ["python3", "-c", "import ctypes; ctypes.CDLL(None).shmget(1, 4096, 0o1600)"]
    assert (pod := pods.pod()).run(pods.image, segment, name="init").wait() == 0
    assert "System V objects" in pods.cold(pod=pod)
    assert "snapshot is off" in pods.cold(pod=pods.pod(READY | {"snapfs.io/snapshot": "Off"}))
    until(lambda: not pods.supervisors())


def test_a_broken_installation_means_a_cold_start(new_containerd, tmp_path):
    (tmp_path / "msgspec.py").write_text("raise ImportError('it is broken')")
    containerd = new_containerd(env={"PYTHONPATH": str(tmp_path)})
    with Pods(containerd, PAUSE) as pods:
        container = pods.pod().run(PAUSE)
        assert "it is broken" in container.wait_for_log("snapfs: starting cold")
        assert container.state() == "running"


def test_a_pod_with_a_user_namespace_runs(pods):
    # The kernel lets a user namespace mount these only if it can see all of an earlier mount.
    for kind in ("proc", "sysfs"):
        pods.node.run("mount", "--mkdir", "-t", kind, kind, f"/run/uncovered-{kind}")
    options = {"namespace_options": {"userns_options": USERS | {"gids": USERS["uids"]}}}
    assert "has a user namespace" in pods.cold(pod=pods.pod(security=options))


def test_a_dump_that_fails_leaves_the_pod_running(pods):
    container = pods.run("held = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW); "
                         "held.send(b'\\x11\\0\\0\\0\\x12\\0\\x01\\x03' + bytes(9))")  # fmt: skip
    assert "netlink socket" in container.wait_for_log("no snapshot was stored")
    assert ask(container, "1 + 1") == 2


def test_a_limit_or_a_store_that_is_down_means_a_cold_start(pods, shaped):
    pods.first(HEAP)
    small = pods.run(HEAP, memory=48 << 20)
    assert "the container's limit is 48 MiB" in small.wait_for_log("starting cold")
    assert small.wait() == 137  # That is what runc alone gives, too.
    assert pods.counted("cold", "memory-limit") == 1

    shaped.inject("throttle", None)
    assert "503" in pods.cold(HEAP)
    assert pods.counted("cold", "store") == 1


def test_a_failed_restore_leaves_no_file_and_is_replaced(pods, tmp_path):
    # The hook fails only in a restored copy, after it has written to the root filesystem.
    setup = """
from snapfs import app
assert not os.path.exists("/tmp/first") and not os.listdir("/scratch")
Path("/tmp/first").touch(), Path("/scratch/first").touch(), Path("/app/deleted").unlink()
host = socket.gethostname()
@app.after_restore
def check():
    assert host == socket.gethostname(), "it has moved"
"""

    def options():
        pod = pods.pod()
        return {"pod": pod, "mounts": {"/scratch": pod.volume("scratch")}}

    pods.first(setup, **options())
    assert "it has moved" in pods.first(setup, **options()).logs()
    third = pods.run(setup, **options())
    assert "failed to restore in the same way" in third.wait_for_log("no snapshot was stored")
    assert ask(third, "1 + 1") == 2


def test_a_pod_never_outlives_the_source_of_its_memory(pods, shaped):
    pods.first(HEAP)
    until(lambda: not pods.supervisors())
    shaped.shape(total_rate=8e6)

    def supervisor_and_guard():
        found = pods.supervisors()
        assert len(found) == 2, pods.node.processes()
        return sorted(found)

    for victim, words in enumerate(("its supervisor was killed", "its guard was killed")):
        container = pods.restored(HEAP)
        pods.node.run("kill", "-KILL", supervisor_and_guard()[victim])
        assert container.wait() == 137
        assert words in container.logs()
        until(lambda: not pods.supervisors())
    assert "its last restore was ended" in pods.cold(HEAP)


def test_memory_that_can_not_be_fetched_ends_the_pod_and_the_restart_is_cold(pods, shaped):
    born, before = ask(pods.first(HEAP), "BORN"), pods.counted("cold", "store")
    shaped.shape(total_rate=8e6)
    container = pods.restored(HEAP)
    shaped.inject("throttle", None)
    shaped.forget_connections(reset=True)
    with pytest.raises(OSError):
        ask(container, "len(set(heap))")
    assert container.wait() == 137
    assert "its next start is cold" in container.logs()
    until(lambda: not pods.supervisors())
    shaped.heal()
    shaped.shape()
    assert "its last restore was ended" in pods.run(HEAP).wait_for_log("is already stored")
    assert (pods.counted("ended", "store"), pods.counted("cold", "store")) == (1, before + 1)
    assert ask(pods.restored(HEAP), "BORN") == born


def test_a_supervisor_that_is_killed_while_criu_runs_means_a_cold_start(pods):
    setup = "Path('/dev/shm/lock').touch(exist_ok=False)"
    pods.first(setup)
    until(lambda: not pods.supervisors())
    (hold := pods.node.path("/run/hold")).touch()

    def kill():
        until(hold.read_text)
        # The lowest pid is that of `create` itself.
        pods.node.run("kill", "-KILL", sorted(pods.supervisors())[1])
        until(lambda: not pods.supervisors()[1:])
        hold.unlink()

    with ThreadPoolExecutor() as pool:
        killing = pool.submit(kill)
        assert "supervisor was killed" in pods.cold(setup)
        killing.result()
    pods.close()
    left = ("sleep 2147483647", "swrk", "server.py", "snapfs")
    until(
        lambda: not any(word in text for text in pods.node.processes().values() for word in left),
        lambda: str(pods.node.processes()),
    )
