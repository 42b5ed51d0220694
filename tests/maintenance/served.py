"""Snapshots with the descriptions and refs that `run` and `serve` give theirs, but no process."""

from snapfs import settings
from snapfs.format.entry import Entry
from snapfs.format.ref import Ref
from snapfs.publish.writer import Writer
from snapfs.repository import Repository
from snapfs.warm import names
from tests.snapshots import FILE, FOLDER

KEY, OTHER_KEY = "a1" * 16, "b2" * 16
IMAGE = {"image": {}}


def store(ref, data, description):
    """Store a snapshot as a cold start does, and return its id."""
    with Writer(settings.load(), automatic=True) as writer:
        writer.add(Entry(b"", FOLDER))
        writer.add(Entry(b"f", FILE), writer.write([data]))
        return writer.commit(Ref.parse(ref), description)["id"]


def process(ref, data, key=KEY, *, is_from_another_system=False):
    with Repository.open(settings.load()) as repository:
        refs, name = repository.refs, Ref.parse(ref)
        names.keep_for_others(refs, name, key, lambda _: is_from_another_system)
        names.make_room(refs, name, key)
        id = store(ref, data, {"runtime": "criu", "fingerprint": {"key": key, "code": ""}})
        names.update_key_tag(refs, name, key)
    return id


def container(ref, data, rootfs, key=KEY):
    made = {"key": key, "code": "", "rootfs": rootfs}
    description = IMAGE | {"runtime": "runc", "fingerprint": made}
    id = store(str(names.for_key(Ref.parse(ref), key)), data, description)
    with Repository.open(settings.load()) as repository:
        names.promote(repository.refs, Ref.parse(ref), key, rootfs)
    return id


def refs(client):
    return [row["ref"] for row in client.ls()]
