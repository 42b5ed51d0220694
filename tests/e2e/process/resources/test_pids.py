"""What the manual says about pid files."""

import subprocess

import pytest


@pytest.mark.parametrize("way", ["run"])
def test_a_pid_file_holds_the_pid_inside_the_replica(puppets):
    puppets.stored("with open('app.pid', 'w') as file: file.write(str(os.getpid()))")
    pid = puppets.restore()
    inside = int((puppets.folder / "app.pid").read_text())
    assert inside == puppets.ask(pid, "os.getpid()")
    command = "nsenter", f"--target={pid}", "--pid", "--mount", "cat", f"/proc/{inside}/cmdline"
    assert b"puppet.py" in subprocess.run(command, capture_output=True, check=True).stdout


@pytest.mark.parametrize("way", ["run"])
def test_a_closed_pid_file_does_not_come_back_and_the_hosts_pid_takes_signals(puppets):
    puppets.stored("open('app.pid', 'w').close()")
    (puppets.folder / "app.pid").unlink()
    # The question reaches the replica as a signal to the host's pid.
    assert puppets.ask(puppets.restore(), "os.path.exists('app.pid')") is False
