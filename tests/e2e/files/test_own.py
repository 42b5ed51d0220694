"""The small files and folders that a workload makes for itself, and a database's side files."""

import os
import shutil
import socket
import sqlite3
import stat
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest

from snapfs.errors import SnapfsError

TEMPORARY = """
    file = tempfile.NamedTemporaryFile(dir=tempfile.mkdtemp(), buffering=0)
    file.write(b"set-up")
"""
READ = "open(file.name).read()"
DATABASE = """
    database = sqlite3.connect("app.db", isolation_level=None)
    database.execute("pragma journal_mode=wal")
    database.execute("create table if not exists notes (text)")
    database.execute("insert into notes values ('set-up')")
"""
NOTES = "[text for text, in database.execute('select * from notes')]"


def test_a_temporary_file_comes_back_with_its_folder_and_can_be_removed(job):
    (job := job(TEMPORARY)).store()
    shutil.rmtree("temp")
    replica = job.run()
    assert replica["restored"] and replica.ask(READ) == "set-up"
    path = Path(replica.ask("file.name"))
    assert [stat.S_IMODE(one.stat().st_mode) for one in (path, path.parent)] == [0o600, 0o700]
    assert replica.ask("file.close()") is None and not path.exists()


def test_each_replica_has_a_temporary_file_of_its_own(job):
    original = (job := job(TEMPORARY)).run()
    replicas = [original, job.run(), job.run()]
    for number, replica in enumerate(replicas):
        replica.ask(f"file.write(b' {number}')")
    assert [(one["restored"], one.ask(READ)) for one in replicas] == [
        *((False, "set-up 0"), (True, "set-up 1"), (True, "set-up 2"))
    ]


def test_what_a_replica_left_behind_is_set_aside_but_a_users_file_is_not(job):
    (job := job(TEMPORARY)).run().ask("file.write(b' and more')")
    job.stop()
    replica = job.restore()
    path = Path(replica.ask("file.name"))
    assert sorted(one.read_text() for one in path.parent.iterdir()) == ["set-up", "set-up and more"]
    job.stop()
    path.write_text("the user's")
    with pytest.raises(SnapfsError, match=f"{path} differs"):
        job.restore()
    again = job.run()
    assert not again["restored"] and str(path) in again["reason"]
    assert path.read_text() == "the user's"


def test_a_shared_mapping_a_fifo_and_the_working_directory_come_back(job):
    job = job("""
        os.chdir(tempfile.mkdtemp())
        os.mkfifo("fifo")
        fifo = os.open("fifo", os.O_RDWR)
        with open("counters", "w+b") as file:
            file.truncate(4096)
            counters = mmap.mmap(file.fileno(), 0)
        counters[:2] = b"42"
    """)
    job.checkpoint()
    shutil.rmtree("temp")
    replica = job.restore()
    assert replica.ask("counters[:2], os.write(fifo, b'x'), os.read(fifo, 1)") == (b"42", 1, b"x")
    replica.ask("counters.write(b'43')")
    assert Path(replica.ask("os.getcwd()"), "counters").read_bytes()[:2] == b"43"


def test_a_socket_is_visible_on_the_host_and_replaces_no_file(job):
    job = job("""
        door = socket.create_server(tempfile.mkdtemp() + "/door", family=socket.AF_UNIX)
    """)
    job.store()
    shutil.rmtree("temp")
    path = Path(job.restore().ask("door.getsockname()"))
    with socket.socket(socket.AF_UNIX) as client:
        client.connect(str(path))
    job.stop()
    path.unlink()
    path.write_text("the user's")
    with pytest.raises(SnapfsError, match=f"{path} was the workload's socket"):
        job.restore()
    assert path.read_text() == "the user's"


def test_a_private_folder_that_another_user_has_made_is_refused(job):
    os.chmod("temp", 0o1777)
    (job := job(TEMPORARY)).store()
    (folder,) = Path("temp").absolute().iterdir()
    shutil.rmtree(folder)
    folder.mkdir()
    os.chown(folder, 4711, 4711)
    with pytest.raises(SnapfsError, match=f"{folder} was a private folder"):
        job.restore()
    assert os.listdir(folder) == []


def test_only_open_files_that_the_workload_made_are_carried(job):
    Path("input").write_text("the user's")
    job = job("""
        open("closed", "w").close()
        given = open("input")
        state = open("state", "w+b")
    """)
    job.store()
    carried = job.carried()
    assert carried == [{"path": os.path.abspath("state"), "kind": "own", "bytes": 0}]

    # The restore fails after `state` was put back, and takes it away again.
    for name in ("input", "state"):
        os.unlink(name)
    with pytest.raises(SnapfsError, match="input"):
        job.restore()
    assert sorted(os.listdir()) == ["closed", "temp"]


def connected():
    return closing(sqlite3.connect("app.db", isolation_level=None))


