"""Where the key of an encrypted store comes from, and what a bad one does."""

import os
import shlex

import pytest

from snapfs import Client, LockedError, NotFoundError, SnapfsError, UsageError, settings
from snapfs.format.ref import Ref
from snapfs.repository import Repository
from snapfs.store import program
from snapfs.telemetry import logs
from tests.keyed import new_key


@pytest.fixture
def key(tmp_path, tree):
    """The key of a store that holds `tree`. It is not in the environment."""
    client = Client(key_file=new_key(tmp_path / "key"))
    client.init()
    client.publish("tree", tree)
    return tmp_path / "key"


def secret_of(key):
    return key.read_text().strip()[-64:]


def test_a_new_key_is_private_and_replaces_no_file(cli, tmp_path):
    done = cli("key", "new", key := tmp_path / "key", umask=0)
    assert key.stat().st_mode & 0o777 == 0o600
    assert key.read_text().split("-")[2] in done.stdout and secret_of(key) not in done.stdout
    before = key.read_text()
    assert "exists" in cli.fails("key", "new", key, status=2)
    assert key.read_text() == before != new_key(tmp_path / "other").read_text()
    assert "No such file" in cli.fails("key", "new", tmp_path / "no/key")


SAVED = {
    "BOM and CRLF": lambda line: f"\ufeff{line}\r\n",
    "upper case": str.upper,
    "comment and blanks": lambda line: f"# production\n\n  {line}  ",
    "JSON": lambda line: f'{{"key": "{line}"}}',
}


@pytest.mark.parametrize("save", SAVED.values(), ids=SAVED)
def test_a_key_works_as_people_save_it(key, save):
    key.write_text(save(key.read_text().strip()))
    assert [row["ref"] for row in Client(key_file=key).ls()] == ["tree:latest"]


def flip(key):
    line = key.read_text()
    key.write_text(line[:-2] + "01"[line[-2] == "0"])


BAD_FILES = {
    "No such file": lambda key: key.unlink(),
    "Is a directory": lambda key: (key.unlink(), key.mkdir()),
    "not a regular file": lambda key: (key.unlink(), os.mkfifo(key)),
    "mode is 644.*chmod 600": lambda key: key.chmod(0o644),
    "mode is 640": lambda key: key.chmod(0o640),
    "holds no key": lambda key: key.write_text(""),
    "damaged": flip,
    "cut short": lambda key: key.write_text(key.read_text()[:-9]),
    "several keys": lambda key: key.write_text(
        key.read_text() + new_key(key.with_name("other")).read_text()
    ),
    "as UTF-8": lambda key: key.write_text(key.read_text(), "utf-16"),
    "too large": lambda key: os.truncate(key, 1 << 40),
}


@pytest.mark.parametrize("message", BAD_FILES)
def test_a_bad_key_file_is_named_and_never_quoted(key, message, tree, objects):
    secret, before = secret_of(key), objects()
    BAD_FILES[message](key)
    with pytest.raises(UsageError, match=message) as caught:
        Client(key_file=key).publish("new", tree)
    assert str(key) in str(caught.value) and secret[:20] not in str(caught.value)
    assert objects() == before


def calls(tree, id):
    """Every way to read or change a store."""
    out = tree.with_name("out")
    out.mkdir(exist_ok=True)
    return [
        lambda client: client.ls(),
        lambda client: client.publish("new", tree),
        lambda client: client.extract("tree", out),
        lambda client: client.extract(f"tree@{id}", out),
        lambda client: client.inspect("tree"),
        lambda client: client.prefetch("tree"),
        lambda client: client.mount("tree", out),
        lambda client: client.mount(None, out),
        lambda client: client.restore("tree"),
        lambda client: client.tag("tree", "new"),
        lambda client: client.rm("tree"),
        lambda client: client.gc(grace=0),
        lambda client: client.verify(),
        lambda client: client.key_list(),
    ]


@pytest.mark.parametrize("case", ["missing", "wrong", "plain store"])
def test_nothing_is_read_or_changed_without_the_right_key(case, tree, tmp_path, objects):
    owner = Client(key_file=None if case == "plain store" else new_key(tmp_path / "key"))
    owner.init()
    id = owner.publish("tree", tree)["id"]
    owner.prefetch("tree")  # The cache must not let a refused worker in.
    client = Client(key_file=None if case == "missing" else new_key(tmp_path / "other"))
    message = {"missing": "no key is set", "wrong": "doesn't open", "plain store": "not encrypted"}
    before = objects()
    for call in calls(tree, id):
        with pytest.raises(LockedError, match=message[case]):
            call(client)
    assert objects() == before


