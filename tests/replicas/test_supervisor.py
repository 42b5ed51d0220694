"""Tests of the plan that a supervisor receives, and of registry entries from the first release."""

import json
import os

import snapfs
from snapfs import settings
from snapfs.replicas.launch import launch
from snapfs.restore import registry
from snapfs.restore.plan import Plan


def test_a_workload_gets_the_plans_folder_and_variables_and_not_the_callers(
    home, tmp_path, monkeypatch, capfd
):
    monkeypatch.setenv("OF_CALLER", "leaked")
    plan = Plan(
        ref="job",
        cwd=str(tmp_path),
        inherited_env={"PATH": os.defpath, "INHERITED": "a"},
        start_env={"ADDED": "b"},
        command=["sh", "-c", 'echo "$(pwd -P) $INHERITED $ADDED [$OF_CALLER]"; exit 3'],
    )
    with launch(settings.load(), plan) as launched:
        assert launched.wait() == 3
    assert capfd.readouterr().out == f"{tmp_path} a b []\n"


def test_an_entry_of_the_first_release_is_listed_and_removed(home):
    folder = home / "state/replicas/0123456789ab"
    folder.mkdir(parents=True)
    container = {"spec": {}, "volumes": [], "host_names": True}
    entry = {
        **{"replica": folder.name, "folder": str(folder), "ref": "web:latest", "snapshot": "id"},
        **{"store": "/store", "runtime": "runc", "restored": True, "created": 1.5, "started": 2.5},
        **{"state": "running", "pid": 7, "status": None, "reason": None, "cleaned": False},
        **{"filled_bytes": 1, "lazy_bytes": 2, "boot": "b", "supervisor": [5, 1], "guard": [6, 1]},
        "description": {"runtime": "runc", "image": {}, "container": container},
        "notes": {"container": container, "cgroups": [], "upper": f"{folder}/changes/upper"},
    }
    (folder / "record.json").write_text(json.dumps(entry))
    assert registry.load(str(folder)).notes.container.host_names
    (row,) = snapfs.Client().ps()
    assert (row["ref"], row["reason"]) == ("web:latest", "the machine restarted")
    snapfs.Client().stop("web")
    assert not folder.exists()
