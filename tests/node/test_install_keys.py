"""The installer's copies of keys, in a folder that stands for a node."""

import shutil

import pytest

from snapfs import settings
from snapfs.errors import UsageError
from snapfs.node.install import keys as node_keys
from snapfs.node.install import launchers
from snapfs.node.install.values import InstallValues
from tools import keys


class Folder:
    def __init__(self, path):
        self.first, self.second = keys.make(path / "first"), keys.make(path / "second")
        self.secret, self.etc = shutil.copytree(path / "first", path / "secret"), path / "etc"
        self.signers = self.first.allowed_signers.read_text()
        self._path = path

    def install(self, **changes):
        chosen = {"key_secret": "/secret", "signing_secret": "/secret"}
        chosen |= {"allowed_signers": self.signers, "settings": {}} | changes
        values = InstallValues(root=str(self._path), **chosen)
        self.keys = node_keys.NodeKeys(values, self._path)
        launchers.write(values, self._path / "release", None, self.keys, "")
        return settings.load(config=self.etc / "config.toml")

    def files(self):
        return {path.name: path.read_bytes() for path in self.etc.iterdir()}


@pytest.fixture
def node(tmp_path):
    return Folder(tmp_path)


def test_the_values_turn_each_file_on_and_off(node):
    chosen = node.install()
    paths = chosen.key_file, chosen.signing_key, chosen.allowed_signers
    assert paths == tuple(str(node.etc / path.name) for path in node.first[1:])
    assert all(node.files()[path.name] == path.read_bytes() for path in node.first[1:])
    (node.etc / "key").chmod(0o644)
    node.install()
    assert {path.stat().st_mode & 0o777 for path in node.etc.iterdir()} == {0o600}

    command = 'vault read -field=key "kv/é"'
    chosen = node.install(key_secret="", key_command=command, signing_secret="")
    assert (chosen.key_file, chosen.key_command, chosen.signing_key) == ("", command, "")
    assert node.files().keys() == {"config.toml", "allowed-signers"}
    chosen = node.install(key_secret="", signing_secret="", allowed_signers="")
    assert not (chosen.has_key or chosen.allowed_signers) and node.files().keys() == {"config.toml"}


@pytest.mark.parametrize(
    ("item", "damage", "cause"),
    [
        (
            "key",
            None,
            "encryption.secret is missing. That Secret has: allowed-signers, signing-key",
        ),
        ("key", lambda _: b"\n", "`key` of encryption.secret is empty"),
        ("key", lambda data: data[:-5], "`key` of encryption.secret holds a key that is damaged"),
        ("signing-key", None, "`signing-key` of signing.secret is missing"),
        ("signing-key", lambda data: data[:200], "`signing-key` of signing.secret is damaged"),
    ],
)
def test_a_bad_item_changes_nothing_in_an_upgrade_or_a_rotation(node, item, damage, cause, caplog):
    node.install()
    before, path = node.files(), node.secret / item
    path.write_bytes(damage(path.read_bytes())) if damage else path.unlink()
    for _ in range(2):
        node.keys.follow(lambda _: "")
    assert caplog.text.count(cause) == 1
    with pytest.raises(UsageError, match=cause):
        node.install(allowed_signers="")
    assert node.files() == before
    assert node.first.key_file.read_text()[-40:-10] not in caplog.text


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"allowed_signers": "a ssh-ed25519 AAAA"}, "line 1 of the value signing.allowedSigners"),
        ({"allowed_signers": "# Nobody.\n"}, "allows no Ed25519 key"),
        ({"key_secret": "", "settings": {"log_levle": "info"}}, "wrong setting"),
    ],
)
def test_bad_values_leave_the_earlier_keys(node, changes, cause):
    node.install()
    before = node.files()
    shutil.copy(node.second.signing_key, node.secret)
    with pytest.raises(UsageError, match=cause):
        node.install(**changes)
    assert node.files() == before


def test_a_new_key_is_tried_again_until_it_opens_the_store(node, monkeypatch, caplog):
    node.install()
    monkeypatch.setattr(node_keys, "RETRY_SECONDS", 0)
    shutil.copy(node.second.key_file, node.secret)
    node.keys.follow(lambda _: "it doesn't fit.")
    assert "keeping the old key: it doesn't fit." in caplog.text
    assert node.files()["key"] == node.first.key_file.read_bytes()
    node.keys.follow(lambda _: "")
    assert node.files()["key"] == node.second.key_file.read_bytes()


def test_a_new_signing_key_is_taken_once_it_is_allowed_and_can_be_revoked(node, caplog):
    node.install()
    shutil.copy(node.second.signing_key, node.secret)
    node.keys.follow(lambda _: "")
    assert "keeping the old signing-key: signing.allowedSigners doesn't allow" in caplog.text
    assert node.files()["signing-key"] == node.first.signing_key.read_bytes()

    shutil.copy(node.first.signing_key, node.secret)
    node.install(allowed_signers=node.signers + node.second.allowed_signers.read_text())
    shutil.copy(node.second.signing_key, node.secret)
    node.keys.follow(lambda _: "")
    assert node.files()["signing-key"] == node.second.signing_key.read_bytes()

    caplog.clear()
    node.install()
    assert node.files()["allowed-signers"] == node.signers.encode()
    assert "the nodes refuse what they sign" in caplog.text
