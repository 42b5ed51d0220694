"""The chart's pod against real containerd: installation, upgrade, removal and bad input."""

import os
from contextlib import contextmanager

import pytest

from tests.node.installer import KEY_ITEM, ROOT, SECRET, SIGNING_ITEM, Installer, make_tree
from tools import keys
from tools.nodes import images
from tools.nodes.containerd import CONFIG, CRI
from tools.nodes.kubernetes import ContainerdService
from tools.nodes.node import Node, tool

IDLE = ["sleep", "infinity"]
PULL = {"io.containerd.cri.runtime-handler": "snapfs"}


@pytest.fixture(scope="module")
def trees(tmp_path_factory):
    return [make_tree(tmp_path_factory.mktemp("tree"), name) for name in ("first", "next")]


@contextmanager
def on_new_node(folder, tree, **options):
    with Node(folder / "disk") as node, ContainerdService(node, handler=False, **options) as daemon:
        yield Installer(daemon, tree)


@pytest.fixture(scope="module")
def installer(tmp_path_factory, trees):
    with on_new_node(tmp_path_factory.mktemp("node"), trees[0]) as installer:
        yield installer


def traces(node):
    """Return what snapfs has on a node, apart from the installer's own process."""
    folders = "/etc", "/opt", "/run", "/var/cache", "/var/lib"
    found = [path.name for folder in folders for path in node.path(folder).glob("*snapfs*")]
    others = [words for words in node.processes().values() if "--pod-root" not in words]
    return found + [words for words in others if ROOT in words]


@pytest.mark.parametrize("version", ["2", "1.7"])
def test_installation_upgrade_and_removal_under_running_pods(version, trees, registry, tmp_path):
    discard = f"{CRI}.containerd.discard_unpacked_layers = true"
    with on_new_node(tmp_path, trees[0], version=version, config=discard) as installer:
        node, containerd, cri = installer.node, installer.containerd, installer.containerd.cri
        if version == "2":  # The other tests have version 2 of the file, and this has version 3.
            node.write(CONFIG, node.run("containerd", "config", "migrate").stdout)
            containerd.restart()
        original = installer.config.read_bytes()
        containerd.registry(registry.port)
        image = registry.push(images.shell(tmp_path / "image", {"own": version}), f"a:{version}")

        installer.run()
        pod = cri.pod("web", annotations=PULL | {"snapfs.io/snapshot": "off"})
        container = pod.run(image, IDLE)
        container.wait_for_log("snapfs.io/snapshot is off")
        (layers,) = node.path("/var/lib/snapfs/node").glob("layers")
        assert list(layers.glob("*/*/own"))

        # After a reboot, containerd starts before the pod that runs the snapshotter.
        installer.stop()
        containerd.restart()
        bystander = cri.pod("other", handler="runc").run(image, IDLE)

        before = containerd.pid()
        installer.run(tree=trees[1])
        assert containerd.pid() == before
        assert "/releases/next/" in node.path(f"{ROOT}/bin/snapfs-runc").read_text()

        # A pod that refuses its values goes on serving the installation that it found.
        installer.start("settings.log_levle=info", tree=trees[1])
        assert "Delete this pod to try again" in installer.wait_for_log("serving containerd")
        assert not installer.ready()

        installer.start("remove=true", tree=trees[1])
        installer.wait_for_log("these pods use it: default/web.")
        assert container.exec("cat", "/own").stdout == version
        assert traces(node) and not installer.ready()
        pod.remove()
        installer.pod.wait_for(installer.ready)
        assert installer.config.read_bytes() == original
        assert traces(node) == []
        assert bystander.exec("cat", "/own").stdout == version


def test_an_import_that_overrides_the_handler_is_noticed_and_can_take_it(trees, tmp_path):
    with on_new_node(tmp_path, trees[0], version="1.7") as installer:
        folder = "/etc/containerd/conf.d"
        installer.node.write(f"{folder}/gpu.toml", installer.config.read_text())
        installer.node.write(CONFIG, f'version = 2\nimports = ["{folder}/*.toml"]\n')
        installer.containerd.restart()
        assert "a later import overrides it" in installer.refusal()
        # containerd 1.7 takes all settings of a plugin from the last file that has any.
        assert "would also change plugins." in installer.refusal(f"containerd.file={folder}/z.toml")
        installer.run(f"containerd.file={folder}/gpu.toml")


