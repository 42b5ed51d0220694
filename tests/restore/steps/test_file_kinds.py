"""What a path and a mode say about a file, for places that an end-to-end test can't write to."""

import os

import pytest

from snapfs.restore.steps.files import kinds, places
from snapfs.restore.steps.files.uses import FileUse


@pytest.mark.parametrize(
    ("path", "mode", "is_temporary"),
    [
        ("/srv/app/tmpx3dupktb", 0o600, True),
        ("/srv/app/state.bin", 0o600, False),
        ("/scratch/state.bin", 0o600, True),
        ("/scratch/state.bin", 0o644, False),
        ("/scratch/own/state.bin", 0o644, True),
        ("/scratchpad/state.bin", 0o600, False),
        ("/tmp/app.log", 0o600, False),
    ],
)
def test_temporary_files(path, mode, is_temporary):
    use = FileUse(path, path, os.stat_result((mode, *[0] * 9)))
    assert kinds.is_temporary(use, ["/scratch"], ["/scratch/own"]) is is_temporary


def test_installed_files(tmp_path):
    (tmp_path / "conda/lib/python3.12").mkdir(parents=True)
    installed = ["/usr/lib/jvm/modules", "/srv/venv/lib/python3.11/site-packages/torch/lib/c10.so"]
    carried = ["/usr/share/models/weights", "/usr/src/app/kernel.so", f"{tmp_path}/lib/kernel.so"]
    assert all(map(places.is_installed, [*installed, f"{tmp_path}/conda/lib/libstdc++.so.6"]))
    assert not any(map(places.is_installed, carried))
