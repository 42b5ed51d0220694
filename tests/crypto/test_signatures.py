"""Which refs a worker signs, uses and moves."""

import os
import shutil
import subprocess

import pytest
from msgspec.structs import replace

from snapfs import (
    Client,
    CorruptError,
    NotFoundError,
    SnapfsError,
    StoreError,
    UntrustedError,
    UsageError,
    settings,
)
from snapfs.doctor import store as doctor
from snapfs.format.ref import Ref, Target
from snapfs.oci.unchanged import republish
from snapfs.publish import tree as trees
from snapfs.publish.writer import Writer
from snapfs.repository import Repository
from snapfs.repository.refs import Refs
from tests.keyed import new_key, new_signing_key, protect, signer_line
from tests.waiting import until


@pytest.fixture
def key(tmp_path):
    return new_signing_key(tmp_path / "key")


@pytest.fixture
def allowed(tmp_path, key):
    (tmp_path / "allowed").write_text(signer_line(key))
    return tmp_path / "allowed"


@pytest.fixture
def signer(key):
    return Client(signing_key=key)


@pytest.fixture
def checker(allowed):
    return Client(allowed_signers=allowed)


def test_every_command_that_moves_a_ref_signs_it(signer, checker, key, allowed, tree, tmp_path):
    signer.publish("published", tree)
    signer.tag("published", "tagged:v1")
    Client(tmp_path / "source").publish("copied", tree)
    Client(tmp_path / "source", signing_key=key).copy("copied", os.environ["SNAPFS_STORE"])
    shown = subprocess.check_output(["ssh-keygen", "-lf", f"{key}.pub"], text=True).split()[1]
    assert [(row["signer"], row["refused"]) for row in checker.ls()] == [(shown, None)] * 3
    # A copy by someone who can't sign carries the signature along.
    Client().copy("tagged:v1", tmp_path / "mirror")
    assert Client(tmp_path / "mirror", allowed_signers=allowed).inspect("tagged:v1")


def test_an_unsigned_ref_is_refused_until_it_is_signed(cli, checker, key, tree, tmp_path):
    id = Client().publish("tree", tree)["id"]
    for use in (
        checker.inspect,
        checker.prefetch,
        lambda ref: checker.extract(ref, tmp_path / "o"),
    ):
        with pytest.raises(UntrustedError, match=r"tree:latest is refused.*not signed"):
            use("tree")
        assert use(f"tree@{id}")["id"] == id
    assert checker.ls()[0]["refused"] == "it is not signed"
    assert "not signed" in checker.verify()["problems"][0]["problem"]

    env = {"SNAPFS_SIGNING_KEY": str(key)}
    assert "no signing_key" in cli.fails("sign", "tree", status=2)
    assert "no ref other" in cli.fails("sign", "other", env=env)
    assert "was not signed" in cli.fails("sign", f"tree@{'0' * 64}", env=env)
    assert checker.ls()[0]["refused"]
    assert cli.json("sign", f"tree:latest@{id}", env=env)["id"] == id
    assert checker.inspect("tree")["id"] == id


def test_a_signature_holds_for_one_name_tag_id_and_time(signer, checker, tree, home):
    signer.publish("tree:v1", tree)
    (tree / "file").write_text("other")
    other = bytes.fromhex(signer.publish("other", tree)["id"])
    refs = home / "store/refs"
    target = Target.parse((refs / "tree/v1").read_bytes(), "the ref")
    changed = [
        ("tree/v2", target),
        ("other/v1", target),
        ("tree/v1", replace(target, digest=other)),
        ("tree/v1", replace(target, created=target.created + 1)),
        ("tree/v1", replace(target, signature=target.signature[:20])),
    ]
    for path, forged in changed:
        (refs / path).write_bytes(forged.serialize())
        with pytest.raises(UntrustedError, match="made for another name"):
            checker.inspect(path.replace("/", ":"))
    with pytest.raises(SnapfsError, match="copied or changed"):
        signer.sign("tree:v2")
    signer.sign(f"tree:v2@{target.id}")
    assert checker.inspect("tree:v2")


def test_sign_does_not_undo_a_publish(signer, tree, monkeypatch):
    Client().publish("tree", tree)
    (tree / "file").write_text("newer")
    head, newer = Refs.head, []

    def publish_first(*arguments):
        newer.append(Client().publish("tree", tree)["id"])
        return head(*arguments)

    with monkeypatch.context() as patch, pytest.raises(SnapfsError, match="has just moved"):
        patch.setattr(Refs, "head", publish_first)
        signer.sign("tree")
    assert [row["id"] for row in signer.ls()] == newer


