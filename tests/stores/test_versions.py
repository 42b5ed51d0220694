"""Stored data keeps opening: every release reads every sample store, whole."""

import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest
from cryptography.exceptions import InvalidSignature

from snapfs import settings
from snapfs.format.entry import order
from snapfs.format.ref import Ref
from tests import keyed, snapshots
from tests.format import second_reader
from tests.format.second_reader import SecondReader
from tests.stores import sample

HERE = Path(__file__).parent
KEY, SIGNERS = HERE / "test-only.key", HERE / "test-only.allowed_signers"
IDS = dict.fromkeys(
    ("v1", "v1-encrypted"), "12c28ef2458724ee1a1f560267a41d85acbaf42e1f16d8451e5dff5c9012791a"
)


@pytest.fixture(params=IDS)
def version(request):
    return request.param


@pytest.fixture
def id(version, home, monkeypatch):
    shutil.copytree(HERE / version, home / "store")
    if "encrypted" in version:
        shutil.copy(KEY, home / "key").chmod(0o600)  # Git doesn't keep this mode.
        monkeypatch.setenv("SNAPFS_KEY_FILE", str(home / "key"))
        for name, value in keyed.signing_variables(home).items():
            monkeypatch.setenv(name, value)
        with open(home / "allowed-signers", "a") as signers:
            signers.write(SIGNERS.read_text())
    return IDS[version]


def read_by_the_docs(version):
    keys = [KEY.read_text(), SIGNERS.read_text()] if "encrypted" in version else []
    return SecondReader(HERE / version, "sample", "latest", *keys)


def test_it_opens_whole(id):
    with snapshots.reader() as reader:
        snapshot = reader.open(Ref("sample"))
        assert (snapshot.id, snapshot.description) == (id, sample.DESCRIPTION)
        assert snapshot.hot_ranges() == [(b"raw", 0, 3000)]
        for node, (entry, parts) in zip(snapshot.walk(), sample.tree(), strict=True):
            file = snapshot.file(node)
            extents = file.extents(0, file.size)
            assert node.entry._replace(size=0) == entry
            assert [e.size if e.hole else file.read(e.offset, e.size) for e in extents] == parts


def test_it_verifies_collects_and_extracts(id, cli, tmp_path):
    cli("gc")
    assert cli.json("verify")["problems"] == []
    cli("extract", f"sample@{id}", tmp_path / "copy")
    assert (tmp_path / "copy/symlink").read_bytes() == b"line after line\n" * 9000


def test_the_same_tree_still_gets_the_same_id_and_shares_every_chunk(id):
    published = sample.publish(settings.load())
    assert (published["id"], published["new_bytes"]) == (id, 0)


def test_a_reader_written_from_the_docs_reads_it(version):
    reader = read_by_the_docs(version)
    assert (reader.id, reader.description) == (IDS[version], sample.DESCRIPTION)
    for (row, extents), (entry, parts) in zip(reader.rows(), sample.tree(), strict=True):
        owner = [order(entry.path), entry.mode, entry.uid, entry.gid]
        kind = [entry.target, list(entry.device), [*map(list, entry.xattrs)]]
        assert row == [*owner, *divmod(entry.mtime_ns, 10**9), *kind, entry.nlink, entry.link]
        assert extents == parts
    assert reader.codecs == {0, 1, 2}
    assert reader.root[0] == 1  # The entries take more than one page.
    workset = reader.read(f"worksets/{reader.id}", b"workset")
    assert workset["paths"] == [b"raw"]
    listed = [[chunk, size, stored] for chunk, size, _, _, stored in workset["chunks"]]
    assert reader.contents(*workset["packs"]) == listed


def test_a_renewed_pin_has_the_name_that_the_docs_give(id, version, home, monkeypatch):
    monkeypatch.setattr("snapfs.repository.pins.time", SimpleNamespace(time=lambda: 7 * 3600.5))
    earlier = {*home.glob("store/pins/*")}
    with snapshots.reader() as opened:
        opened.repository.pins.renew(opened.open(Ref("sample")).head)
    (pin,) = {*home.glob("store/pins/*")} - earlier
    reader = read_by_the_docs(version)
    start = second_reader.derive(reader.master, "pins") if reader.master else b""
    record = reader.plain_record(f"pins/{pin.name}", b"pin", pin.read_bytes())
    assert pin.name == second_reader.digest(start + b"7 " + record).hex()[:32]


def test_a_signature_holds_for_its_name_alone_and_ssh_keygen_agrees(tmp_path):
    ref = read_by_the_docs("v1-encrypted").ref
    (signature := tmp_path / "signature").write_text(second_reader.sshsig(ref))
    principal = SIGNERS.read_text().split()[0]
    command = "ssh-keygen", "-Y", "verify", "-n", "snapfs", "-f", SIGNERS, "-I", principal

    def ssh_keygen(tag):
        message = second_reader.message("sample", tag, ref)
        return subprocess.run([*command, "-s", signature], input=message, capture_output=True)

    accepted = ssh_keygen("latest")
    assert accepted.returncode == 0, accepted.stderr
    assert b"incorrect signature" in ssh_keygen("other").stderr
    with pytest.raises(InvalidSignature):
        second_reader.check_signature("sample", "other", ref, SIGNERS.read_text())