def test_removal_deletes_a_configuration_that_snapfs_made_but_no_folder_of_others(trees, tmp_path):
    with on_new_node(tmp_path, trees[0], version="1.7") as installer:
        installer.config.unlink()
        installer.containerd.restart()
        disk = installer.node.path("/var/lib/disk")
        disk.mkdir()
        installer.run("cache.folder=/var/lib/disk")
        (disk / "theirs").touch()
        installer.run("cache.folder=/var/lib/disk", "remove=true")
        assert not installer.config.exists() and (disk / "theirs").exists()
        assert "/var/lib/disk existed before snapfs" in installer.pod.log()


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ("containerd.socket=/run/none.sock", "Set the value containerd.socket"),
        ("settings.log_levle=info", "log_level"),
        ("containerd.file=/etc/containerd/unused.toml", "doesn't import it"),
        ("paths.root=/etc/containerd", "has files that the chart didn't install"),
    ],
)
def test_a_wrong_value_leaves_containerd_alone(installer, value, cause):
    assert cause in installer.refusal(value)
    assert sorted(os.listdir(installer.config.parent)) == ["config.toml"]


def test_containerd_is_not_restarted_with_changes_that_it_has_never_loaded(installer):
    good = installer.config.read_text()
    # This passes `containerd config dump`, and keeps containerd from starting.
    installer.config.write_text(f'{good}[grpc]\naddress = "/proc/none/containerd.sock"\n')
    assert "has changed since containerd started" in installer.refusal()
    installer.config.write_text(good)
    installer.containerd.restart()


def test_a_configuration_that_containerd_doesnt_start_with_is_undone(installer):
    node, original = installer.node, installer.config.read_bytes()
    real = tool("containerd-2/containerd")
    script = f"#!/bin/sh\ngrep -q snapfs {CONFIG} && exit 1\nexec {real}\n"
    node.write("/usr/local/sbin/containerd", script, 0o755)
    installer.start()
    log = installer.wait_for_log("Delete this pod to try again")
    assert "is as it was, and containerd runs" in log
    assert installer.config.read_bytes() == original and not installer.ready()
    installer.containerd.cri.pod("other", handler="runc").remove()
    node.link(real)


def test_the_secret_reaches_the_node_only_for_root_and_follows_a_rotation(installer):
    node, chosen = installer.node, ("credentials.secret=store", "containerd.configure=false")
    node.write(f"{SECRET}/aws_access_key_id", "\ufeffNAME\r\n")
    assert "It has: aws_access_key_id." in installer.refusal(*chosen)
    node.write(f"{SECRET}/AWS_SECRET_ACCESS_KEY", "old\n")
    before = installer.config.read_bytes()
    installer.start(*chosen)
    installer.wait_for_log("containerd has not loaded the handler")
    copy = node.path(f"{ROOT}/etc/credentials")
    assert copy.read_text() == "[snapfs]\naws_access_key_id = NAME\naws_secret_access_key = old\n"
    assert copy.stat().st_mode & 0o077 == 0
    node.write(f"{SECRET}/AWS_SECRET_ACCESS_KEY", "new")
    installer.pod.wait_for(lambda: copy.read_text().endswith("= new\n"))
    assert installer.config.read_bytes() == before and not installer.ready()


def test_a_node_is_ready_only_with_a_key_that_opens_its_store(trees, tmp_path):
    first, second = keys.make(tmp_path / "first"), keys.make(tmp_path / "second")
    signers = first.allowed_signers.read_text().strip()
    chosen = "encryption.secret=a", "signing.secret=b", f"signing.allowedSigners={signers}"
    with on_new_node(tmp_path, trees[0]) as installer:
        node, copy = installer.node, installer.node.path(f"{ROOT}/etc/key")
        admin = first.variables() | {"SNAPFS_STORE": "/var/lib/store", "SNAPFS_CONFIG": os.devnull}
        node.run("snapfs", "init", env=admin)
        node.write(SIGNING_ITEM, first.signing_key.read_text())
        assert "`key` of encryption.secret is missing" in installer.refusal(*chosen)

        node.write(KEY_ITEM, first.key_file.read_text())
        installer.run(*chosen)
        assert first.id in node.run(f"{ROOT}/bin/snapfs", "key", "list").stdout
        node.write(KEY_ITEM, second.key_file.read_text())
        log = installer.wait_for_log(f"keeping the old key: the key {second.id} doesn't open")
        assert copy.read_text() == first.key_file.read_text()
        assert not any(each.key_file.read_text()[-33:-1] in log for each in (first, second))

        installer.start()
        installer.wait_for_log("waiting: the store /var/lib/store is encrypted")
        assert not installer.ready() and not copy.exists()

        installer.start(f"encryption.command=cat {second.key_file}")
        installer.wait_for_log(f"waiting: the key {second.id} doesn't open")
        assert not installer.ready()

        # A key that no longer fits doesn't keep snapfs on the node.
        installer.run("remove=true")
        assert not node.path(ROOT).exists()
