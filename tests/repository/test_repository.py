"""Opening a repository, and the one routine that reads packs."""

import sys

import pytest

from snapfs import CorruptError, settings
from snapfs.chunker import codec
from snapfs.chunker.ids import chunk_id
from snapfs.errors import ReadOnlyError
from snapfs.format.pack import PackBuilder
from snapfs.format.ref import Ref
from snapfs.repository import Repository
from tests.snapshots import flip, noise, write

PLAIN = [noise(1000, seed) for seed in range(4)]


@pytest.fixture
def repository():
    with Repository.open(settings.load(), writable=True) as opened:
        yield opened


@pytest.fixture
def stored(repository, home):
    """A pack's chunks, and its file."""
    pack = PackBuilder()
    for data in PLAIN:
        pack.add(chunk_id(data), len(data), codec.encode(data))
    repository.packs.write(pack)
    return pack.chunks, home / "store" / "packs" / pack.id


def test_an_http_store_opens_only_for_reading():
    url = "http://127.0.0.1:1/store"
    with pytest.raises(ReadOnlyError):
        Repository.open(settings.load(), writable=True, url=url)
    with Repository.open(settings.load(), url=url) as repository:
        assert not repository.is_writable and repository.settings.store == url
        with pytest.raises(ReadOnlyError):
            repository.pins.pin([])


def test_a_head_is_stored_without_moving_a_ref(repository, tmp_path):
    write("a", {"file": b"data"})
    target = repository.refs.resolve(Ref("a"))
    with Repository.open(settings.load(), url=str(tmp_path)) as other:
        other.records.write_head(repository.refs.head(target))
        assert other.refs.head(target).id == target.id
        assert other.refs.names() == []


def test_a_read_skips_the_gaps_between_its_chunks(repository, stored):
    chunks, _ = stored
    assert [data for _, data in repository.packs.read(chunks[1::2])] == PLAIN[1::2]


def test_a_damaged_chunk_fails_alone_and_comes_last(repository, stored):
    chunks, path = stored
    flip(path, chunks[1].offset + 9)
    *good, (chunk, error) = repository.packs.read(chunks)
    assert [data for _, data in good] == [PLAIN[0], *PLAIN[2:]]
    assert chunk == chunks[1] and isinstance(error, CorruptError)


def test_a_chunk_that_is_whole_at_the_second_try_is_delivered(repository, stored):
    chunks, path = stored
    flip(path, chunks[0].offset + 9)
    results = repository.packs.read(chunks[:2])
    assert next(results) == (chunks[1], PLAIN[1])
    flip(path, chunks[0].offset + 9)
    assert list(results) == [(chunks[0], PLAIN[0])]


def test_a_short_or_missing_pack_is_corrupt(repository, stored):
    chunks, path = stored
    path.write_bytes(path.read_bytes()[: chunks[1].end - 1])
    results = repository.packs.read(chunks)
    assert next(results) == (chunks[0], PLAIN[0])
    with pytest.raises(CorruptError, match="ends before"):
        next(results)
    path.unlink()
    with pytest.raises(CorruptError, match="is missing"):
        list(repository.packs.read(chunks))


def test_listing_the_secrets_asks_for_no_new_credentials(home, tmp_path):
    keys = '{"Version": 1, "AccessKeyId": "id", "SecretAccessKey": "from-a-program"}'
    program = tmp_path / "keys.py"
    program.write_text(f"print(file=open({str(tmp_path / 'calls')!r}, 'a')); print({keys!r})")
    (home / "aws-config").write_text(
        f"[default]\ncredential_process = {sys.executable} {program}\n"
    )
    with Repository.open(settings.load(), url="s3://bucket") as repository:
        for _ in range(2):
            assert "from-a-program" in repository.own_secrets()
    assert (tmp_path / "calls").read_text() == "\n"
