"""Lazy images under real containerd, through its CRI, from a real registry and a real bucket."""

import io
import json
import os
import re
import signal
import stat
import struct
import tarfile
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from snapfs.node.containerd import chain_of
from snapfs.node.images import ref_of
from tests.node import wrapped
from tests.node.lazy import (
    HANDLER,
    IDLE,
    IMPATIENT,
    LAYERS,
    MOUNT,
    STATE,
    LazyNode,
    registry_of_images,
)
from tools.link import Link
from tools.nodes.containerd import PAUSE
from tools.nodes.cri import CriError
from tools.nodes.images import build, programs, python
from tools.nodes.node import tool, until

FILE, FOLDER = tarfile.REGTYPE, tarfile.DIRTYPE
CGROUPS = "/sys/fs/cgroup"


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    with registry_of_images(tmp_path_factory.mktemp("images")) as found:
        yield found


@pytest.fixture(
    scope="module", params=["1.7 2", pytest.param("2 1.7", marks=pytest.mark.slow)], ids=str
)
def versions(request):
    """The versions of containerd on the first node and on the second."""
    return request.param.split()


@pytest.fixture(scope="module")
def store(minio, versions):
    return {"SNAPFS_STORE": minio.bucket()}


@pytest.fixture(scope="module")
def first(module_containerd, images, store, minio, versions):
    """The node that pulls images first."""
    env = store | minio.environment()
    return LazyNode(module_containerd, images, env, ports=[minio.port], version=versions[0])


@pytest.fixture(scope="module")
def wire(minio):
    with Link(minio.port) as link:
        yield link


@pytest.fixture(scope="module")
def second(module_containerd, images, store, minio, wire, versions):
    env = store | minio.environment(wire.endpoint)
    options = {"version": versions[1], "runc": "1.4"}  # A user namespace needs a recent runc.
    return LazyNode(module_containerd, images, env, ports=[wire.port], **options)


def unique():
    return {"unique": uuid.uuid4().hex}


def test_the_second_node_downloads_no_layer(images, first, second):
    image = images.push({"greeting": "hello"} | unique(), {"greeting": "hello again"})
    with images.downloads(image) as downloaded:
        first.publish(image)
    assert downloaded[-2:] == [1, 2]
    assert f"published layer {image.chains[-1]}" in first.service.log()

    before = second.counted("lazy")
    with images.downloads(image) as downloaded, second.pod() as pod:
        container = pod.run(image, IDLE, security={"run_as_user": {"value": 1000}})
        assert container.exec("cat", "/greeting").stdout == "hello again"
        (lower,) = second.lower_folders(container)
        assert os.path.dirname(lower) == MOUNT
        assert int(container.exec("ls", "-i", "/greeting").stdout.split()[0]) < 2**31
        socket = str(second.node.path("/run/containerd/containerd.sock"))
        assert chain_of(socket, "k8s.io", container.id) == image.chains[-1]
        written = [path.read_text() for path in second.node.path(LAYERS).glob("*/chain")]
        assert image.chains[-1] in written
    assert downloaded == []
    assert second.counted("lazy") == before + 3
    second.forget(image)


def test_images_that_share_lower_layers_stay_right(images, first, second):
    shared = {"shared": "lower", "replaced": "lower", "deleted": "lower"} | unique()
    stored = images.push(shared, {"replaced": "stored", ".wh.deleted": ""})
    prefix, other = images.push(shared), images.push(shared, {"other": "new"})
    first.publish(stored)

    def files(node, image):
        with node.pod() as pod:
            command = ["sh", "-c", "cat /shared /replaced /deleted /other 2>/dev/null"]
            return pod.run(image, IDLE).exec(*command).stdout

    with images.downloads(other) as downloaded:
        assert files(second, stored) == "lowerstored"
        assert files(second, prefix) == "lowerlowerlower"
        assert files(second, other) == "lowerlowerlowernew"
    assert downloaded == [2]
    # That layer was unpacked on lazy ones, and is published from there.
    second.await_publishing()
    with images.downloads(other) as downloaded:
        assert files(first, other) == "lowerlowerlowernew"
    assert downloaded == []
    second.forget(stored, prefix, other)


