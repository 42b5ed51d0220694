"""Which of the files that a workload has used are its code.

Its code is the files that it maps, the sources and bytecode that it has read or can import, and the
files that its command line names. Other files are data, and so are the files that it wrote itself.
If data were part of the fingerprint, a log or a database would make every start a cold one.
"""

import marshal
import os
import re
import shutil
import stat
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from importlib.util import MAGIC_NUMBER

from snapfs.errors import SnapfsError
from snapfs.restore.linux.processes import DELETED
from snapfs.warm.fingerprint import imports, places
from snapfs.warm.fingerprint.code import ON_PATH
from snapfs.warm.fingerprint.opens import Opened

SOURCES = (
    *(".py", ".pyc", ".pyz", ".pth", ".egg", ".whl"),
    *(".js", ".cjs", ".mjs", ".ts", ".wasm", ".jar", ".class", ".dll", ".beam"),
    *(".rb", ".pl", ".pm", ".php", ".lua", ".jl", ".R", ".sh", ".tcl"),
)
SEARCH_PATHS = ("PYTHONPATH", "LD_LIBRARY_PATH")
_BYTECODE = re.compile(r"/__pycache__/([^/]+?)\.[^./]+(\.opt-\d)?\.pyc$")
_BYTECODE_HEADER = 16


def of_processes(
    pids: Collection[int],
    command: Sequence[str],
    opened: Opened,
    since: int,
    search_path: str | None = None,
    workdir: str = ".",
) -> set[str]:
    """Return the code of processes on the host, which started at `since`, in nanoseconds.

    A folder in the result stands for the list of packages that are installed there. A path that
    doesn't exist marks a place where a new module would shadow a loaded one. The command's relative
    paths start at `workdir`.
    """
    mapped: set[str] = set()
    for pid in pids:
        with suppress(FileNotFoundError, ProcessLookupError):
            mapped |= _mapped(pid)
    read = {path.removesuffix(DELETED) for path in opened.read}
    sources = {source_of(path) for path in read if path.endswith(SOURCES) or _is_script(path)}
    # PWD keeps the symlinks through which a shell reached its directory, while `getcwd` resolves
    # them.
    start = os.path.realpath(workdir)
    working = {start, os.path.abspath(workdir), *_from_environment(pids, ["PWD"], start)}
    searched = set(_from_environment(pids, SEARCH_PATHS, start))
    # An entry of a search path can be a zip file, which counts as a named file.
    words = [*command, *command_lines(pids), *searched]
    named = {path for path in _files_named(words, working) if os.path.realpath(path) in read}
    found: set[str] = set()
    written: set[str] = set()
    for path in mapped | sources | named | _stale_bytecode(read):
        if status := _regular(path):
            (written if (status.st_dev, status.st_ino) in opened.written else found).add(path)
    check_unchanged(found, since)
    scripts = {path for path in named if os.path.realpath(path) not in mapped}
    folders = {*searched, *working, *map(os.path.dirname, scripts)}
    shadows = places.shadows(found, folders)
    found |= imports.reachable(found, folders) - written
    links = places.links_in({*searched, *working, *map(os.path.dirname, named)})
    found |= places.aliases(found, links) | shadows
    programs = _found_on_path(pids, command, read, search_path)
    return found | (written & mapped) | package_folders(sources) | programs


def source_of(path: str) -> str:
    return _BYTECODE.sub(r"/\1.py", path)


def package_folders(paths: Iterable[str]) -> set[str]:
    return {match[0] for path in paths if (match := places.PACKAGES.match(path))}


def command_lines(pids: Iterable[int]) -> list[str]:
    return _words(pids, "cmdline")


def check_unchanged(paths: Iterable[str], since: int) -> None:
    """Raise if one of these files has changed after the time `since`, in nanoseconds.

    The snapshot could otherwise hold the old code under the fingerprint of the new code.
    """
    for path in paths:
        if (status := _regular(path)) and since < status.st_ctime_ns:
            raise SnapfsError(f"{path} changed while the workload was starting.")


