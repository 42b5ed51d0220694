import os
import subprocess
import sys
import time

import pytest

from snapfs import StoreError, settings
from snapfs.errors import ReadOnlyError
from snapfs.repository import Repository, pins, starts
from tests.stores.kinds import on_both_kinds, plain_only
from tests.waiting import until

encrypted = on_both_kinds()

ID, OTHER = "1" * 64, "2" * 64


def start(id=ID):
    with Repository.open(settings.load()) as opened, starts.noting(opened, id, lambda: False):
        pass


def noted():
    with Repository.open(settings.load()) as repository:
        found = {listed.key for listed in repository.list("pins/used/")}
        return [id for id in (ID, OTHER) if repository.pins.use_key(id) in found]


def let_pass(home, seconds):
    for stamp in (home / "state/started").iterdir():
        os.utime(stamp, (then := stamp.stat().st_mtime - seconds, then))


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    monkeypatch.setattr(starts, "END_TIMEOUT", 120)


def test_a_start_is_noted_while_it_runs(monkeypatch):
    monkeypatch.setattr(starts, "DELAY", 0)
    with Repository.open(settings.load()) as opened, starts.noting(opened, ID, lambda: True):
        assert until(noted) == [ID]


@plain_only
@pytest.mark.parametrize(
    ("failure", "pause"),
    [(None, pins.RENEWAL), (ReadOnlyError, pins.RENEWAL), (StoreError, starts.CLAIM)],
)
def test_a_worker_writes_once_an_hour_and_sooner_after_an_outage(home, monkeypatch, failure, pause):
    tried = []

    def note_use(self, id):
        tried.append(id)
        if failure:
            raise failure("it has failed.")

    monkeypatch.setattr(pins.Pins, "note_use", note_use)
    for id in (ID, OTHER, ID):
        start(id)
    let_pass(home, pause / 2)
    start()
    assert tried == [ID, OTHER]
    let_pass(home, pause / 2)
    start()
    assert tried == [ID, OTHER, ID]


@plain_only
def test_a_clock_that_was_turned_back_or_a_broken_state_folder_loses_no_start(home):
    (home / "state").write_text("not a folder")
    start()
    assert noted() == [ID]
    (home / "state").unlink()
    start(OTHER)
    let_pass(home, -time.time())
    for path in (home / "store/pins/used").iterdir():
        path.unlink()
    start(OTHER)
    assert noted() == [OTHER]


def test_a_start_that_ends_at_once_is_noted_in_a_bucket_without_loading_boto3(bucket):
    script = f"""
import os, sys
from snapfs import settings
from snapfs.repository import Repository, starts

starts.END_TIMEOUT = 120
with starts.noting(Repository.open(settings.load()), {ID!r}, lambda: True):
    pass
os._exit("boto3" in sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
    assert until(noted) == [ID]