def layer(*members):
    """Return a tar archive. Each member is a name, a type, and other fields of its header."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=tarfile.PAX_FORMAT) as archive:
        for name, kind, fields in members:
            header, data = tarfile.TarInfo(name), os.fsencode(name) if kind == FILE else b""
            header.type, header.size, header.mtime, header.mode = kind, len(data), 1234.5, 0o755
            for field, value in fields.items():
                setattr(header, field, value)
            archive.addfile(header, io.BytesIO(data))
    return buffer.getvalue()


def described(root):
    """Return all that a program can learn about a tree, apart from inode numbers and ctimes."""
    found, inodes = {}, {}
    for path in sorted([root, *root.rglob("*")]):
        name, status = str(path.relative_to(root)), path.lstat()
        names = os.listxattr(path, follow_symlinks=False)
        facts = [status.st_mode, status.st_uid, status.st_gid, status.st_rdev]
        facts.append({key: os.getxattr(path, key, follow_symlinks=False) for key in names})
        facts.append(status.st_mtime_ns if path != root else None)
        if stat.S_ISREG(status.st_mode):
            facts += [path.read_bytes(), status.st_nlink, inodes.setdefault(status.st_ino, name)]
        found[name] = [*facts, os.readlink(path) if path.is_symlink() else None]
    return found


def test_the_tree_is_the_one_that_overlayfs_gives(images, first, second):
    capability = struct.pack("<5I", 0x02000001, 1 << 10, 0, 0, 0).decode()
    xattrs = {"SCHILY.xattr.user.note": "kept", "SCHILY.xattr.security.capability": capability}
    lower = layer(
        (".", FOLDER, {"mode": 0o700, "uid": 7}),
        *((name, FOLDER, {}) for name in ("opaque", "gone", "merged", "becomes-file")),
        *((f"{name}/old", FILE, {}) for name in ("opaque", "gone", "merged", "becomes-file")),
        ("becomes-folder", tarfile.SYMTYPE, {"linkname": "merged"}),
        ("deleted", FILE, {}),
        ("setuid", FILE, {"mode": 0o6755, "uid": 1000, "gid": 100_000}),
        ("capable", FILE, {"pax_headers": xattrs}),
        ("linked", tarfile.LNKTYPE, {"linkname": "capable", "pax_headers": xattrs}),
        ("null", tarfile.CHRTYPE, {"devmajor": 1, "devminor": 3}),
        ("pipe", tarfile.FIFOTYPE, {}),
        ("not \udcff unicode", FILE, {}),
    )
    upper = layer(
        ("opaque", FOLDER, {"mode": 0o1777}),
        ("opaque/.wh..wh..opq", FILE, {}),
        ("opaque/new", FILE, {"mtime": 99}),
        ("merged", FOLDER, {"uid": 5, "pax_headers": {"SCHILY.xattr.user.folder": "new"}}),
        ("merged/new", FILE, {}),
        ("merged/twin", tarfile.LNKTYPE, {"linkname": "merged/new"}),
        *((f".wh.{name}", FILE, {}) for name in ("deleted", "gone", "never-there")),
        ("becomes-file", FILE, {}),
        ("becomes-folder", FOLDER, {}),
        ("becomes-folder/new", FILE, {}),
    )
    image = images.push(lower, upper, build=build)
    first.publish(image)
    second.pull(image)
    first.cri.call("PullImage", image={"image": image})

    def tree(node, snapshotter):
        snapshots = ["snapshots", f"--snapshotter={snapshotter}"]
        node.containerd.ctr(*snapshots, "prepare", "tree", image.chains[-1])
        command = node.containerd.ctr(*snapshots, "mounts", "/var/tmp", "tree").stdout
        node.node.run("sh", "-c", command)
        try:
            return command, described(node.node.path("/var/tmp"))
        finally:
            node.node.run("umount", "/var/tmp")
            node.containerd.ctr(*snapshots, "rm", "tree")

    (_, expected), (command, lazy) = tree(first, "overlayfs"), tree(second, "snapfs")
    assert MOUNT in command and len(expected["capable"][4]) == 2 and "opaque/old" not in expected
    assert lazy == expected
    assert tree(first, "snapfs")[1] == expected
    second.forget(image)


def test_labels_of_an_image_or_a_pod_change_nothing(images, first, second):
    victim = images.push(unique(), {"owner": "victim"})
    labels = {
        "containerd.io/snapshot.ref": victim.chains[-1],
        "containerd.io/snapshot/cri.manifest-digest": "nonsense",
    }

    def annotate(manifest):
        mapping = {f"containerd.io/snapshot/{kind}mapping": "0:4242:1" for kind in ("uid", "gid")}
        manifest["layers"][-1]["annotations"] = labels | mapping

    first.publish(images.push({"owner": "other"} | unique(), edit=annotate))
    assert victim.chains[-1][7:] not in first.snapfs("ls").stdout
    first.publish(victim)
    with second.pod(labels) as pod:
        container = pod.run(victim, IDLE, annotations=labels)
        assert container.exec("cat", "/owner").stdout == "victim"
    second.forget(victim)


@pytest.fixture(scope="module")
def stored(images, first):
    """An image in the store, with files that tests read for the first time."""
    image = images.push(*({f"unread/{number}": os.urandom(600_000).hex()} for number in range(4)))
    first.publish(image)
    return image


def reads(container, number):
    return len(container.exec("cat", f"/unread/{number}").stdout) == 1_200_000


def test_pods_share_one_page_cache(second, stored):
    def cached(container):
        file = f"{container.bundle}/rootfs/unread/0"
        return int(second.node.run("fincore", "-bno", "RES", file).stdout)

    with second.pod() as one, second.pod() as other:
        reader, idle = one.run(stored, IDLE), other.run(stored, IDLE)
        assert cached(idle) == 0
        assert reads(reader, 0)
        assert cached(idle) >= 1_200_000


def test_a_running_pod_survives_restarts_and_an_upgrade(second, stored):
    node = second.node
    # The service runs as a DaemonSet's pod would: in cgroups and namespaces of its own.
    groups = [path.parent / "daemonset" for path in node.path(CGROUPS).glob("*/cgroup.procs")]
    groups = [group for group in groups if group.parent.name in ("memory", "pids", "unified")]
    groups = groups or [node.path(CGROUPS) / "daemonset"]
    inside = [str(group).partition("/root")[2] for group in groups]
    join = "".join(f"mkdir -p {group}; echo 0 >{group}/cgroup.procs; " for group in inside)
    second.service.stop()
    second.start("sh", "-c", f'{join} exec unshare --uts --ipc "$@"', "sh", AWS_UNUSED="1")
    until(lambda: len(second.mount_processes()) == 2, "the end of the unused mount")
    keeper, server = second.mount_processes()
    for name in ("uts", "ipc"):
        assert node.path(f"/proc/{keeper}/ns/{name}").samefile(node.path(f"/proc/1/ns/{name}"))

    with second.pod() as pod:
        container = pod.run(stored, IDLE)
        for pid in {
            pid for group in groups for pid in (group / "cgroup.procs").read_text().split()
        }:
            os.kill(int(pid), signal.SIGKILL)
        assert second.service.stop() != 0
        second.containerd.restart()
        assert reads(container, 0)
        with second.pod(handler="runc") as other:  # Other runtimes don't need the service.
            assert other.run(PAUSE).state() == "running"

        second.start(AWS_UNUSED="1")
        assert second.mount_processes() == [keeper, server]
        if [*map(int, re.findall(r"\d+", os.uname().release))] >= [6, 9]:
            second.kill(server)
            assert reads(container, 1)

        second.restart()  # Its environment differs, so it starts a mount of its own.
        assert len(second.mount_processes()) == 4
        assert reads(container, 2)
        assert reads(pod.run(stored, IDLE, name="new"), 3)
    until(lambda: len(second.mount_processes()) == 2, "the end of the old mount")
    assert keeper not in second.mount_processes()


def test_pods_that_start_together_survive_an_upgrade_of_containerd(
    new_containerd, images, store, minio, stored
):
    env = store | minio.environment()
    lazy = LazyNode(new_containerd, images, env, ports=[minio.port], version="1.7")
    with images.downloads(stored) as downloaded, ThreadPoolExecutor() as pool:
        containers = list(pool.map(lambda _: lazy.pod().run(stored, IDLE), range(3)))
        for program in tool("containerd-2").iterdir():
            lazy.node.link(program)
        lazy.containerd.restart()
        assert lazy.cri.call("Version").runtime_version.startswith("2")
        containers.append(lazy.pod().run(stored, IDLE))
        assert all(reads(container, number) for number, container in enumerate(containers))
    assert downloaded == []


def test_a_pod_is_restored_on_an_empty_node_and_outlives_the_service(
    new_containerd, images, versions, tmp_path
):
    env = {"SNAPFS_STORE": str(tmp_path)}
    one, other = (LazyNode(new_containerd, images, env, wrapper=True, version=v) for v in versions)
    image = images.push(wrapped.FILES, build=python)
    one.publish(image)
    with wrapped.Pods(one.containerd, image) as cold, wrapped.Pods(other.containerd, image) as pods:
        pods.namespace = cold.namespace
        cold.first(pod=cold.pod(wrapped.READY | HANDLER))
        with images.downloads(image) as downloaded:
            container = pods.restored(pod=pods.pod(wrapped.READY | HANDLER))
        assert downloaded == []
        assert other.metric('snapfs_containers_total{event="restored",reason=""}') == 1
        other.service.stop(signal.SIGKILL)
        other.containerd.restart()
        assert wrapped.ask(container, "__import__('fractions').Fraction(4, 2).numerator") == 2
        other.start()


def test_a_mount_that_is_killed_is_replaced(second, stored):
    with second.pod() as pod:
        running, created = pod.run(stored, IDLE), pod.create(stored, IDLE, name="created")
        second.kill(*second.mount_processes())
        created.start()
        assert reads(created, 0)
        running.stop(0)
        assert reads(pod.run(stored, IDLE), 1)  # This is how kubelet restarts a container.


def test_a_reboot_keeps_the_images(images, second, stored):
    pod = second.pod()
    pod.run(stored, IDLE)
    second.reboot()
    with second.cri.pod("daemonset", handler="runc") as other:  # The service's own pod is such.
        assert other.run(PAUSE).state() == "running"
    second.start()
    pod.remove()
    with images.downloads(stored) as downloaded, second.pod() as pod:
        assert second.cri.image(stored)
        assert reads(pod.run(stored, IDLE), 0)
    assert downloaded == []


def test_layers_outlive_their_mount(images, second, stored):
    second.pull(stored)
    script = "echo started; exec sleep infinity"
    bystander = second.node.start("bystander", "unshare", "--mount", "sh", "-c", script)
    bystander.wait_for(bystander.log)  # It has a copy of the mount.
    second.service.stop()
    assert "unmounted" in second.snapfs("node", "--stop-mount").stdout
    until(lambda: not second.mount_processes(), "the end of the mount")
    bystander.stop()
    second.start()
    with images.downloads(stored) as downloaded, second.pod() as pod:
        assert reads(pod.run(stored, IDLE), 0)
    assert downloaded == []
    assert stat.S_IMODE(second.node.path(MOUNT).parent.stat().st_mode) == 0o700
    assert os.listdir(second.node.path(MOUNT)) == []


def test_a_pull_streams_the_working_set(first, second, stored, wire, minio):
    second.forget(stored)
    ref = ref_of(stored.chains[-1])
    first.snapfs("mount", ref, "/var/tmp", "--record", "--detach")
    first.node.run("cat", "/var/tmp/rootfs/unread/1")
    first.snapfs("unmount", "/var/tmp")
    second.node.run("rm", "-r", "/var/cache/snapfs")
    second.restart(AWS_UNUSED="2")  # A new mount has nothing in its memory.
    wire.reset()
    second.pull(stored)
    until(lambda: wire.counters().fetched_bytes > 600_000, "the working set")
    assert "one by one" not in second.service.log()
    asked = [request.path for request in wire.requests()]
    assert [sum(chain[7:] in path for path in asked) for chain in stored.chains] == [1] * 5


def test_a_pod_of_another_runtime_gets_a_lazy_image_at_its_second_try(second, stored):
    with second.pod() as pod, second.cri.pod("plain", handler="runc") as plain:
        lazy = pod.run(stored, IDLE)
        with pytest.raises(CriError, match=r"content digest .* not found"):
            plain.run(stored, IDLE)
        until(lambda: not second.cri.image(stored), "the removal of the image")
        assert reads(plain.run(stored, IDLE), 0)
        assert reads(lazy, 3)
    second.forget(stored)


def test_a_pod_without_the_annotation_runs_on_local_layers(images, second):
    image = images.push(unique())
    with second.cri.pod("unmarked") as pod:
        container = pod.run(image, IDLE)
        assert all(folder.startswith(LAYERS) for folder in second.lower_folders(container))
    second.await_publishing()
    assert image.chains[-1][7:] in second.snapfs("ls").stdout
    second.forget(image)


def test_a_pod_with_a_user_namespace_runs(second, stored):
    # The kernel lets a user namespace mount these only if it can see all of an earlier mount.
    for kind in ("proc", "sysfs"):
        second.node.run("mount", "--mkdir", "-t", kind, kind, f"/run/uncovered-{kind}")
    ids = [{"host_id": 200_000, "container_id": 0, "length": 65_536}]
    options = {"userns_options": {"mode": "POD", "uids": ids, "gids": ids}}
    with second.pod(security={"namespace_options": options}) as pod:
        container = pod.run(stored, IDLE)
        assert container.exec("ls", "-dn", "/", "/unread").stdout.count(" 0 0 ") == 2
        assert reads(container, 0)


def test_the_pause_image_stays_local(images, second, wire):
    image = images.push(unique(), build=build, name="rancher/mirrored-pause")
    wire.reset()
    second.pull(image)
    assert second.metric("snapfs_node_unpublished_layers") == 0
    assert not [request for request in wire.requests() if image.chains[0][7:] in request.path]
    second.forget(image)


def test_a_pull_goes_on_while_the_store_is_down(images, second, wire):
    def unshared(folder, *layers):
        """The node has the usual first layer lazily, and would need the store for that."""
        return build(folder, programs("sleep", "ls") | unique(), *layers)

    second.restart(**IMPATIENT)
    image, before = images.push(unique(), unique(), build=unshared), second.counted("failed")
    wire.inject("stall", None)
    try:
        with images.downloads(image) as downloaded, second.pod() as pod:
            assert pod.run(image, IDLE).exec("ls", "/unique").returncode == 0
        assert downloaded == [0, 1, 2]
        assert second.counted("failed") >= before + 3
        assert "didn't answer within" in second.service.log()
        second.service.stop(signal.SIGKILL)
    finally:
        wire.heal()
    second.start()  # It publishes what the last one couldn't.
    second.await_publishing()
    assert image.chains[-1][7:] in second.snapfs("ls").stdout
    second.forget(image)


def test_a_lazy_image_is_pulled_while_the_store_is_down_unless_it_is_in_use(
    images, first, second, stored, wire
):
    base = unique()
    idle, plain = images.push(base, unique()), images.push(base, unique())
    second.cri.call("PullImage", image={"image": plain})  # This one goes to overlayfs.
    first.publish(idle)
    second.pull(idle)
    with second.pod() as pod:
        assert reads(pod.run(stored, IDLE), 0)
        second.restart(**IMPATIENT)  # It now has no recent answer from the store.
        wire.inject("reset", None)
        try:
            assert reads(pod.run(stored, IDLE, name="more"), 0)
            with pytest.raises(CriError, match="kubelet pulls it from the registry"):
                pod.run(idle, IDLE, name="idle")
            second.await_collection(idle)
            with images.downloads(idle) as downloaded:
                assert pod.run(idle, IDLE, name="idle").exec("ls", "/unique").returncode == 0
        finally:
            wire.heal()
    assert 2 in downloaded
    assert second.cri.image(stored) and second.cri.image(plain)
    second.forget(idle, plain)
    second.restart()


def test_gc_takes_an_image_only_from_a_node_that_has_stopped_pinning_it(
    new_containerd, images, versions, tmp_path
):
    folder = tmp_path / "store"
    lazy = LazyNode(new_containerd, images, {"SNAPFS_STORE": str(folder)}, version=versions[1])
    image = images.push({"unread/0": os.urandom(600_000).hex()})
    lazy.publish(image)
    lazy.forget(image)

    def age():
        for path in folder.rglob("*"):
            os.utime(path, (0, 0))

    with lazy.pod() as pod:
        container = pod.run(image, IDLE)
        assert os.path.dirname(lazy.lower_folders(container)[0]) == MOUNT
        lower, top = map(ref_of, image.chains)
        lazy.snapfs("tag", lower, top)
        age()
        lazy.restart()  # A service pins its layers at first, and then every hour.
        until(lambda: sum(pin.stat().st_mtime > 0 for pin in folder.glob("pins/*")) >= 2, "pins")
        lazy.snapfs("gc")
        assert reads(container, 0)
        assert reads(pod.run(image, IDLE, name="later"), 0)

    lazy.service.stop()
    lazy.snapfs("rm", top)
    age()
    lazy.snapfs("gc")
    lazy.start()
    with images.downloads(image) as downloaded, lazy.pod() as pod:
        with pytest.raises(CriError, match="the store no longer has it"):
            pod.run(image, IDLE)
        lazy.await_collection(image)
        assert reads(pod.run(image, IDLE), 0)
    assert downloaded == [1]


@pytest.mark.parametrize(
    ("arguments", "state", "cause"),
    [
        ([], STATE, "a `snapfs node` is using"),
        ([], "/var/lib/other", "something listens at"),
        (["--socket=/etc/hosts"], "/var/lib/other", "is not a socket"),
        ([], "/opt/state", "is on overlay"),
        ([], "/var/lib/a:b", "without a colon"),
    ],
)
def test_a_service_that_cannot_work_says_why(first, arguments, state, cause):
    done = first.snapfs("node", *arguments, env={"SNAPFS_STATE": state}, check=False)
    assert done.returncode and cause in done.stderr and "Traceback" not in done.stderr


def test_disk_usage_and_nothing_is_left(first, stored):
    with first.pod() as pod:
        container = pod.run(stored, IDLE)
        container.exec("sh", "-c", "cat /unread/0 /unread/1 >/written")
        used = first.snapshots("usage", "-b", container.id).stdout.split()[-2]
        assert 2_400_000 < int(used) < 2_600_000
        first.snapshots("label", container.id, "containerd.io/snapshot/note=kept")
        assert "kept" in first.snapshots("info", container.id).stdout
        # containerd may collect a view at any time, unless something refers to it.
        first.snapshots("label", container.id, "containerd.io/gc.ref.snapshot.snapfs=view")
        [view] = json.loads(first.snapshots("view", "--mounts", "view", stored.chains[0]).stdout)
        assert "ro" in view["Options"]
        first.containerd.collect()
        assert "ro" in first.snapshots("mounts", "/var/tmp", "view").stdout
        first.snapshots("rm", "view")
    for image in first.cri.call("ListImages").images:
        first.cri.remove_image(image.id)
    until(lambda: not os.listdir(first.node.path(LAYERS)), "the removal of all folders")
    assert [path for path in first.node.mounts() if "snapfs" in path] == [MOUNT]