def test_a_signer_that_refuses_its_own_refs_is_warned(allowed, tree, tmp_path, caplog):
    Client(signing_key=new_signing_key(tmp_path / "k"), allowed_signers=allowed).publish("a", tree)
    assert "refuses what it signs" in caplog.text


def test_in_an_encrypted_store_a_ref_under_another_name_is_damage(
    monkeypatch, tmp_path, tree, home
):
    protect(monkeypatch, tmp_path)
    Client().publish("tree", tree)
    shutil.copy(home / "store/refs/tree/latest", home / "store/refs/tree/stable")
    with pytest.raises(CorruptError, match="in the place of another"):
        Client().inspect("tree:stable")


def test_a_worker_that_only_checks_moves_no_ref(signer, checker, tree, tmp_path, objects):
    signer.publish("tree", tree)
    before = objects()
    moves = [
        lambda: checker.publish("tree", tree),
        lambda: checker.tag("tree", "new"),
        lambda: checker.copy("tree", tmp_path / "other"),
    ]
    for move in moves:
        with pytest.raises(StoreError, match="moves no ref"):
            move()
    assert objects() == before and not (tmp_path / "other").exists()


def test_a_refused_ref_is_not_signed_by_a_tag_or_a_copy(key, allowed, tree, tmp_path):
    Client().publish("planted", tree)
    client = Client(signing_key=key, allowed_signers=allowed)
    for move, to in ((client.tag, "stable"), (client.copy, tmp_path / "other")):
        with pytest.raises(UntrustedError):
            move("planted", to)


def test_a_planted_ref_that_claims_to_be_the_image_is_not_signed(key, allowed, tree):
    def publish(**keys):
        with Writer(settings.load(**keys)) as writer:
            trees.publish_tree(writer, Ref("app"), trees.Scan(tree), {"image": {"id": "sha256:1"}})

    def is_reused(**keys):
        with Repository.open(settings.load(**keys)) as repository:
            return bool(republish(repository, Ref("app"), "sha256:1"))

    both = {"signing_key": key, "allowed_signers": allowed}
    publish()
    assert is_reused() and not is_reused(signing_key=key) and not is_reused(**both)
    publish(signing_key=key)
    assert is_reused(signing_key=key) and is_reused(**both)


def test_a_collection_keeps_what_a_refused_ref_names(checker, tree, tmp_path):
    Client().publish("tree", tree)
    assert checker.gc(grace=0)["packs"] == 0
    Client().extract("tree", tmp_path / "out")
    checker.rm("tree")
    assert checker.gc(grace=0)["packs"] == 1


def test_a_mount_of_the_store_follows_a_change_of_signers(
    signer, checker, allowed, tree, tmp_path, home
):
    signer.publish("tree:signed", tree)
    Client().publish("tree:unsigned", tree)
    (path := tmp_path / "mount").mkdir()
    log = checker.mount(None, path, detach=True)["log"]
    try:
        assert os.listdir(path / "tree") == ["signed"] and not (path / "tree/unsigned").exists()
        assert (path / "tree/signed/file").read_text() == "content"
        with open(log) as file:
            assert "tree:unsigned is refused" in file.read()
        allowed.write_text("")
        assert os.listdir(path / "tree") == []
        # Nor does the last answer stand in for a ref that can't be read.
        (home / "store/refs/tree/signed").write_bytes(b"damage")
        until(lambda: not os.path.exists(path / "tree/signed"))
    finally:
        checker.unmount(path)


OPTIONS = {
    'namespaces="git,snapfs"': True,
    'NAMESPACES="snap*"': True,
    'namespaces="git"': False,
    'namespaces="*,!snapfs"': False,
    'namespaces="[s]napfs"': False,
    'valid-after="20200101",valid-before="209901010000Z"': True,
    'valid-before="20200101120000"': False,
    'valid-after="20990101"': False,
    "cert-authority": False,
}


@pytest.mark.parametrize("options", OPTIONS)
def test_options_mean_what_they_mean_to_ssh_keygen(options, signer, checker, key, allowed, tree):
    allowed.write_text(signer_line(key, options))
    signer.publish("tree", tree)
    message = tree / "file"
    subprocess.run(["ssh-keygen", "-qY", "sign", "-n", "snapfs", "-f", key, message], check=True)
    command = "ssh-keygen", "-Y", "verify", "-n", "snapfs", "-I", "ci@example.com", "-f", allowed
    theirs = subprocess.run(
        [*command, "-s", f"{message}.sig"], input=b"content", capture_output=True
    )
    assert (not checker.ls()[0]["refused"]) == (not theirs.returncode) == OPTIONS[options]


