"""Help, completion, and what reaches a terminal."""

import os
import pty
import shlex
import subprocess
import sys
from contextlib import suppress

import pytest

import snapfs
from snapfs.cli import build_parser

PARSER = build_parser()


def commands(parser):
    """Yield each command that can be run with its name, the ones in a group included."""
    for choices in (action.choices for action in parser._actions):
        for name, command in choices.items() if isinstance(choices, dict) else ():
            yield from [(name, command)] if command.get_default("run") else commands(command)


COMMANDS = dict(commands(PARSER))


@pytest.mark.parametrize("name", COMMANDS)
def test_each_command_has_json_and_an_example_that_parses(name):
    assert "--json" in COMMANDS[name].format_help()
    example = COMMANDS[name].format_help().rpartition("example:")[2]
    words = shlex.split(example[example.index("snapfs ") :].splitlines()[0].removesuffix(')"'))
    assert name in words
    assert PARSER.parse_args(words[1:]).run is COMMANDS[name].get_default("run")


def test_bash_completes_commands_and_refs(tmp_path):
    for ref in ("model:v1", "model:v2", "other"):
        snapfs.Client().publish(ref, tmp_path)
    script = """
        eval "$(snapfs completion bash)"
        compopt() { :; }
        function=$(complete -p snapfs | sed 's/.*-F \\([^ ]*\\).*/\\1/')
        for COMP_LINE; do
            COMP_POINT=${#COMP_LINE}
            $function snapfs
            echo ${COMPREPLY[@]}
        done
    """
    lines = "snapfs insp", "snapfs diff other mod", "snapfs mount model:v"
    env = os.environ | {"PATH": f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"}
    found = subprocess.check_output(["bash", "-c", script, "-", *lines], env=env, text=True)
    assert found.replace("\\", "").splitlines() == ["inspect", "model:v1 model:v2", "v1 v2"]


def on_a_terminal(cli, *arguments):
    ours, theirs = pty.openpty()
    with subprocess.Popen([*cli.command, *arguments], stdout=theirs), open(ours, "rb", 0) as screen:
        os.close(theirs)
        shown = b""
        with suppress(OSError):
            while block := screen.read(4096):
                shown += block
    return shown.decode().splitlines()


def test_a_table_has_a_header_only_on_a_terminal_and_no_control_code_anywhere(cli, tmp_path):
    os.utime(tmp_path, (0, 0))
    snapfs.Client().publish("old", tmp_path)
    (tmp_path / os.fsdecode(b"\x1b[2J\t\n\xc2\x9b\xff")).touch()
    os.utime(tmp_path, (0, 0))
    snapfs.Client().publish("new", tmp_path)
    shown = r"\x1b[2J\t\n\x9b\xff"
    assert cli("diff", "old", "new").stdout == f"added\t-\t0 B\t{shown}\n"
    assert on_a_terminal(cli, "diff", "old", "new") == [
        "CHANGE  WHAT  NEW DATA  PATH",
        f"added   -     0 B       {shown}",
    ]


def test_a_name_that_the_locale_lacks_is_escaped(cli, tmp_path):
    snapfs.Client().publish("old", tmp_path)
    (tmp_path / "雪").touch()
    snapfs.Client().publish("new", tmp_path)
    assert r"\u96ea" in cli("diff", "old", "new", env={"PYTHONIOENCODING": "latin-1"}).stdout


def test_a_flag_may_stand_between_two_arguments():
    mount = PARSER.parse_args(["mount", "model", "--detach", "/mnt"])
    assert (mount.ref, mount.mountpoint, mount.detach) == ("model", "/mnt", True)
    publish = PARSER.parse_args(["publish", "model", "--store", "here", "folder"])
    assert (publish.ref, publish.store, publish.path) == ("model", "here", "folder")
