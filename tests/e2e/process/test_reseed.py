"""No two replicas get the same bytes from OpenSSL, and a warning names every other generator."""

import json
import re
import shutil
import socket
import ssl
import subprocess
import sys
import sysconfig
from contextlib import suppress
from pathlib import Path

import pytest

from snapfs import settings
from snapfs.format.ref import Ref
from snapfs.replicas import components
from snapfs.replicas.external import checkpoint
from snapfs.restore.description import Generators
from snapfs.restore.step import Step
from snapfs.restore.steps.reseed.step import ReseedStep
from tests.conftest import warnings_in
from tests.e2e.process.workloads import TIMEOUT, get, until
from tests.ports import free_port
from tests.restore.runtimes.rootfs import make_rootfs

DRAWER, BUSY = map(Path(__file__).with_name, ("drawer.py", "busy.c"))
LIBRARIES = Path("/usr/lib", sysconfig.get_config_var("MULTIARCH"))
LIBCRYPTO = LIBRARIES / "libcrypto.so.3"


class NeverReseeded(Step):
    """Claims that the images are already marked, so that replicas are restored without a reseed."""

    def describe(self, dump):
        dump.description.random = Generators(marked=0, cloned=[])


def unmarked_checkpoint(ref, *extra, **what):
    """Take a checkpoint without `ReseedStep`, as releases before reseeding did."""
    chosen = settings.load()
    steps = [step for step in components.steps(chosen) if not isinstance(step, ReseedStep)]
    checkpoint(chosen, Ref(ref), steps=[*steps, *extra], **what)


def of_a_replica(client, ref, look, **how):
    replica = client.restore(ref, detach=True, **how)["replica"]
    seen = look(replica)
    client.stop(replica, grace=0)
    return seen


@pytest.fixture
def drawer(serve, tmp_path):
    server = serve(DRAWER, LIBCRYPTO, shutil.copy(LIBCRYPTO, tmp_path / "libcrypto-bundled.so"))

    def draw(*_):
        values = set(server.get("/draw").split())
        assert len(values) == 32
        return values

    draw()
    return server, draw


@pytest.fixture(scope="module")
def busy_rootfs(tmp_path_factory):
    root = make_rootfs(tmp_path_factory.mktemp("busy"))
    command = "gcc", "-O2", "-static", "-s", BUSY, "-lcrypto", "-o", root / "bin/busy"
    subprocess.run(command, check=True, capture_output=True)
    return root


@pytest.mark.parametrize("marked", [True, False], ids=["this release", "earlier release"])
def test_every_generator_of_every_thread_and_process_is_reseeded(client, drawer, marked):
    server, draw = drawer
    if marked:
        client.checkpoint("app", pid=server.pid)
    else:
        unmarked_checkpoint("app", pid=server.pid)
    server.child.wait(TIMEOUT)
    seen = [of_a_replica(client, "app", draw, eager=eager) for eager in (False, False, True, True)]
    assert len(set().union(*seen)) == 4 * 32
    named = client.inspect("app")["cloned_generators"]
    assert [each["name"] for each in named] == ["python"] if marked else named is None


def test_a_snapshot_does_not_tell_what_its_original_draws_next(client, drawer):
    server, draw = drawer
    unmarked_checkpoint("state", NeverReseeded(), pid=server.pid, leave_running=True)
    client.checkpoint("app", pid=server.pid, leave_running=True)
    original = draw()
    client.checkpoint("ended", pid=server.pid)
    server.child.wait(TIMEOUT)
    predicted = of_a_replica(client, "state", draw)
    assert predicted == of_a_replica(client, "state", draw)
    assert not predicted & original


@pytest.mark.parametrize("marked", [True, False], ids=["this release", "earlier release"])
def test_a_busy_stripped_static_program_in_a_container_is_reseeded_before_its_first_draw(
    cli, client, busy_rootfs, tmp_path, marked
):
    def first_values(replica):
        def drawn():
            values = re.findall(r"drew (\w+)", cli("logs", replica).stdout)
            return len(values) == 4 and values

        return until(drawn)

    flags = "--rootfs", busy_rootfs, f"--volume={tmp_path}:/signs", "--detach"
    replica = cli.json("run", "cold", *flags, "--", "busy", "/signs/restored")["replica"]
    until(lambda: "seeded" in cli("logs", replica).stdout)
    if marked:
        client.checkpoint("app", container=replica)
    else:
        unmarked_checkpoint("app", container=replica)
    (tmp_path / "restored").touch()
    seen = [of_a_replica(client, "app", first_values) for _ in range(2)]
    assert len({*seen[0], *seen[1]}) == 8


