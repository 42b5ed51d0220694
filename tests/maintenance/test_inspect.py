import json
import os
import random
import shutil

import pytest

import snapfs
from snapfs import settings
from snapfs.format.ref import Ref
from snapfs.publish import tree, workset
from snapfs.publish.writer import Writer
from snapfs.reader import Reader

MIB = 1 << 20
NOISE = random.Random(1).randbytes(8 * MIB)


@pytest.fixture
def client():
    return snapfs.Client()


def test_inspect_tells_size_from_what_is_stored_and_shared(client, tmp_path):
    (tmp_path / "noise").write_bytes(NOISE[: 4 * MIB])
    client.publish("base", tmp_path)
    shutil.copy(tmp_path / "noise", tmp_path / "copy")
    os.link(tmp_path / "noise", tmp_path / "link")
    (tmp_path / "more").write_bytes(NOISE[4 * MIB :])
    with open(tmp_path / "hole", "wb") as file:
        file.truncate(1 << 40)
    id = client.publish("next", tmp_path)["id"]
    found = client.inspect("next")
    assert (found["bytes"], found["hole_bytes"]) == ((1 << 40) + 12 * MIB, 1 << 40)
    assert found["distinct_bytes"] == 8 * MIB
    assert found["stored_bytes"] == pytest.approx(8 * MIB, rel=0.001)
    assert found["shared"]["stored_bytes"] == pytest.approx(4 * MIB, rel=0.001)
    assert [share["refs"] for share in found["shared"]["snapshots"]] == [["base:latest"]]
    assert (found["hot"], found["needs"], found["parts"]) == (None, None, {})
    assert client.inspect(f"next@{id}")["shared"] == found["shared"]


def test_inspect_shows_what_is_hot(client, tmp_path):
    (tmp_path / "used").write_bytes(NOISE[:MIB])
    (tmp_path / "unused").write_bytes(NOISE[MIB:])
    client.publish("tree", tmp_path)
    with Reader(settings.load()) as reader:
        snapshot = reader.open(Ref("tree"), recording=True)
        snapshot.open(b"used").read(0, MIB)
        workset.save(settings.load(), snapshot)
    assert client.inspect("tree")["hot"]["largest"] == [{"path": "used", "bytes": MIB}]


def test_inspect_shows_needs_and_gpu_state_but_no_variables(cli, tmp_path):
    (tmp_path / "memory").mkdir()
    (tmp_path / "memory" / "pages-1.img").write_bytes(NOISE[: 3 * MIB])
    volume = {"source": "/srv/data", "target": "/data", "read_only": False}
    description = {
        "runtime": "runc",
        "host": {"machine": "x86_64", "cpu": "Xeon", "features": ["avx"], "memory": 3 * MIB},
        "gpu": {
            "driver": "580.1",
            "devices": [{"uuid": "GPU-1", "model": "H100", "memory": 2 * MIB}],
            "processes": [
                {
                    "pid": 2,
                    "mappings": [],
                    "path": "memory/pages-1.img",
                    "ranges": [[0, MIB], [2 * MIB, MIB]],
                }
            ],
        },
        "image": {"env": ["TOKEN=hunter22"]},
        "container": {
            "spec": {},
            "volumes": [volume],
        },
    }
    with Writer(settings.load(), None) as writer:
        tree.publish_tree(writer, Ref("model"), tree.Scan(tmp_path), description)
    shown = cli("inspect", "model").stdout
    for line in ("3.0 MiB in memory/", "gpu state\t2.0 MiB", "driver 580.1", "H100", "at /data"):
        assert line in shown
    assert "hunter22" not in shown + json.dumps(cli.json("inspect", "model"))


def test_diff_names_each_kind_of_change(client, tmp_path):
    def publish(ref):
        for path in (tmp_path, *tmp_path.rglob("*")):
            os.utime(path, (0, path.name == "touched" and ref == "new"), follow_symlinks=False)
        client.publish(ref, tmp_path)

    (tmp_path / "folder").mkdir()
    for name in ("same", "folder/gone", "mode", "touched", "type"):
        (tmp_path / name).write_text(name)
    (tmp_path / "edited").write_bytes(NOISE)
    (tmp_path / "link").symlink_to("same")
    publish("old")
    (tmp_path / "folder/gone").rename(tmp_path / "moved")
    (tmp_path / "edited").write_bytes(NOISE[:-1] + b"!")
    (tmp_path / "mode").chmod(0o400)
    for name in ("link", "type"):
        (tmp_path / name).unlink()
        (tmp_path / name).symlink_to("mode")
    publish("new")
    found = client.diff("old", "new")
    assert [(row["path"], row["change"], *row["what"]) for row in found["changes"]] == [
        ("edited", "changed", "content"),
        ("folder/gone", "removed"),
        ("link", "changed", "target"),
        ("mode", "changed", "mode"),
        ("moved", "added"),
        ("touched", "changed", "mtime"),
        ("type", "changed", "type"),
    ]
    assert 0 < found["new_bytes"] == found["changes"][0]["new_bytes"] <= MIB
    assert client.diff("new", "new")["changes"] == []
