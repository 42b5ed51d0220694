"""A failed restore is handled by its error's type, whatever text the workload has printed."""

import sys

import pytest

from snapfs.errors import CorruptError, SnapfsError
from snapfs.warm.find import Found

MISLEADING = "it was stopped while it was starting. Run `snapfs verify`."
FAILS_ONCE = f"""
    import os, time
    from snapfs import app

    @app.after_restore
    def fail_once():
        if os.path.exists("fail"):
            os.unlink("fail")
            raise RuntimeError({MISLEADING!r})

    app.ready()
    time.sleep(600)
"""


def test_a_workloads_own_words_do_not_prevent_a_cold_start(client, write):
    write("job.py", FAILS_ONCE)
    assert client.run("job", [sys.executable, "job.py"], detach=True)["id"]
    write("fail", "")
    again = client.run("job", [sys.executable, "job.py"], detach=True)
    assert not again["restored"] and MISLEADING in again["reason"]


@pytest.mark.parametrize(("kind", "damaged"), [(SnapfsError, None), (CorruptError, "id")])
def test_only_damage_has_the_old_snapshot_verified(kind, damaged):
    found = Found("key", "/store", None, None, snapshot="id")
    assert found.failed(kind(MISLEADING), MISLEADING).damaged == damaged
