"""Tests of snapfs's own AWS profile, and of failures to get credentials rather than to reach S3."""

import json
import os
import socket
import subprocess
import sys
import termios
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, nullcontext, suppress
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import psutil
import pytest

import snapfs
from snapfs import settings
from snapfs.errors import StoreError, UnavailableError, UsageError
from snapfs.store import open_writable
from snapfs.store.aws import Access
from snapfs.store.connection import split
from snapfs.store.program import SHARED_FAILURE_SECONDS
from tests.e2e.process.workloads import until
from tools.servers import KEY, SECRET

KEYS = f"aws_access_key_id = {KEY}\naws_secret_access_key = {SECRET}\n"
ROLE = "role_arn = arn:aws:iam::123456789012:role/worker\nsource_profile = base\n"
CALLS = (
    lambda store: store.get("a", limit=1),
    lambda store: store.put("a", [b"a"]),
    lambda store: store.delete("a"),
    lambda store: list(store.list("refs/")),
)


@pytest.fixture
def workloads_keys(bucket, monkeypatch):
    """The environment has keys that the bucket doesn't know, and the profile `own` is snapfs's."""
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"):
        monkeypatch.setenv(name, "the-workloads")
    monkeypatch.setenv("SNAPFS_AWS_PROFILE", "own")


@pytest.mark.minio
@pytest.mark.parametrize("kind", ["keys", "role"])
def test_the_profile_wins_over_the_environment(kind, workloads_keys, minio, home, monkeypatch):
    monkeypatch.setenv("AWS_PROFILE", "absent")
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:1")
    (home / "aws-config").write_text(
        f"[profile own]\nendpoint_url = {minio.endpoint}\n{KEYS if kind == 'keys' else ROLE}"
        f"[profile base]\n{KEYS}"
    )
    before = dict(os.environ)
    chosen = settings.load()
    with closing(open_writable(chosen.store, chosen.retry_deadline, chosen.aws_profile)) as store:
        store.put("packs/a", [b"data"])
        assert store.get("packs/a", limit=4) == b"data"
    assert os.environ == before


@pytest.mark.minio
def test_every_verb_uses_the_profile(workloads_keys, bucket, home, tmp_path, monkeypatch, cli):
    (home / "aws-credentials").write_text(f"[own]\n{KEYS}")
    (tmp_path / "file").write_text("data")
    (checked,) = [row for row in cli.json("doctor", status=None) if row["check"] == "store"]
    assert "takes writes" in checked["detail"]
    monkeypatch.delenv("SNAPFS_AWS_PROFILE")
    client = snapfs.Client(aws_profile="own")
    id = client.publish("a", tmp_path)["id"]
    assert client.tag("a", "b")["id"] == client.inspect("b")["id"] == id
    assert client.copy("a", f"{bucket}-other")["id"] == client.prefetch("a")["id"] == id
    client.rm("a")
    assert [row["ref"] for row in client.ls()] == ["b:latest"]
    assert client.gc()["packs"] == 0 and client.verify()["ok"]


def test_reads_with_a_profile_of_keys_load_no_boto3(workloads_keys, bucket, home, tmp_path):
    (home / "aws-credentials").write_text(f"[own]\n{KEYS}")
    (tmp_path / "file").write_text("data")
    snapfs.Client().publish("a", tmp_path)
    program = "import snapfs, sys; snapfs.Client().prefetch('a'); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert "snapfs.store.s3" in loaded and "botocore" not in loaded


@pytest.mark.parametrize(
    ("config", "credentials"),
    [
        (f"[profile own]\n{KEYS}aws_session_token = t\nregion = eu-west-1\n", ""),
        ('[profile  "own"]\nendpoint_url = http://127.0.0.1:2/below\n', f"[own]\n{KEYS}"),
        (
            "[profile own]\naws_access_key_id=a\naws_secret_access_key=b\naws_session_token=c\n",
            f"[default]\nregion = eu-north-1\n[own]\n{KEYS}",
        ),
        ("", f"[own]\n{KEYS}endpoint_url = http://127.0.0.1:2\n"),
        ("[own]\nregion = eu-north-1\n", f"[own]\n{KEYS.upper()}"),
    ],
)
def test_a_profile_is_read_as_boto3_reads_it(config, credentials, home, monkeypatch):
    """Nothing is sent: both sides only prepare a request."""
    monkeypatch.setenv("AWS_DEFAULT_REGION", "us-west-2")
    (home / "aws-config").write_text(config)
    (home / "aws-credentials").write_text(credentials)
    access = Access("bucket", profile="own")
    origin, target, headers = access.request("key")
    url, expected = access.boto.prepare_get("bucket", "key")
    theirs, parts = split(url, "url")
    assert (origin, target, access.keys()) == (theirs, parts.path, access.boto.keys())
    region = "eu-west-1" if "eu-west-1" in config else "us-west-2"
    assert {each["Authorization"].split("/")[2] for each in (headers, expected)} == {region}


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("", "there is no AWS profile 'own' in .*aws-config.*aws_profile"),
        ("[profile own]\nregion = us-east-1\n", "found no AWS credentials in the profile 'own'"),
        ("[profile own\n", "can't parse .*aws-config"),
    ],
)
def test_a_bad_profile_never_falls_back_on_the_environment(config, message, bucket, home):
    (home / "aws-config").write_text(config)
    for call in CALLS[:2]:
        with (
            closing(open_writable(bucket, profile="own")) as store,
            pytest.raises(StoreError, match=message),
        ):
            call(store)
    with pytest.raises(UsageError, match="aws_profile: give the name"):
        snapfs.Client(aws_profile="a\nb")


