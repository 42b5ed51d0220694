"""`snapfs.app` in real processes, driven through the protocol with no dump in between."""

import json
import os
import signal
import socket
import subprocess
import sys
import textwrap

import pytest

from snapfs.restore.linux import processes
from snapfs.restore.steps.hooks import HookError, unreachable
from snapfs.restore.steps.hooks.workload import Hooks, find
from tests.waiting import until

PRELUDE = "import asyncio, os, random, sys, threading, time\nfrom snapfs import app\nevents = []\n"
ANSWER = "\nimport json\nfor line in sys.stdin: print(json.dumps(eval(line)), flush=True)\n"


class Program(subprocess.Popen):
    def ask(self, expression):
        print(expression, file=self.stdin, flush=True)
        return json.loads(self.stdout.readline())

    def hooks(self, deadline=60):
        return Hooks([process.host for process in processes.tree(self.pid)], deadline)

    def clone(self, **env):
        with self.hooks() as hooks:
            hooks.before_snapshot()
            hooks.after_restore("r1", env)


@pytest.fixture
def start():
    programs = []

    def start(source, wait=True, **env):
        command = [sys.executable, "-c", PRELUDE + textwrap.dedent(source) + ANSWER]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        programs.append(program := Program(command, env=os.environ | env, **pipes))
        if wait:
            program.ask("0")
        return program

    yield start
    for program in programs:
        with program:
            program.kill()


PAIR = """
    app.before_snapshot(lambda: events.append("before"))
    app.after_restore(lambda: events.append("after"))
"""


def test_imports_only_the_standard_library():
    script = (
        "import sys; known = set(sys.modules); from snapfs import app; app.ready();"
        "print(*(m for m in set(sys.modules) - known"
        " if m.split('.')[0] not in sys.stdlib_module_names))"
    )
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert [name for name in loaded if not name.startswith("snapfs.app")] == ["snapfs"]


def test_without_snapfs_ready_runs_the_hooks_once(start):
    program = start(PAIR + "    app.ready(); app.ready()")
    assert program.ask("events, app.replica_id()") == [["before", "after"], None]


def test_functions_and_methods_run_in_order_once_for_each_instance(start):
    program = start("""
        import dataclasses, gc

        @app.before_snapshot
        async def first(): events.append("first")

        @dataclasses.dataclass
        class Base:
            name: str
            @app.before_snapshot
            def close(self): events.append("close " + self.name)
            @app.after_restore(deadline=90)
            async def __connect(self): events.append("connect " + self.name)

        class Derived(Base):
            @app.before_snapshot
            def close(self): events.append("override " + self.name)

        kept = Base("a"), Derived("b")
        Base("dropped")
        gc.freeze()
    """)
    program.clone()
    events = program.ask("events")
    assert events[0] == "first"
    assert sorted(events[1:3]) == ["close a", "override b"]
    assert sorted(events[3:]) == ["connect a", "connect b"]


def test_private_hooks_of_one_name_each_run(start):
    program = start("""
        class Base:
            @app.after_restore
            def __open(self): events.append("base")
        class Model(Base):
            @app.after_restore
            def __open(self): events.append("model")
        model = Model()
    """)
    program.clone()
    assert program.ask("events") == ["base", "model"]


def test_async_hooks_run_on_the_programs_own_loop(start):
    program = start("""
        @app.after_restore
        async def connect(): events.append(asyncio.get_running_loop() is loop)
        loop, running = asyncio.new_event_loop(), threading.Event()
        loop.call_soon(running.set)
        threading.Thread(target=loop.run_forever, daemon=True).start()
        running.wait()
    """)
    program.clone()
    assert program.ask("events") == [True]


def test_ready_waits_and_runs_the_hooks_on_its_thread(start):
    source = """
        app.after_restore(lambda: events.append(threading.current_thread().name))
        app.ready()
        events.append(app.replica_id())
    """
    program = start(source, wait=False, SNAPFS_AWAITS_READY="1")
    until(lambda: any(notice.ready for notice in find([program.pid])))
    program.clone()
    assert program.ask("events") == ["MainThread", "r1"]
    assert program.ask("os.environ.get('SNAPFS_AWAITS_READY')") is None


@pytest.mark.parametrize("keeps", [False, True])
def test_generators_are_reseeded_unless_the_program_opts_out(start, keeps):
    program = start(f"""
        import numpy
        def seed(): random.seed(1); numpy.random.seed(1)
        def draw(): return random.random(), numpy.random.random()
        seed(); seeded = draw(); seed()
        if {keeps}: app.keep_random_state()
    """)
    program.clone()
    assert program.ask("[a == b for a, b in zip(draw(), seeded)]") == [keeps, keeps]


def test_torch_is_reseeded(start):
    program = start("""
        import torch
        torch.manual_seed(1); seeded = torch.rand(2).tolist(); torch.manual_seed(1)
    """)
    program.clone()
    assert program.ask("torch.rand(2).tolist() != seeded")


def test_fresh_values_stay_with_their_replica(start):
    program = start("", TOKEN="original")
    program.clone(TOKEN="fresh\n$(x)", LARGE="x" * 100_000)
    values = "os.environ['TOKEN'], len(os.environ.get('LARGE', ''))"
    with program.hooks() as hooks:
        hooks.before_snapshot()
        assert program.ask(values) == ["original", 0]
        hooks.resume()
    assert program.ask(values) == ["fresh\n$(x)", 100_000]


def test_a_forked_child_is_told_its_id_and_repeats_no_hook(start):
    program = start(
        PAIR
        + """
    import multiprocessing
    def report(): return events, app.replica_id()
    pool = multiprocessing.get_context("fork").Pool(1); pool.apply(report)
    """
    )
    program.clone()
    assert program.ask("report(), pool.apply(report), pool.terminate()")[:2] == [
        [["before", "after"], "r1"],
        [[], "r1"],
    ]


