import subprocess

from snapfs import settings
from snapfs.node.wrapper import running
from snapfs.restore.linux import processes


def test_a_snapshot_is_in_use_until_its_container_ends_or_the_node_reboots(monkeypatch):
    here = settings.load()
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as staying:
        with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as ending:
            running.add(here, staying.pid, "a")
            running.add(here, ending.pid, "b")
            running.add(here._replace(store="/another"), staying.pid, "c")
            assert running.snapshots(here) == {"a", "b"}
        assert running.snapshots(here) == {"a"}
        monkeypatch.setattr(processes, "boot_id", lambda: "the next boot")
        assert running.snapshots(here) == set()