@pytest.fixture
def sts(link, home, monkeypatch):
    """The list of replies that a fake STS gives to the profile `own`. The last reply repeats."""
    replies = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            status, body = replies.pop(0) if replies[1:] else replies[0]
            self.send_response_only(status)
            self.send_header("Content-Length", len(body))
            self.end_headers()
            self.wfile.write(body.encode())

    (home / "aws-config").write_text(f"[profile own]\n{ROLE}[profile base]\n{KEYS}")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        monkeypatch.setenv("AWS_ENDPOINT_URL_STS", f"http://127.0.0.1:{server.server_port}")
        yield replies
        server.shutdown()


def error(status, code):
    fields = f"<Code>{code}</Code><Message>hunter2</Message>"
    return status, f"<ErrorResponse><Error>{fields}</Error></ErrorResponse>"


def issued():
    """Keys that expire so soon that botocore asks for new ones at each use."""
    expiry = (datetime.now(UTC) + timedelta(minutes=1)).isoformat()
    keys = f"<AccessKeyId>{KEY}</AccessKeyId><SecretAccessKey>{SECRET}</SecretAccessKey>"
    more = f"<SessionToken></SessionToken><Expiration>{expiry}</Expiration>"
    result = f"<AssumeRoleResult><Credentials>{keys}{more}</Credentials></AssumeRoleResult>"
    return 200, f"<AssumeRoleResponse>{result}</AssumeRoleResponse>"


@pytest.mark.parametrize(
    ("reply", "kind", "cause"),
    [
        (error(403, "AccessDenied"), StoreError, "STS refused.*AccessDenied.*trust policy"),
        (error(404, "NoSuchEntity"), StoreError, "STS refused.*HTTP 404"),
        (error(403, "InvalidClientTokenId"), StoreError, "STS refused.*renew them"),
        (error(400, "Throttling"), UnavailableError, "STS refused.*Throttling"),
        ((200, "<a><AssumeRoleResult/></a>"), UnavailableError, "the reply of STS holds none"),
    ],
)
def test_an_error_of_sts_is_not_the_buckets(reply, kind, cause, sts, bucket, link):
    sts.append(reply)
    with closing(open_writable(bucket, 0, "own")) as store:
        for call in CALLS:
            with pytest.raises(StoreError, match=f"^can't get AWS credentials: {cause}") as caught:
                call(store)
            assert caught.type is kind and "hunter2" not in str(caught.value)
    assert link.counters().requests == 0


@pytest.mark.parametrize("code", ["Throttling", "ExpiredToken"])
def test_a_renewal_that_fails_for_a_while_is_waited_for(code, sts, bucket, link):
    sts.append(issued())
    with closing(open_writable(bucket, profile="own")) as store:
        store.put("a", [b"a"])
        sts[:0] = [error(400, code)] * 3
        link.inject("expired")
        store.put("a", [b"b"])
        assert (store.get("a", limit=1), len(sts)) == (b"b", 1)


def test_the_command_line_names_sts_in_one_line(sts, cli):
    sts.append(error(403, "AccessDenied"))
    (line,) = cli.fails("ls", env={"SNAPFS_AWS_PROFILE": "own"}).splitlines()
    assert line.startswith("snapfs: can't get AWS credentials: STS refused")