def test_replicas_of_nginx_send_different_tls_keys(cli, client, tmp_path):
    def server_hello():
        """Return the server's random value and its key share."""
        context, hello = ssl.create_default_context(), ssl.MemoryBIO()
        context.set_ecdh_curve("X25519")
        with suppress(ssl.SSLWantReadError):
            context.wrap_bio(ssl.MemoryBIO(), hello, server_hostname="test").do_handshake()
        with socket.create_connection(("127.0.0.1", port), TIMEOUT) as connection:
            connection.sendall(hello.read())
            reply = connection.recv(127, socket.MSG_WAITALL)
        share = reply.partition(bytes.fromhex("00330024001d0020"))[2][:32]
        assert len(share) == 32
        return reply[11:43], share

    port = free_port()
    make_key = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=test -keyout key -out cert"
    subprocess.run(make_key.split(), cwd=tmp_path, check=True, capture_output=True)
    (tmp_path / "conf").write_text(f"""
        daemon off; user root; pid pid; events {{}}
        http {{ access_log off; server {{
            listen 127.0.0.1:{port} ssl; ssl_protocols TLSv1.3;
            ssl_certificate cert; ssl_certificate_key key;
        }} }}""")
    nginx = shutil.which("nginx") or "/usr/sbin/nginx"
    ready = f"--ready=exec:openssl s_client -connect 127.0.0.1:{port}"
    seen = []
    for restored in (False, True, True):
        command = nginx, "-p", tmp_path, "-c", "conf", "-e", "stderr"
        done = cli("run", "web", "--json", "--detach", ready, "--", *command)
        started = json.loads(done.stdout)
        assert started["restored"] == restored and not warnings_in(done.stderr), done.stderr
        seen += server_hello()
        client.stop(started["replica"], grace=0)
    assert len(set(seen)) == 6


def test_nodes_own_generators_are_named_and_the_advised_ones_are_fresh(cli, client, tmp_path):
    port = free_port()
    (tmp_path / "app.js").write_text(f"""
        const crypto = require("crypto");
        require("http").createServer((_, response) => response.end([
            Math.random(), crypto.randomUUID(), crypto.randomInt(2 ** 47),
            crypto.randomBytes(16).toString("hex"),
            crypto.webcrypto.getRandomValues(new BigUint64Array(1))[0],
            crypto.randomUUID({{disableEntropyCache: true}}),
        ].join(" "))).listen({port}, "127.0.0.1");""")
    flags = "--detach", f"--ready=http://127.0.0.1:{port}/"
    done = cli("run", "app", *flags, "--", "node", tmp_path / "app.js")
    cli("stop", "app", "--grace=0")
    first, second = (of_a_replica(client, "app", lambda _: get(port, "/").split()) for _ in "ab")
    assert [a == b for a, b in zip(first, second, strict=True)] == [True] * 3 + [False] * 3

    (named,) = cli.json("inspect", "app")["cloned_generators"]
    assert named["name"] == "node" and "randomUUID" in named["effect"]
    assert "warning: " + named["effect"] in done.stderr
    for text in (done.stderr, cli("inspect", "app").stdout):
        assert named["file"] in text and named["effect"] in text and named["fix"] in text


@pytest.mark.parametrize(
    ("python", "modules", "names"),
    [
        (sys.executable, "random", ["python"]),
        (sys.executable, "numpy.random", ["python"]),
        (sys.executable, "random, snapfs.app", []),
        # Debian links `_random` into the interpreter, whether or not a program loads it.
        ("/usr/bin/python3", "random", ["python"]),
        ("/usr/bin/python3", "json", []),
    ],
)
def test_python_is_named_if_it_has_loaded_random_and_nothing_reseeds_it(
    cli, spawn, tmp_path, python, modules, names
):
    program = f"import time, {modules}; open('loaded', 'w').close(); time.sleep(600)"
    child = spawn(python, "-c", program, cwd=tmp_path)
    until((tmp_path / "loaded").exists)
    stderr = cli("checkpoint", "app", "--pid", child.pid).stderr
    assert ("Import snapfs.app" in stderr) == bool(names)
    assert [each["name"] for each in cli.json("inspect", "app")["cloned_generators"]] == names


def test_a_checkpoint_warns_of_the_passwords_of_redis(cli, spawn, tmp_path):
    child = spawn(
        "redis-server", "--bind", "127.0.0.1", "--port", port := free_port(), cwd=tmp_path
    )
    until(lambda: socket.create_connection(("127.0.0.1", port)).close() is None, OSError)
    assert "ACL GENPASS" in cli("checkpoint", "app", "--pid", child.pid).stderr
    assert "redis" in [each["name"] for each in cli.json("inspect", "app")["cloned_generators"]]


def test_a_checkpoint_warns_of_gnutls(cli, spawn):
    library = (LIBRARIES / "libgnutls.so.30").resolve()
    child = spawn("sleep", 600, env={"LD_PRELOAD": library, "PATH": "/usr/bin:/bin"})
    until(lambda: "nanosleep" in Path(f"/proc/{child.pid}/wchan").read_text())
    assert "gnutls_rnd_refresh" in cli("checkpoint", "app", "--pid", child.pid).stderr
    assert f"cloned\tgnutls in {library}: " in cli("inspect", "app").stdout


def test_a_checkpoint_warns_that_nothing_is_reseeded_under_gvisor(cli, busy_rootfs):
    flags = "--rootfs", busy_rootfs, "--runtime=runsc", "--detach"
    replica = cli.json("run", "cold", *flags, "--", "sleep", "600")["replica"]
    assert "--runtime runc" in cli("checkpoint", "app", "--container", replica).stderr
    (named,) = cli.json("inspect", "app")["cloned_generators"]
    assert (named["name"], named["file"]) == ("gvisor", None)