@pytest.mark.parametrize("closed", ["range(3, 99)", "[5, 6]"])
def test_a_program_that_closes_its_descriptors_keeps_its_hooks_and_its_files(
    start, tmp_path, closed
):
    program = start(
        PAIR
        + f"""
    import contextlib
    for number in {closed}:
        with contextlib.suppress(OSError): os.close(number)
    files = [open("{tmp_path}/own", "a") for _ in range(5)]
    app._listener.current.announce(served=True)
    def notice(): return app._listener.current.require_channel()._requests
    """
    )
    requests = program.ask("notice()")
    assert [(found.requests, found.served) for found in find([program.pid])] == [(requests, True)]
    program.clone()
    assert program.ask("events") == ["before", "after"]
    assert program.ask("[os.write(file.fileno(), b'x') for file in files]") == [1] * 5
    assert (tmp_path / "own").read_text() == "xxxxx"


FORK = """
    import resource
    {}
    if not (child := os.fork()): time.sleep(60); os._exit(0)
"""
NO_DESCRIPTORS = "resource.setrlimit(resource.RLIMIT_NOFILE, (5, 99))"
NO_THREAD = "threading.stack_size(1 << 60)"


@pytest.mark.parametrize(
    ("fault", "cause"),
    [(NO_DESCRIPTORS, "Too many open files"), (NO_THREAD, "can't start new thread")],
)
def test_a_child_that_cannot_set_up_its_hooks_says_so_and_is_refused(
    start, capfd, monkeypatch, fault, cause
):
    monkeypatch.setattr(unreachable, "REOPEN_SECONDS", 0)
    program = start(FORK.format(fault))
    child = program.ask("child")
    try:
        until(lambda: cause in capfd.readouterr().err)
        until(lambda: unreachable._has_thread(child))
        with pytest.raises(HookError, match=f"process {child} imported snapfs.app"):
            unreachable.refuse([program.pid, child])
    finally:
        os.kill(child, signal.SIGKILL)


def test_the_listener_outlives_a_failure_of_its_own(start, capfd):
    program = start(
        PAIR
        + """
    def fail(*_): raise MemoryError("no room")
    app._listener.current._channel.receive = fail
    first = app._listener.current._channel
    """
    )
    until(lambda: program.ask("app._listener.current._channel not in (first, None)"))
    assert "MemoryError: no room" in capfd.readouterr().err
    program.clone()
    assert program.ask("events") == ["before", "after"]


def test_no_process_gets_the_name_of_the_listener(start):
    program = start("""
        def name(): return open("/proc/thread-self/comm").read()
        app.after_restore(lambda: events.append(name()))
    """)
    program.clone()
    assert "snapfs-app\n" not in program.ask("[events[0], name()]")


def test_a_failure_shows_the_users_traceback(start):
    program = start("""
        @app.before_snapshot
        def close(): raise ValueError("no database")
    """)
    with program.hooks() as hooks, pytest.raises(HookError) as failure:
        hooks.before_snapshot()
    assert "in close\n" in str(failure.value)
    assert str(failure.value).endswith("ValueError: no database")
    assert "_hooks.py" not in str(failure.value)


@pytest.mark.parametrize(
    "hook", ["def stuck(): time.sleep(99)", "async def stuck(): await asyncio.sleep(99)"]
)
def test_an_overdue_hook_is_reported_with_its_stack(start, hook):
    program = start(f"@app.before_snapshot(deadline=1)\n{hook}")
    with program.hooks() as hooks, pytest.raises(HookError, match=r"(?s)in 1 s.*in stuck"):
        hooks.before_snapshot()


def test_a_hook_that_ends_its_process_is_a_failure(start):
    program = start("app.before_snapshot(lambda: os._exit(3))")
    with program.hooks() as hooks, pytest.raises(HookError, match="ended in its before_snapshot"):
        hooks.before_snapshot()


@pytest.mark.parametrize(
    ("rest", "cause"), [("(url): ...", "must take no arguments"), ("(): yield", "would never run")]
)
def test_a_hook_that_could_not_run_is_refused_where_it_is_defined(rest, cause):
    script = f"from snapfs import app\n@app.after_restore\ndef connect{rest}"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert f"connect {cause}" in done.stderr


def test_no_connection_gets_in_while_paused_and_a_lost_snapfs_ends_the_pause(start):
    program = start(PAIR + "    import socket; server = socket.create_server(('127.0.0.1', 0))")
    address = tuple(program.ask("server.getsockname()"))
    with program.hooks() as hooks:
        hooks.before_snapshot()
        with pytest.raises(TimeoutError):
            socket.create_connection(address, timeout=0.7)
        assert program.ask("events") == ["before"]
    socket.create_connection(address, timeout=60).close()
    assert program.ask("events") == ["before", "after"]


def test_the_documented_protocol_is_enough_without_the_library():
    script = """if True:
        import ctypes, json, os
        (requests, _), (_, replies) = os.pipe(), os.pipe()
        notice = {"version": 1, "pid": os.getpid(), "requests": requests, "replies": replies}
        os.write(ctypes.CDLL(None).memfd_create(b"snapfs-app", 0), json.dumps(notice).encode())
        print(flush=True)
        for request in map(json.loads, filter(str.strip, open(requests))):
            answer = {"id": request["id"], "error": request["event"] + " " + request["replica"]}
            os.write(replies, json.dumps(answer).encode() + b"\\n")
    """
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as program:
        try:
            program.stdout.readline()
            with (
                Hooks([program.pid], 60) as hooks,
                pytest.raises(HookError, match="after_restore r7"),
            ):
                hooks.after_restore("r7", {})
        finally:
            program.kill()