@pytest.mark.parametrize("source", ["silent STS", "closed STS", "program", "container"])
def test_a_source_that_is_down_is_named(source, bucket, home, monkeypatch):
    monkeypatch.setattr("snapfs.store.session.CREDENTIALS_TIMEOUT", 0.1)
    monkeypatch.setattr("botocore.utils.ContainerMetadataFetcher.SLEEP_TIME", 0)
    program = f"credential_process = sh -c {json.dumps('echo hunter2 >&2; exit 1')}\n"
    own, cause = {
        "silent STS": (ROLE, "STS failed: no answer"),
        "closed STS": (ROLE, "STS failed: can't connect"),
        "program": (program, "the profile's credential_process failed"),
        "container": ("", "the container's credentials endpoint failed"),
    }[source]
    (home / "aws-config").write_text(f"[profile own]\n{own}[profile base]\n{KEYS}")
    with socket.socket() as server, closing(open_writable(bucket, 0, "own")) as store:
        server.bind(("127.0.0.1", 0))
        if source == "silent STS":
            server.listen()
        for name in ("AWS_ENDPOINT_URL_STS", "AWS_CONTAINER_CREDENTIALS_FULL_URI"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{server.getsockname()[1]}")
        for call in CALLS[:2]:
            with pytest.raises(UnavailableError, match=f"^can't get AWS credentials: {cause}") as e:
                call(store)
            assert "hunter2" not in str(e.value)


@pytest.mark.minio
def test_a_role_needs_no_region(bucket, home, monkeypatch):
    for name in ("AWS_REGION", "AWS_DEFAULT_REGION"):
        monkeypatch.delenv(name, raising=False)
    (home / "aws-config").write_text(f"[profile own]\n{ROLE}[profile base]\n{KEYS}")
    with closing(open_writable(bucket, profile="own")) as store:
        store.put("a", [b"a"])
        assert store.get("a", limit=1) == b"a"


@pytest.mark.minio
def test_a_wrong_secret_for_a_role_points_to_its_source(bucket, home):
    wrong = f"aws_access_key_id = {KEY}\naws_secret_access_key = wrong\n"
    (home / "aws-config").write_text(f"[profile own]\n{ROLE}[profile base]\n{wrong}")
    with (
        closing(open_writable(bucket, profile="own")) as store,
        pytest.raises(StoreError, match=r"Check the keys .* source_profile"),
    ):
        store.get("a", limit=1)


def has_ended(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    return True


@pytest.mark.parametrize("own", ["", f"{ROLE}[profile base]\n"], ids=["own", "a role's source"])
def test_a_hung_program_is_killed_with_its_children(own, bucket, home, monkeypatch):
    monkeypatch.setattr("snapfs.store.program.LEAST_SECONDS", 0)
    monkeypatch.setattr("snapfs.store.program.terminal", lambda: nullcontext(False))
    # On a busy machine, a queued request can be late. A period of zero must still fail the test.
    monkeypatch.setattr("snapfs.store.program.SHARED_FAILURE_SECONDS", 60 * SHARED_FAILURE_SECONDS)
    program = f"sh -c 'sleep 60 & echo $$ $! >> {home}/pids; wait'"
    (home / "aws-config").write_text(f"[profile own]\n{own}credential_process = {program}\n")
    with closing(open_writable(bucket, 0.5, "own")) as store, ThreadPoolExecutor() as pool:
        for result in [pool.submit(call, store) for call in CALLS]:
            with pytest.raises(UnavailableError, match=r"credential_process didn't finish in 0.5"):
                result.result()
    # The file has only one pair of pids, because all requests shared one run of the program.
    shell, sleep = map(int, (home / "pids").read_text().split())
    until(lambda: has_ended(shell) and has_ended(sleep))


@pytest.mark.parametrize("answered", [True, False])
def test_a_program_at_a_terminal_may_prompt_for_longer(answered, bucket, home):
    keys = json.dumps({"Version": 1, "AccessKeyId": KEY, "SecretAccessKey": SECRET})
    (home / "mfa").write_text(f"stty -echo; read code </dev/tty; stty echo; echo '{keys}'")
    (home / "aws-config").write_text(f"[profile own]\ncredential_process = sh {home}/mfa\n")
    script = (
        "import os, snapfs, snapfs.store.program as program; os.login_tty(os.dup(0)); "
        f"program.LEAST_SECONDS, program.TERMINAL_SECONDS = 0, {60 if answered else 1}; "
        "import logging; logging.basicConfig(); snapfs.Client(aws_profile='own').ls()"
    )
    env = os.environ | {"SNAPFS_RETRY_DEADLINE": "0.5s"}
    ours, theirs = os.openpty()
    with (
        open(ours, "rb") as screen,
        open(theirs, "rb") as terminal,
        subprocess.Popen([sys.executable, "-c", script], stdin=terminal, env=env) as child,
    ):
        assert b"still waiting for the AWS profile's credential_process" in screen.readline()
        if answered:
            os.write(ours, b"123456\n")
        assert child.wait() == (0 if answered else 1)
        assert termios.tcgetattr(ours)[3] & termios.ECHO
