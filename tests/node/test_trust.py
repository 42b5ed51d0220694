"""A node with keys uses only the pods' snapshots and the images that an allowed key has signed."""

import snapfs
from tests.keyed import protect
from tests.node.lazy import IDLE, LazyNode, registry_of_images
from tests.node.wrapped import Pods, environment, load_image

_FILES = {"KEY_FILE": "key", "SIGNING_KEY": "signing-key", "ALLOWED_SIGNERS": "allowed-signers"}


def variables(folder, *names):
    return {f"SNAPFS_{name}": str(folder / _FILES[name]) for name in names}


def unsign(monkeypatch):
    """Write each ref again as someone does who has the store's key, but no signing key."""
    with monkeypatch.context() as patch:
        patch.delenv("SNAPFS_SIGNING_KEY")
        patch.delenv("SNAPFS_ALLOWED_SIGNERS")
        for row in (client := snapfs.Client()).ls():
            client.tag(row["ref"], row["ref"])


def test_a_pod_with_a_refused_snapshot_starts_cold(new_containerd, tmp_path, home, monkeypatch):
    protect(monkeypatch, tmp_path)
    (config := tmp_path / "config.toml").write_text('signing_key = "signing-key"')
    env = environment(home / "store") | variables(tmp_path, "KEY_FILE", "ALLOWED_SIGNERS")
    containerd = new_containerd(env=env | {"SNAPFS_CONFIG": str(config)})
    with Pods(containerd, load_image(containerd, tmp_path / "image")) as pods:
        pods.first()
        pods.restored()
        unsign(monkeypatch)
        assert "is refused, because it is not signed" in pods.first().logs()
        assert pods.counted("cold", "untrusted") == 1

        config.write_text("")
        pods.restored()
        unsign(monkeypatch)
        before = snapfs.Client().ls()
        assert "moves no ref" in pods.cold()
        assert pods.counted("not-stored", "untrusted") == 1 and snapfs.Client().ls() == before


def test_a_refused_image_comes_from_the_registry(new_containerd, tmp_path, home, monkeypatch):
    protect(monkeypatch, tmp_path)
    env = {"SNAPFS_STORE": str(home / "store")} | variables(tmp_path, *_FILES)
    with registry_of_images(tmp_path / "images") as images:
        node, image = LazyNode(new_containerd, images, env), images.push({"greeting": "hello"})

        def downloads():
            node.forget(image)
            with images.downloads(image) as downloaded, node.pod() as pod:
                assert pod.run(image, IDLE).exec("cat", "/greeting").stdout == "hello"
            return downloaded

        node.publish(image)
        assert downloads() == []
        node.restart(SNAPFS_SIGNING_KEY="")
        unsign(monkeypatch)
        assert 1 in downloads()
        assert "is refused, because it is not signed" in node.service.log()
        assert node.metric("snapfs_node_unpublished_layers") == 0
        assert all(row["refused"] for row in snapfs.Client().ls())