def test_a_command_prints_the_key_once_for_each_call(key, tree, tmp_path):
    runs = tmp_path / "runs"
    # The sleep keeps the pipes open, as an agent does that the command starts.
    client = Client(key_command=f"echo >>{runs}; sleep 5 & rev {key} | rev")
    client.publish("new", tree)
    client.copy("new", tmp_path / "plain", to_plain=True)
    client.mount("new", tree, detach=True)
    assert (tree / "file").read_text() == "content"
    client.unmount(tree)
    assert runs.read_text() == "\n" * 3


BAD_COMMANDS = {
    r"status 3 \(sealed\)": "echo sealed >&2; exit 3",
    "status 127.*not found": "no-such-program",
    r"status 1 \(snapfs-key-\*\*\*\)": "cat {} >&2; false",
    "signal 9": "kill -9 $$",
    "holds no key": "echo hello",
    "cut short": "head -c 80 {}",
    "over 64 KiB": "yes",
    r"didn't finish in 0.2 s \(waiting\)": "echo waiting >&2; sleep 60",
    "didn't finish": "exec sleep 60 >&- 2>&-",
}


@pytest.mark.parametrize("message", BAD_COMMANDS)
def test_a_failing_command_says_why(key, message, monkeypatch):
    if "finish" in message:
        monkeypatch.setattr(program, "LEAST_SECONDS", 0.2)
        monkeypatch.setattr(program, "TERMINAL_SECONDS", 0.2)
    command = BAD_COMMANDS[message].format(shlex.quote(str(key)))
    with pytest.raises(LockedError, match=message) as caught:
        Client(key_command=command, retry_deadline=0.1).ls()
    assert secret_of(key)[:20] not in str(caught.value)


def test_a_key_in_the_place_of_a_path_or_a_command_is_refused_and_not_repeated(key, cli):
    line = key.read_text().strip()
    for name, value in (("KEY_FILE", line), ("KEY_COMMAND", f"echo {line}")):
        message = cli.fails("ls", status=2, env={f"SNAPFS_{name}": value})
        assert name in message and secret_of(key) not in message
    for command in ("add", "remove", "list"):
        message = cli.fails("key", command, line, status=2, env={"SNAPFS_KEY_FILE": str(key)})
        assert secret_of(key) not in message
    assert logs.redact(f"a {line} b") == "a snapfs-key-*** b"


def test_settings_never_show_a_key(key):
    with Repository.open(chosen := settings.load(key_file=key)) as repository:
        master = repository.encryption.grant().hex()
    assert (chosen.keyring.key, *chosen.keyring.masters.values()) == (secret_of(key), master)
    assert secret_of(key) not in repr(chosen) and master not in repr(chosen)


def test_a_process_that_holds_a_wrong_key_takes_the_one_that_replaces_it(key, tmp_path):
    with Repository.open(settings.load(key_file=new_key(tmp_path / "own"))) as repository:
        with pytest.raises(LockedError):
            repository.encryption.check()
        key.replace(tmp_path / "own")
        assert repository.refs.resolve(Ref("tree"))


def test_the_stronger_source_chooses_between_a_file_and_a_command(tmp_path, monkeypatch):
    (config := tmp_path / "config.toml").write_text('key_file = "key"')
    assert settings.load(config=config).key_file == str(tmp_path / "key")
    chosen = settings.load(config=config, key_command=["cat", "my key"])
    assert (chosen.key_file, chosen.key_command) == ("", "cat 'my key'")
    config.write_text('key_file = "key"\nkey_command = "cat key"')
    with pytest.raises(UsageError, match="both key_file and key_command"):
        settings.load(config=config)


def test_a_key_is_left_out_of_a_tree_and_refused_under_any_other_name(key, tree, caplog):
    client = Client(key_file=key.rename(tree / "key"))
    client.publish("tree", tree)
    assert f"leaving out {tree / 'key'}" in caplog.text
    client.extract("tree", tree.with_name("out"))
    assert os.listdir(tree.with_name("out")) == ["file"]

    os.link(tree / "key", tree / "link")
    for path in (tree, tree / "key"):
        with pytest.raises(SnapfsError, match="own keys"):
            client.publish("leak", path)
    with pytest.raises(NotFoundError):
        client.inspect("leak")
