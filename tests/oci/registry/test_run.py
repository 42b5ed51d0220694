"""`run` and `serve` from a registry, in real containers."""

import json
import shutil
import subprocess
import urllib.request

import pytest

import snapfs
from tests.e2e.serving.test_serve_container import image as python_rootfs  # noqa: F401
from tests.oci.archives import Layout, file, tar
from tests.oci.registry.servers import asked
from tests.ports import free_port
from tests.restore.runtimes.rootfs import make_rootfs

SCRIPT = 'echo "$(cat /proc/sys/kernel/random/uuid) $(cat /version)" > /born; exec sleep 999'


def tar_of(root):
    return subprocess.run(["tar", "-cC", root, "."], capture_output=True, check=True).stdout


@pytest.fixture(scope="module")
def versions(tmp_path_factory):
    base = tar_of(make_rootfs(tmp_path_factory.mktemp("root")))
    layout = Layout(tmp_path_factory.mktemp("versions"))
    for version in ("one", "two"):
        layout.add(
            base, tar(file("version", version.encode())), tag=version, Cmd=["sh", "-c", SCRIPT]
        )
    return layout


@pytest.fixture(autouse=True)
def client(home):
    client = snapfs.Client()
    yield client
    for row in client.ps():
        client.stop(row["replica"], grace=0)


@pytest.fixture
def run(client, front, home):
    def run(name, is_new_worker=False):
        """Return whether the start was a restore, the id of its cold start, and its version."""
        if is_new_worker:
            shutil.rmtree(home / "state/fingerprints")
        rootfs = name and f"docker://{front.host}/{name}"
        started = client.run("web", rootfs=rootfs, ready="exec:test -s /born", detach=True)
        with open(f"/proc/{started['pid']}/root/born") as born:
            words = born.read().split()
        client.stop(started["replica"], grace=0)
        return started["restored"], *words

    return run


def test_a_start_follows_its_tag_and_outlives_the_registry(
    run, front, plain, versions, client, caplog, monkeypatch
):
    plain.push(f"{versions.path}:one", "web")

    def move_the_tag(request):
        reply = request.upstream(plain.port)
        if request.path.endswith("/latest"):
            plain.push(f"{versions.path}:two", "web")
        return request.reply(*reply)

    # The tag moves just after it was read, and the snapshot must not be taken for the new image's.
    front.answer.fault = move_the_tag
    assert run("web")[::2] == (False, "one")
    assert asked(front) == ["manifests", "blobs", "blobs", "blobs"]
    front.answer.fault = lambda request: False
    restored, born, version = run("web")
    assert (restored, version) == (False, "two") and "blobs" in asked(front)
    assert run("web", is_new_worker=True) == (True, born, "two") and asked(front) == ["manifests"]

    front.answer.fault = lambda request: request.reply(429, headers={"Retry-After": "3600"})
    assert run("web", is_new_worker=True) == (True, born, "two")
    assert f"docker://{front.host}/web:latest named last time" in caplog.text
    with pytest.raises(snapfs.SnapfsError, match=r"registry is unavailable.*leave out --rootfs"):
        run("web:other")
    front.answer.fault = lambda request: request.reply(404)
    with pytest.raises(snapfs.NotFoundError, match="has no tag latest"):
        run("web")

    # The ref names a container now, and the image that it came from is still found.
    front.answer.fault = lambda request: False
    asked(front)
    assert client.publish("web", rootfs=f"docker://{front.host}/web")["new_bytes"] == 0
    assert asked(front) == ["manifests"]


def test_an_image_that_came_another_way_is_not_pulled(run, front, plain, versions, client):
    plain.push(f"{versions.path}:one", "same")
    client.publish("web", rootfs=f"{versions}:one")
    _, born, _ = run(None)
    pinned = f"same@{versions.tagged[0]['digest']}"
    assert run(pinned, is_new_worker=True) == (True, born, "one") and asked(front) == ["manifests"]
    assert run(pinned) == (True, born, "one") and asked(front) == []


def test_with_store_and_registry_down_a_worker_starts_from_its_cache(
    bucket, front, plain, versions, cli, client, monkeypatch
):
    plain.push(f"{versions.path}:one", "cached")
    rootfs = f"docker://{front.host}/cached"
    command = ["sh", "-c", "exit 7"]
    assert snapfs.Client().run("web", command, rootfs=rootfs)["status"] == 7
    snapfs.Client().prefetch("web")
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{free_port()}")
    monkeypatch.setenv("SNAPFS_RETRY_DEADLINE", "0.2s")
    front.answer.fault = lambda request: request.reply(503)
    assert (
        "named last time" in cli("run", "web", "--rootfs", rootfs, "--", *command, status=7).stderr
    )


def test_serve_restores_from_an_image_in_a_registry(
    python_rootfs,  # noqa: F811
    front,
    plain,
    cli,
    client,
    tmp_path,
):
    layers = tar_of(python_rootfs), tar(file("data/name", b"pulled"))
    layout = Layout(tmp_path / "layout").add(*layers, kind="layer.v1.tar", compress=bytes)
    plain.push(f"{layout.path}:latest", "python")
    for restored, requests in ((False, 4), (True, 1)):
        port = free_port()
        flags = f"--rootfs=docker://{front.host}/python", f"--port={port}", "--detach"
        started = cli.json("serve", "api", "/app/inside.py:api", *flags)
        with urllib.request.urlopen(f"http://127.0.0.1:{port}/", timeout=120) as response:
            assert json.load(response) == [0, "pulled"]
        assert (started["restored"], len(asked(front))) == (restored, requests)
        client.stop(started["replica"], grace=0)