def test_a_file_of_signers_works_as_people_save_it(signer, checker, key, allowed, tree, tmp_path):
    signer.publish("tree", tree)
    others = [new_signing_key(tmp_path / "other"), new_signing_key(tmp_path / "ec", "-t", "ecdsa")]
    allowed.write_text("".join(map(signer_line, others)) + f"# off:\u2028{signer_line(key)}")
    with pytest.raises(UntrustedError, match=r"key SHA256:\S+, which allowed_signers doesn't list"):
        checker.inspect("tree")
    own = signer_line(key).replace("ci@example.com", '"Build server"\t').strip()
    text = f"\ufeff# The signers\n\n{allowed.read_text()}  {own} a comment"
    allowed.write_text(text, newline="\r\n")
    assert checker.inspect("tree")


BAD_LINES = {
    "lacks a name": lambda line: line.partition(" ")[2],
    "has no public key": lambda line: line.split()[0],
    "cut short": lambda line: line[:-9],
    "option that is unknown": lambda line: line.replace(" ", ' valid-until="20200101"', 1),
    "not YYYYMMDD": lambda line: line.replace(" ", ' valid-before="20201301"', 1),
}


@pytest.mark.parametrize("message", BAD_LINES)
def test_a_bad_line_allows_nothing_and_is_named(message, signer, checker, allowed, tree):
    signer.publish("tree", tree)
    allowed.write_text((line := allowed.read_text()) + BAD_LINES[message](line))
    with pytest.raises(UsageError, match=f"line 2 of allowed_signers .* {message}"):
        checker.inspect("tree")


BAD_KEYS = {
    "No such file": lambda path: path,
    "passphrase": lambda path: new_signing_key(path, "-N", "a phrase", "-a", "1"),
    "not an Ed25519 key": lambda path: new_signing_key(path, "-t", "ecdsa"),
    "chmod 600": lambda path: new_signing_key(path).chmod(0o644) or path,
    "public key": lambda path: new_signing_key(path).with_suffix(".pub"),
    "damaged": lambda path: os.truncate(new_signing_key(path), 200) or path,
    "OpenSSH's format": new_key,
}


@pytest.mark.parametrize("message", BAD_KEYS)
def test_a_bad_signing_key_is_refused_before_any_upload(message, tree, tmp_path, objects):
    with pytest.raises(UsageError, match=message):
        Client(signing_key=BAD_KEYS[message](tmp_path / "bad")).publish("tree", tree)
    assert not objects()


def test_a_signing_key_works_with_a_bom_and_crlf(signer, checker, key, tree):
    key.write_text(f"\ufeff{key.read_text()}", newline="\r\n")
    signer.publish("tree", tree)
    assert checker.inspect("tree")
    with pytest.raises(NotFoundError, match="there is no ref"):
        checker.inspect("other")


def test_doctor_knows_both(monkeypatch, tmp_path, tree, objects):
    def found(ref=None, **keys):
        findings = doctor.check(settings.load(**keys), ref)
        return {item["check"]: f"{item['status']}: {item['detail']}" for item in findings}

    names = "encryption", "signing", "signers"
    assert [found()[name].split(":")[0] for name in names] == ["absent"] * 3
    shutil.rmtree(os.environ["SNAPFS_STORE"], ignore_errors=True)
    protect(monkeypatch, tmp_path)
    Client().publish("tree", tree)
    assert [found()[name].split(":")[0] for name in names] == ["ok"] * 3

    other = new_signing_key(tmp_path / "other")
    Client(signing_key=other).tag("tree", "foreign")
    assert found(signing_key=other)["signing"].startswith("warning")
    assert found()["signers"].startswith("warning") and "foreign:latest" in found()["signers"]
    assert found(Ref("foreign"))["signers"].startswith("problem")
    assert "allows no Ed25519 key" in found(allowed_signers=new_empty(tmp_path))["signers"]
    assert found(signing_key=tree / "file")["signing"].startswith("problem")

    before = objects()
    assert found(key_file=new_key(tmp_path / "wrong"))["encryption"].startswith("problem")
    monkeypatch.delenv("SNAPFS_KEY_FILE")
    assert found()["encryption"].startswith("problem") and objects() == before


def new_empty(folder):
    (folder / "empty").touch()
    return folder / "empty"
