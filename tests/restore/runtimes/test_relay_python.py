"""The copy of the worker's Python that carries connections inside gVisor."""

import subprocess
import sys

from snapfs.restore.runtimes.container import relay


def test_a_program_that_names_its_library_by_a_relative_path_still_starts(tmp_path, monkeypatch):
    for name in ("bin", "lib", "root"):
        (tmp_path / name).mkdir()
    (tmp_path / "library.c").write_text("int answer(void) { return 42; }")
    (tmp_path / "main.c").write_text("int answer(void); int main(void) { return answer(); }")
    soname = "-Wl,-soname,$ORIGIN/../lib/libpython.so"
    for words in (
        ["-shared", "-fPIC", "library.c", soname, "-o", "lib/libpython.so"],
        ["main.c", "lib/libpython.so", "-o", "bin/python"],
    ):
        subprocess.run(["gcc", *words], cwd=tmp_path, check=True)
    monkeypatch.setattr(sys, "executable", str(tmp_path / "bin/python"))
    command = relay._copy_python(f"{tmp_path}/root{relay.HOME}")
    assert subprocess.run(["chroot", tmp_path / "root", *command]).returncode == 42
