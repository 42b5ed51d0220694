"""Which containers share a snapshot, and which must never get another's memory."""

import base64
import json

import pytest

from tests.node.wrapped import COMMAND, READY, Pods, ask, environment, how_it_started, load_image
from tools.nodes.containerd import GATEWAY
from tools.nodes.node import until

UNCONFINED = {"snapfs.io/seccomp": "unconfined"}


@pytest.fixture(scope="module")
def cluster(module_containerd, tmp_path_factory):
    folder = tmp_path_factory.mktemp("keys")
    containerd = module_containerd(env=environment(folder / "store"))
    return containerd, load_image(containerd, folder / "image")


@pytest.fixture
def pods(cluster):
    with Pods(*cluster) as pods:
        yield pods


def token(account, pod):
    claims = {"sub": f"system:serviceaccount:{account}", "kubernetes.io": {"pod": {"name": pod}}}
    return f"eyJhbGc.{base64.urlsafe_b64encode(json.dumps(claims).encode()).decode().strip('=')}.x"


def service(name, address):
    url = f"tcp://{address}:80"
    values = {"SERVICE_HOST": address, "PORT": url, "PORT_80_TCP": url, "PORT_80_TCP_ADDR": address}
    return {f"{name}_{key}": value for key, value in values.items()}


def test_whatever_memory_may_depend_on_is_part_of_the_key(pods, tmp_path):
    def options(password="one", account="web", seed="a", claim="pv-1", env=(), mounts=(), **more):
        pod = pods.pod(**more.pop("pod", {}))
        volumes = {
            "/secret": pod.volume("secret", {"password": password}, kind="secret"),
            "/token": pod.volume("aws", {"token": token(account, pod.name)}, kind="projected"),
            "/scratch": pod.volume("scratch", {"from-init": seed}),
            "/usr/share/nvidia": pod.volume(f"{claim}/mount", kind="csi").removesuffix("/mount"),
        }
        # A persistent volume keeps its files, so this one has none that would differ.
        pods.node.run("rm", "-r", f"{volumes['/usr/share/nvidia']}/mount")
        own = {"POD_NAME": pod.name, "POD_IP": pod.ip, "UID": pod.uid, "NODE_NAME": "node1"}
        own["LABEL"] = f"pod={pod.name},team={more.pop('team', 'a')}"
        variables = {
            "MODE": "a",
            "CACHE_HOST": GATEWAY,
            **own,
            **service("DB", "10.96.0.5"),
            **dict(env),
        }
        return {"pod": pod, "env": variables, "mounts": volumes | dict(mounts)} | more

    pods.node.run("ip", "address", "add", "10.96.0.9/32", "dev", "lo")  # As kube-proxy may.
    born = ask(pods.first(**options()), "BORN")
    other_image = load_image(pods.containerd, tmp_path, "example.test/app:2", more="")
    changes = [
        ("the variable MODE", {"env": {"MODE": "b"}}),
        ("the variable DB_PORT", {"env": {"DB_PORT": "5432"}}),
        ("the variable CACHE_HOST", {"env": {"CACHE_HOST": "10.96.0.9"}}),
        ("the variable LABEL", {"team": "b"}),
        ("the variable HOSTNAME", {"env": {"HOSTNAME": "0.0.0.0"}}),
        ("the command", {"setup": "pass"}),
        ("the volume at /secret", {"password": "two"}),
        ("the volume at /token", {"account": "admin"}),
        ("the volume at /scratch", {"seed": "b"}),
        ("the volume at /usr/share/nvidia", {"claim": "pv-2"}),
        ("the mounts", {"mounts": {"/more": str(tmp_path / "blobs")}}),
        ("the security context", {"security": {"capabilities": {"drop_capabilities": ["ALL"]}}}),
        ("the security context", {"security": {"run_as_user": {"value": 1000}}}),
        ("the security context", {"security": {"supplemental_groups": [2000]}}),
        ("the security context", {"security": {"readonly_rootfs": True}}),
        ("the security context", {"pod": {"sysctls": {"kernel.shm_rmid_forced": "1"}}}),
        ("the security context", {"pod": {"annotations": READY | UNCONFINED}}),
        ("the security context", {"pod": {"security": {"namespace_options": {"network": "NODE"}}}}),
        ("no snapshot fits", {"image": other_image}),
        ("no snapshot fits", {"pod": {"namespace": "another"}}),
        ("DB_PORT has changed", {"env": service("DB", "10.96.0.6")}),
    ]
    for cause, change in changes:
        if cause == "DB_PORT has changed":  # This one replaces the snapshot, so it comes last.
            again = pods.restored(**options(env=service("NEW", "10.96.0.7")))
            assert ask(again, "BORN") == born
            assert "values of LABEL, NODE_NAME, POD_IP, POD_NAME, UID." in again.logs()
        container = pods.run(**options(**change))
        log = how_it_started(container)
        assert "starting cold" in log, change
        assert cause in log or "has changed" in cause, log
        container.stop(0)
    assert "has changed since the snapshot" in log


