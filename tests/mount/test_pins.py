"""A mount writes pins, which keep `gc` from deleting the data that it still needs."""

import os
import subprocess
import sys

import pytest

import snapfs
from snapfs import settings
from snapfs.repository import Repository
from tests.waiting import until

# This script mounts as `snapfs mount` does, but serves in its own process, where it has shortened
# the interval at which pins are renewed.
SERVER = """
import os, sys
from snapfs import settings
from snapfs.mount import connection, journal, plan, server, status
from snapfs.repository import pins
pins.FIRST_RENEWAL = pins.RENEWAL = 0.05
_, ref, path = sys.argv
wanted = plan.MountPlan(
    settings=settings.load(), ref=ref or None, path=path,
    detach=False, record=False, trace=None, allow_other=False,
)
mount = connection.Connection(path, "snapfs", allow_other=False)
facts, labels = status.Status.create(path + ".status"), journal.Journal(os.memfd_create(""))
server.serve(wanted, mount, facts, labels, lambda: print(flush=True))
"""


@pytest.mark.parametrize(("ref", "file"), [("used", "a"), ("", "used/latest/a")])
def test_only_the_snapshot_in_use_is_pinned(ref, file, mountpoint, tmp_path_factory, home):
    source, ids = tmp_path_factory.mktemp("source"), {}
    for name in ("used", "unused"):
        (source / "a").write_text(name)
        ids[name] = snapfs.Client().publish(name, source)["id"]
    pins = home / "store" / "pins"
    for pin in pins.iterdir():
        pin.unlink()
    command = [sys.executable, "-c", SERVER, ref, mountpoint]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as server:
        try:
            assert server.stdout.readline()
            assert (mountpoint / file).read_text() == "used"
            until(lambda: len(os.listdir(pins)) > 1)
        finally:
            server.terminate()
    with Repository.open(settings.load()) as repository:
        lists = [
            repository.records.read_key_list(key, "pin") for key in repository.list_own("pins/")
        ]
    pinned = {key for listed in lists for key in listed}
    assert {key for key in pinned if key.startswith("snapshots/")} == {f"snapshots/{ids['used']}"}