@pytest.mark.parametrize("lost", ["app.db-*", "app.db*", "nothing"])
def test_a_databases_side_files_come_back(job, lost):
    (job := job(DATABASE)).run().ask(NOTES)
    job.stop()
    for path in Path().glob(lost):
        path.unlink()
    replica = job.run()
    assert replica["restored"] and replica.ask(NOTES) == ["set-up"]
    replica.ask("""database.execute("insert into notes values ('replica')").rowcount""")
    with connected() as database:
        assert database.execute("select * from notes").fetchall() == [("set-up",), ("replica",)]


@pytest.mark.parametrize("event", ["changed", "in use", "written by a replica", "missing"])
def test_side_files_stay_away_from_a_database_that_has_moved_on(job, event):
    with connected() as database:
        database.execute("pragma journal_mode=wal")
        database.execute("create table notes (text)")
    time.sleep(0.05)  # A file that is this much older than the workload is not its own.
    (job := job(DATABASE if event != "missing" else DATABASE.split('database.execute("create')[0]))
    job.command[-1] += f"\n{NOTES}"
    job.store()
    if event == "written by a replica":
        job.restore().ask("""database.execute("insert into notes values ('later')").rowcount""")
        job.stop()
    elif event == "changed":
        with connected() as database:
            database.execute("insert into notes values ('later')")
    elif event == "missing":
        os.unlink("app.db")
    before = {path: path.read_bytes() for path in Path().glob("app.db*")}
    with (
        open("app.db" if event == "in use" else os.devnull),
        pytest.raises(
            SnapfsError, match=r"app\.db(-wal differs| is missing| has changed| is in use)"
        ),
    ):
        job.restore()
    assert {path: path.read_bytes() for path in Path().glob("app.db*")} == before


@pytest.mark.parametrize("is_removed", [False, True])
def test_no_replica_sees_anothers_temporary_file_in_a_rolling_restart(job, is_removed):
    first, second = (job := job(TEMPORARY)).run(), job.run()
    first.ask("file.close()" if is_removed else "file.write(b' first')")
    second.ask("file.write(b' second')")
    job.client.stop(first["replica"], grace=0)
    third = job.restore()
    third.ask("file.write(b' third')")
    by_descriptor = "os.pread(file.fileno(), 99, 0).decode()"
    for replica, text in ((second, "set-up second"), (third, "set-up third")):
        assert replica.ask(by_descriptor) == text
        assert replica.ask(READ) == ("FileNotFoundError" if is_removed else text)


def test_replicas_that_start_together_each_get_their_files(job):
    (job := job(TEMPORARY + "    state = open('state', 'w+b')")).store()
    shutil.rmtree("temp")
    os.unlink("state")
    with ThreadPoolExecutor() as pool:
        replicas = list(pool.map(job.restore, ["job"] * 3))
    assert len({one.ask("os.fstat(file.fileno())[1:3]") for one in replicas}) == 3
    assert {one.ask("os.fstat(state.fileno()).st_ino") for one in replicas} == {
        os.stat("state").st_ino
    }


def test_a_private_lock_or_database_in_a_temporary_folder_is_not_copied(job):
    lock = "os.umask(0o77); lock = open('temp/lock', 'w'); fcntl.flock(lock, fcntl.LOCK_EX)"
    (locker := job(lock)).run()
    with pytest.raises(SnapfsError, match="temp/lock"):
        locker.restore()
    writer = job("    os.umask(0o77); os.chdir('temp')" + DATABASE)
    writer.run().ask("""database.execute("insert into notes values ('later')").rowcount""")
    writer.stop()
    with pytest.raises(SnapfsError, match=r"app\.db-wal differs"):
        writer.restore()


def test_an_excluded_database_takes_its_side_files_with_it(job):
    (job := job(DATABASE)).checkpoint(exclude=["app.db"])
    assert job.carried() == []


def test_a_temporary_folder_comes_back_with_what_is_mapped_and_watched_in_it(job):
    job = job("""
        folder, watched = tempfile.TemporaryDirectory(), tempfile.mkdtemp()
        buffer = open(folder.name + "/buffer", "w+b", buffering=0)
        buffer.write(b"42")
        with open(buffer.name, "rb") as file:
            view = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
        libc = ctypes.CDLL(None)
        libc.inotify_add_watch(events := libc.inotify_init(), watched.encode(), 0x100)
    """)
    job.store()
    shutil.rmtree("temp")
    os.mkdir("temp")
    first, second = job.run(), job.run()
    assert first["restored"] and second["restored"]
    second.ask("os.pwrite(buffer.fileno(), b'43', 0)")
    assert [one.ask("view[:]") for one in (first, second)] == [b"42", b"43"]
    assert b"new" in first.ask("os.mkdir(watched + '/new') or os.read(events, 99)")
    assert first.ask("folder.cleanup()") is None


def test_the_workloads_temporary_folder_exists_on_every_worker(job):
    (job := job("tempfile.gettempdir()")).store()
    os.rmdir("temp")
    assert job.restore().ask("tempfile.TemporaryFile().write(b'42')") == 2