def test_another_kind_of_node_gets_another_snapshot(pods):
    pods.first()
    older_cpu = "sed -E 's/ (popcnt|crc32)//' /proc/cpuinfo >/run/cpuinfo"
    pods.node.run("sh", "-c", f"{older_cpu} && mount --bind /run/cpuinfo /proc/cpuinfo")
    pods.callback(pods.node.run, "umount", "/proc/cpuinfo")
    assert "differs from the last one on this node in the kind of node" in pods.cold()


def test_a_volume_with_too_many_entries_is_named(pods, tmp_path):
    for number in range(10_001):
        (tmp_path / str(number)).touch()
    log = pods.cold(mounts={"/data": tmp_path})
    assert "/data has over 10,000 entries" in log and "snapfs.io/ignore" in log


def test_a_program_that_needs_io_uring_gets_it_at_its_second_start(pods):
    setup = """
import ctypes, errno
ctypes.CDLL(None, use_errno=True).syscall(425, 0, None)  # This is io_uring_setup.
if "Seccomp:\\t2" in Path("/proc/self/status").read_text():
    sys.exit(errno.errorcode[ctypes.get_errno()])
"""
    filtered = pods.run(setup)
    assert filtered.wait() == 1
    filtered.wait_for_log("ENOSYS")
    until(lambda: not pods.supervisors())
    pods.first(setup)


def test_a_volume_that_changes_during_the_start_prevents_the_snapshot(pods, tmp_path):
    write = "Path('/data', BORN).touch()"
    container = pods.run(write, mounts={"/data": str(tmp_path)})
    log = container.wait_for_log("no snapshot was stored")
    assert f"/data/{ask(container, 'BORN')} has changed" in log and "snapfs.io/ignore" in log

    ignoring = READY | {"snapfs.io/ignore": "/data/, TRACE"}

    def options(trace):
        return {"pod": pods.pod(ignoring), "mounts": {"/data": tmp_path}, "env": {"TRACE": trace}}

    first = pods.first(write, **options("1"))
    assert ask(pods.restored(write, **options("2")), "BORN") == ask(first, "BORN")


def test_a_value_that_differs_in_each_pod_does_not_fill_the_store(pods):
    for number in range(5):
        pods.run(env={"ID": str(number)}).stop(0)
    log = pods.run(env={"ID": "5"}).wait_for_log("no snapshot was stored")
    assert "the variable ID differs in each pod" in log
    pods.first(env={"ID": "6"}, pod=pods.pod(name="other-5d8f7c-bcdfg"))
    pods.first(env={"ID": "5"})


def test_a_statefulsets_pod_gets_only_its_own_memory(pods):
    def member(name, annotations=READY):
        pod = pods.pod(annotations, name=name)
        hosts = f"{pod.ip}\t{name}.db.default.svc.cluster.local\t{name}\n"  # As kubelet writes it.
        pods.node.write(f"{pod.folder}/etc-hosts", hosts)
        return pod

    born = ask(pods.first(pod=member("db-0")), "BORN")
    assert "the host name" in pods.cold(pod=member("db-1"))
    assert ask(pods.restored(pod=member("db-0")), "BORN") == born

    alike = READY | {"snapfs.io/ignore": "HOSTNAME"}
    born = ask(pods.first(pod=member("db-2", alike)), "BORN")
    assert ask(pods.restored(pod=member("db-3", alike)), "BORN") == born
    assert "values of HOSTNAME" in pods.restored(pod=pods.pod(name="bare")).logs()


def test_a_pods_check_is_for_the_container_that_listens(pods):
    pod = pods.pod(READY | {"snapfs.io/ready-timeout.sidecar": "2s"})
    sidecar = pod.run(pods.image, ["sleep", "1000"], name="sidecar")
    pods.first(pod=pod)
    log = sidecar.wait_for_log("no snapshot was stored")
    assert "not ready after 2 s" in log and "it doesn't listen" in log
    assert sidecar.state() == "running"


def test_an_exec_check_and_exec_probes_do_not_get_into_the_snapshot(pods):
    annotations = {"snapfs.io/ready.app": "exec:test -e /tmp/ready"}
    first = pods.pod(annotations).run(pods.image, COMMAND)
    born = ask(first, "BORN")
    assert first.exec("sh", "-c", "touch /tmp/ready; sleep 3").returncode == 0
    until(lambda: "stored" in first.logs(), first.logs)
    second = pods.pod(annotations).run(pods.image, COMMAND)
    assert ask(second, "BORN") == born, first.logs()
