"""Logs that are missing, have grown or were rotated. No line is lost or overwritten."""

import os
import shutil
import stat
import zipfile
from pathlib import Path

import pytest

from snapfs.errors import SnapfsError
from tests.e2e.process.workloads import until


def logger(job, name, mode):
    Path("out").mkdir()
    Path("out", name).touch()
    return job(f"""
        log = open("out/{name}", {mode!r}, buffering=1)
        os.fchmod(log.fileno(), 0o640)
        log.write("set-up\\n")
    """)


@pytest.mark.parametrize(
    ("name", "mode"),
    [*(("app.log", mode) for mode in ("a", "a+", "w", "w+", "r+")), ("events", "w")],
)
def test_replicas_add_to_a_log_however_it_was_opened(job, name, mode):
    (job := logger(job, name, mode)).run().ask("log.write('original\\n')")
    job.stop()
    path = Path("out", name)
    path.chmod(0o600)
    first, second = job.run(), job.run()
    assert first["restored"] and second["restored"]
    for replica, line in ((first, "one"), (second, "two"), (first, "three")):
        replica.ask(f"log.write('{line}\\n')")
    assert path.read_text() == "set-up\noriginal\none\ntwo\nthree\n"

    job.stop()
    shutil.rmtree("out")
    is_plain = name == "app.log" and "+" not in mode
    job.restore().ask("log.write('elsewhere\\n')")
    assert path.read_text() == ("elsewhere\n" if is_plain else "set-up\nelsewhere\n")
    assert stat.S_IMODE(path.stat().st_mode) == 0o640


def test_a_rotated_log_gets_no_hole(job):
    (job := logger(job, "app.log", "w")).checkpoint()
    os.truncate("out/app.log", 0)
    job.restore().ask("log.write('after\\n')")
    assert Path("out/app.log").read_text() == "after\n"


def test_an_archive_that_is_being_written_is_no_log(job):
    job = job("""
        import zipfile
        archive = zipfile.ZipFile(open("result.zip", "wb", buffering=0), "w")
    """)
    job.store()
    os.unlink("result.zip")
    job.restore().ask("archive.writestr('name', 'text'), archive.close()")
    job.stop()
    with pytest.raises(SnapfsError, match=r"result\.zip has changed"):
        job.restore()
    with zipfile.ZipFile("result.zip") as archive:
        assert archive.read("name") == b"text"


def test_a_stream_that_the_workload_has_pointed_at_a_log_stays_there(job):
    job = job("os.dup2(os.open('error.log', os.O_WRONLY | os.O_CREAT), 2)")
    job.store()
    os.unlink("error.log")
    job.restore().ask("os.write(2, b'replica')")
    assert Path("error.log").read_text() == "replica"


@pytest.mark.parametrize("name", ["app.log", "events"])
def test_the_original_and_a_replica_share_a_log(job, name):
    original = (job := logger(job, name, "w")).run()
    replica = job.run()
    for writer, line in ((replica, "one"), (original, "two"), (replica, "three")):
        writer.ask(f"log.write('{line}\\n')")
    assert Path("out", name).read_text() == "set-up\none\ntwo\nthree\n"


def test_a_private_log_in_a_temporary_folder_is_still_shared(job):
    job = job("os.umask(0o77); log = open('temp/events', 'a', buffering=1)")
    for number, replica in enumerate((job.run(), job.run())):
        replica.ask(f"log.write('{number}\\n')")
    assert Path("temp/events").read_text() == "0\n1\n"


def test_a_name_alone_does_not_make_a_log(job):
    Path("logs").mkdir()
    job = job("""
        database = sqlite3.connect("logs/requests.db", isolation_level=None)
        state = open("change_log.json", "w+b", buffering=0)
        state.write(b"[1]")
    """)
    job.store()
    replica = job.restore()
    replica.ask("database.executescript('create table t (n); insert into t values (7)').rowcount")
    replica.ask("state.seek(0), state.write(b'[2]')")
    assert replica.ask("database.execute('select * from t').fetchall()") == [(7,)]
    assert Path("change_log.json").read_text() == "[2]"


@pytest.mark.parametrize(
    ("name", "mode", "line"),
    [
        ("trace.txt", "w+b", b"text\n"),
        ("events", "ab", bytes(8)),
        ("app.log", "wb", b"a \0 byte\n"),
    ],
)
def test_other_kinds_of_log_may_grow_too(job, name, mode, line):
    job = job(f"log = open({name!r}, {mode!r}, buffering=0); log.write({line!r})")
    job.run().ask(f"log.write({line!r})")
    job.stop()
    job.restore().ask("log.write(b'replica')")
    assert Path(name).read_bytes() == 2 * line + b"replica"


def test_a_status_file_is_never_appended_to(job):
    job = job("status = open('status.json', 'w', buffering=1); status.write('1\\n')")
    job.run().ask("status.seek(0), status.write('12\\n')")
    job.stop()
    with pytest.raises(SnapfsError, match=r"status\.json differs"):
        job.restore()


def test_a_log_that_the_workload_reads_keeps_its_content_or_may_grow(job):
    Path("other.log").write_text("old\n")
    job = job("""
        data = open("data.log", "a+", buffering=1)
        data.write("record\\n")
        followed = open("other.log")
        followed.read()
    """)
    job.store()
    os.unlink("data.log")
    Path("other.log").write_text("old\nnew\n")
    answer = job.restore().ask("data.seek(0), data.read(), followed.read()")
    assert answer == (0, "record\n", "new\n")


def test_output_that_goes_through_tee_reaches_the_file_and_snapfs(job):
    (job := job("")).command[:0] = "bash", "-c", 'exec > >(tee -a console) 2>&1; exec "$@"', "bash"
    job.store()
    (replica := job.restore()).ask("os.write(1, b'replica\\n')")
    until(lambda: b"replica\n" in b"".join(job.client.logs(replica["replica"])))
    until(lambda: Path("console").read_text() == "ready\nreplica\n")
