import subprocess
import time
from contextlib import closing
from pathlib import Path

from snapfs.warm.fingerprint.volumes import Volumes


def test_when_opens_are_lost_all_code_in_a_volume_counts(tmp_path):
    code = [tmp_path / name for name in ("unused.py", "libunused.so.1")]
    for path in code:
        path.touch()
    with closing(Volumes([str(tmp_path)])) as volumes:
        for number in range(int(Path("/proc/sys/fs/fanotify/max_queued_events").read_text()) + 1):
            (tmp_path / str(number)).touch()
        assert volumes.code([], ["0"], time.time_ns()) == set(map(str, code))


def test_code_is_also_listed_by_the_symlink_that_led_to_it(tmp_path):
    (tmp_path / "v1").mkdir()
    (tmp_path / "v1/job.sh").touch()
    (tmp_path / "current").symlink_to("v1")
    with closing(Volumes([str(tmp_path)])) as volumes:
        subprocess.run(["cat", tmp_path / "current/job.sh"], check=True)
        assert f"{tmp_path}/current/job.sh" in volumes.code([], [], time.time_ns())


def test_snapfss_own_opens_and_folders_are_not_code(tmp_path):
    (tmp_path / "state").mkdir()
    used, copied, kept = paths = [tmp_path / name for name in ("a.py", "b.py", "state/c.py")]
    for path in paths:
        path.touch()
    with closing(Volumes([str(tmp_path)], [str(tmp_path / "state")])) as volumes:
        used.read_bytes(), copied.read_bytes()
        subprocess.run(["cat", used, kept], check=True)
        assert volumes.code([], [], time.time_ns()) == {str(used)}