def _words(pids: Iterable[int], name: str) -> list[str]:
    words = []
    for pid in pids:
        with (
            suppress(FileNotFoundError, ProcessLookupError),
            open(f"/proc/{pid}/{name}", "rb") as file,
        ):
            words += os.fsdecode(file.read()).split("\0")
    return words


def _files_named(words: Iterable[str], folders: Collection[str]) -> Iterator[str]:
    """Return the files that a command line names, as in `FILE` or `--option=FILE`."""
    for word in words:
        for name in dict.fromkeys((word, word.partition("=")[2])):
            paths = {os.path.normpath(os.path.join(folder, name)) for folder in folders}
            yield from filter(os.path.isfile, paths)


def _from_environment(pids: Iterable[int], names: Collection[str], start: str) -> Iterator[str]:
    for variable in _words(pids, "environ"):
        name, _, value = variable.partition("=")
        if name in names:
            yield from (os.path.normpath(os.path.join(start, path)) for path in value.split(":"))


def _found_on_path(
    pids: Iterable[int], command: Sequence[str], read: set[str], search_path: str | None
) -> set[str]:
    """Return listing entries for the running programs that a shell or `env` may have found on PATH.

    The command's own program is left out, since the snapshot's key already covers it. The value of
    PATH isn't in the fingerprint, because it too often differs in ways that don't matter.
    """
    which = partial(shutil.which, path=search_path)
    names = set()
    for pid in pids:
        program, script, *_ = *_words([pid], "cmdline"), "", ""
        # A server may have appended text to its process title.
        if "/" not in (name := program.partition(" ")[0]):
            names.add(name)
        if which(name := os.path.basename(script)) == script:
            names.add(name)
    names -= set(map(os.path.basename, command[:1]))
    return {name + ON_PATH for name in names if os.path.realpath(which(name) or "/") in read}


def _is_script(path: str) -> bool:
    if _regular(path) and os.access(path, os.X_OK):
        with suppress(OSError), open(path, "rb", buffering=0) as file:
            return file.read(2) == b"#!"
    return False


def _stale_bytecode(read: set[str]) -> set[str]:
    """Return the project's own bytecode that Python trusted, though its source has changed.

    That happens after an edit that keeps a file's size and time.
    """
    doubtful = set()
    for path in read:
        if (source := source_of(path)) not in read and not places.INSTALLED.search(path):
            cached, written = _regular(path), _regular(source)
            if cached and written and cached.st_ctime_ns < written.st_ctime_ns:
                doubtful.add(path)
    return set(filter(_differs_from_source, doubtful))


def _differs_from_source(bytecode: str) -> bool:
    """Return whether a bytecode file differs from what its source compiles to.

    Only bytecode for this interpreter's version can be compared, and any other counts as matching.
    If it were listed, workers with the same sources would keep invalidating each other's snapshots.
    """
    level = 2 if ".opt-2." in bytecode else int(".opt-1." in bytecode)
    with suppress(OSError), open(bytecode, "rb") as cached, open(source_of(bytecode), "rb") as text:
        if cached.read(_BYTECODE_HEADER).startswith(MAGIC_NUMBER):
            try:
                code = compile(text.read(), text.name, "exec", dont_inherit=True, optimize=level)
                return bool(code != marshal.load(cached))
            except (SyntaxError, ValueError, EOFError):
                return True
    return False


def _mapped(pid: int) -> set[str]:
    root = os.readlink(f"/proc/{pid}/root").rstrip("/")
    with open(f"/proc/{pid}/maps", "rb") as file:
        rows = [os.fsdecode(line).rstrip("\n").split(maxsplit=5) for line in file]
    paths = {row[5] for row in rows if len(row) == 6 and row[5].startswith("/")}
    shared = {row[5] for row in rows if len(row) == 6 and row[1][1::2] == "ws"}
    # A library that was replaced after it was loaded shows as deleted, and must be noticed.
    paths = {path.removeprefix(root).removesuffix(DELETED) for path in paths - shared}
    return {path for path in paths if not path.startswith(("/dev/", "/proc/", "/sys/"))}


def _regular(path: str) -> os.stat_result | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status if stat.S_ISREG(status.st_mode) else None
