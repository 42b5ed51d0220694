"""Web servers, language runtimes and Redis restore on another worker, with default settings."""

import json
import os
import re
import secrets
import subprocess
from pathlib import Path

import pytest

from tests.servers.conftest import APPS
from tests.servers.worker import APP, ROOT

NODE, GO = ROOT / ".tools/node22/bin/node", ROOT / ".tools/go/bin/go"
CAP_SYS_RESOURCE = 24


def run(*command, ready="http://127.0.0.1:8000/square/1"):
    return "run", "server", "--ready", ready, "--", *command


def square(worker, host="127.0.0.1"):
    answer = worker.request(8000, "/square/12345", host=host)
    assert answer["square"] == 152399025
    return answer["token"]


def square_at_own_address(worker):
    return square(worker, worker.address)


def test_uvicorn_with_uvloop(workers, prove):
    def ask(worker):
        assert worker.request(8000, "/loop") == "uvloop"
        return square(worker)

    prove(*workers("uvicorn"), run("uvicorn", "main:app"), ask)


def test_gunicorn_with_preloaded_workers(workers, prove):
    def ask(worker):
        token = square(worker)
        # The master must be able to replace its children. Each new one makes a file in the folder
        # that was TMPDIR at the cold start. The request waits in the backlog until one is there.
        (replica,) = json.loads(worker.snapfs("ps", "--json").stdout)
        children = worker.run("pgrep", "--parent", replica["pid"]).stdout.split()
        worker.run("kill", "-KILL", *children)
        assert square(worker) == token
        return token

    prove(*workers("gunicorn"), run("gunicorn", "--preload", "--workers=2", "main:app"), ask)


def test_node_22(workers, prove):
    if not (NODE.exists() or os.environ.get("CI")):
        pytest.skip("needs conda-forge's Node 22, which tools/setup installs with micromamba")

    def ask(worker):
        assert worker.request(8000, "/square/1")["host"] == worker.name
        return square_at_own_address(worker)

    prove(*workers("node"), run(NODE, "server.js"), ask)


@pytest.mark.slow  # Go compiles its standard library first.
def test_go(app, workers, prove, tmp_path):
    env = os.environ | {"GOCACHE": str(tmp_path / "go"), "GOTOOLCHAIN": "local"}
    build = GO, "build", "-buildvcs=false", "-o", app / "server"
    subprocess.run(build, cwd=APPS / "go", env=env, check=True)
    prove(*workers(), run("./server"), square_at_own_address)


def test_a_jvm(app, workers, prove):
    subprocess.run(["javac", "-d", app, APPS / "jvm/Server.java"], check=True)
    prove(*workers(), run("java", "Server"), square_at_own_address)


def test_nginx(app, workers, prove):
    # By default, nginx's worker processes run as nobody. CRIU needs CAP_SYS_RESOURCE to dump those,
    # so on a machine whose root lacks that, they run as root.
    held = re.search(r"CapEff:\s*(\w+)", Path("/proc/self/status").read_text())[1]
    flags = () if int(held, 16) >> CAP_SYS_RESOURCE & 1 else ("-g", "user root;")
    print("nginx runs with", " ".join(flags) or "its default user")
    (app / "logs").mkdir()
    first, second = workers("nginx")
    requests = {first: [], second: []}

    def change_token(worker):
        worker.file(f"{APP}/token.conf").write_text(f"return 200 '\"{secrets.token_hex(16)}\"';")

    def ask(worker):
        change_token(worker)  # nginx reads its configuration only when it starts.
        requests[worker].append(f"/greeting.json?{secrets.token_hex(8)}")
        answer = worker.request(8000, requests[worker][-1], host=worker.address)
        assert answer == {"greeting": "hello"}
        return worker.request(8000, "/token")

    for worker in requests:
        change_token(worker)
    command = "nginx", "-p", APP, "-c", "nginx.conf", *flags
    prove(first, second, run(*command, ready="http://127.0.0.1:8000/greeting.json"), ask)
    # Each worker's own log has every request that it served.
    for worker, paths in requests.items():
        log = worker.file(f"{APP}/logs/access.log").read_text()
        assert "\0" not in log and all(log.count(f"GET {path} ") == 1 for path in paths), log


def test_redis(workers, prove):
    def ask(worker):
        def redis(*words):
            return worker.run("redis-cli", "-e", *words).stdout.strip()

        assert (redis("dbsize"), redis("get", "square:12345")) == ("100000", "152399025")
        assert redis("incr", "square:2") == "5"  # No replica sees what an earlier one wrote.
        return re.search(r"^run_id:(\w+)", redis("info", "server"), re.M)[1]

    # The check loads the data, and does so only once, because a restore waits for it too.
    fill = "for n = 1, 100000 do redis.call('set', 'square:' .. n, n * n) end"
    check = f"exec:redis-cli -e eval \"if redis.call('dbsize') == 0 then {fill} end\" 0"
    prove(*workers(), run("redis-server", ready=check), ask)
