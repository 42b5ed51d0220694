import os
import subprocess

from snapfs.replicas import logfile
from snapfs.restore import log, output, registry


def test_a_log_keeps_its_newest_two_parts(home, monkeypatch):
    monkeypatch.setattr(log, "MAX_SIZE", 10)
    entry = registry.create(str(home / "state"), "ref", "store", "criu", True)
    streams = output.Output(entry.folder)
    streams.start()
    for line in range(10):
        streams.log.append(b"line %d\n" % line)
    os.write(streams.stderr, b"last\n")
    streams.close()
    assert b"".join(logfile.read(entry, follow=False)) == b"line 8\nline 9\nlast\n"


def test_a_workload_that_is_not_root_can_open_its_streams_by_name(tmp_path):
    streams = output.Output(str(tmp_path))
    streams.start()
    command = "sh", "-c", "echo hello >/dev/stdout"
    subprocess.run(command, stdout=streams.stdout, user=65534, check=True)
    streams.close()
    assert streams.log.tail() == "hello"
