"""The typed description against the JSON that the first release stores."""

import json

import pytest

from snapfs.errors import CorruptError
from snapfs.format import description
from snapfs.format.head import Head
from snapfs.format.ref import Ref
from snapfs.reader import Reader
from snapfs.settings import load
from tests import snapshots

HOST = {"machine": "x86_64", "cpu": "Xeon", "features": ["avx"], "memory": 4096}
PROCESS = {
    "runtime": "criu",
    "host": HOST,
    "process": {
        "criu": "4.2",
        "last_pid": 9,
        "shared": [{"names": ["a", "b"], "mode": 0o600, "owner": [0, 0]}],
        "mapped": [{"path": "/caf\udce9", "size": 1, "mtime_ns": 2, "sample": 3}],
    },
    "gpu": {
        "driver": "580.1",
        "devices": [{"uuid": "GPU-1", "model": "H100", "memory": 5}],
        "processes": [{"pid": 2, "mappings": [[0, 1]], "path": "memory/p", "ranges": [[0, 1]]}],
    },
    "hooks": {"processes": 1},
    "fingerprint": {"key": "k", "code": "c"},
}
CONTAINER = {
    "runtime": "runc",
    "host": HOST,
    "process": {"criu": "4.2"},
    "image": {"id": "sha256:0", "command": ["sh"], "env": []},
    "container": {
        "spec": {"process": {"args": ["sh"]}},
        "volumes": [{"source": "/a", "target": "/b", "read_only": False}],
        "own_network": False,
        "gpus": "all",
        "driver_files": [],
    },
    "fingerprint": {"key": "k", "code": "c", "rootfs": "r", "origin": "o"},
}


def stored(fields) -> Head:
    snapshots.write("a", {}, fields)
    with Reader(load()) as reader:
        return reader.open(Ref("a")).head


@pytest.mark.parametrize("fields", [{}, {"image": {}}, {"runtime": "criu"}, PROCESS, CONTAINER])
def test_a_description_is_written_back_as_it_was_read(home, fields):
    """A snapshot's id covers this JSON, so the same image must always give the same text."""
    assert json.loads(json.dumps(description.to_json(description.of(stored(fields))))) == fields


def test_the_keys_of_a_later_release_are_ignored(home):
    head = stored({"runtime": "criu", "later": 1, "host": {**HOST, "later": 1}})
    assert description.of(head).host.cpu == "Xeon"


def test_a_wrong_type_is_damage_and_is_named(home):
    with pytest.raises(CorruptError, match=r"description .*\$\.host\.memory"):
        description.of(stored({"host": {**HOST, "memory": "much"}}))
