"""The common roles work without boto3, in boto3's order, and leave every failure to it."""

import json
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import parse_qsl

import pytest

from snapfs.errors import StoreError
from snapfs.store import open_writable, role
from snapfs.store.aws import Access
from snapfs.store.boto import Boto
from snapfs.store.connection import Pool
from snapfs.store.program import CredentialProcess

ARN = "arn:aws:iam::123456789012:role/worker"
ROLES = "/latest/meta-data/iam/security-credentials/"
KEYS = "aws_access_key_id = file\naws_secret_access_key = s\n"


class Handler(BaseHTTPRequestHandler):
    """STS, a container's endpoint, instance metadata, and a bucket that echoes the access key."""

    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        status, reply = self.answer(f"{self.command} {self.path}", dict(parse_qsl(body)))
        self.send_response_only(status)
        self.send_header("Content-Length", len(reply))
        self.end_headers()
        self.wfile.write(reply.encode())

    do_PUT = do_POST = do_GET

    def answer(self, request, form):
        has_token = self.headers["x-aws-ec2-metadata-token"] == "session"
        if "/bucket/" in request and self.headers["x-amz-security-token"] == "token":
            key = self.headers["Authorization"].partition("=")[2].partition("/")[0]
            self.server.signed.append(key)
            return 200, key if self.command == "GET" else ""
        if request == "POST /" and form["WebIdentityToken"] == self.server.token:
            status, fields = self.issue("web", form)
            text = "".join(f"<{name}>{value}</{name}>" for name, value in fields.items())
            result = f"{form['Action']}Result"
            return status, f"<a><{result}><Credentials>{text}</Credentials></{result}></a>"
        if request == "GET /keys?id=1" and self.headers["Authorization"] == self.server.token:
            status, fields = self.issue("container", form)
            return status, json.dumps(fields)
        if request == "PUT /latest/api/token":
            return 200, "session"
        if request == f"GET {ROLES}" and has_token:
            return 200, "worker"
        if request == f"GET {ROLES}worker" and has_token:
            status, fields = self.issue("instance", form)
            return status, json.dumps(fields)
        return 403, "<a><Error><Code>AccessDenied</Code></Error></a>"

    def issue(self, source, form):
        server = self.server
        server.asked.append(form)
        expiry = datetime.fromtimestamp(server.now + 3600, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        keys = {"AccessKeyId": f"{source}{len(server.asked)}", "SecretAccessKey": "s"}
        rest = {"Token": "token", "SessionToken": "token", "Expiration": expiry}
        return server.statuses.pop(0) if server.statuses else 200, keys | rest


@pytest.fixture
def aws(home, monkeypatch):
    """The server. `use` configures sources, and `now` is the time for it and for snapfs's roles."""

    def use(*sources):
        for source in sources:
            for name, value in variables[source].items():
                monkeypatch.setenv(name, str(value))

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        url = f"http://127.0.0.1:{server.server_port}"
        variables = {
            "web": {"AWS_ROLE_ARN": ARN, "AWS_WEB_IDENTITY_TOKEN_FILE": home / "token"},
            "container": {
                "AWS_CONTAINER_CREDENTIALS_FULL_URI": f"{url}/keys?id=1",
                "AWS_CONTAINER_AUTHORIZATION_TOKEN": "overridden",
                "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE": home / "token",
            },
            "keys": {"AWS_ACCESS_KEY_ID": "variable", "AWS_SECRET_ACCESS_KEY": "s"},
            "profile": {"AWS_PROFILE": "own"},
            "boto": {"BOTO_CONFIG": home / "aws-config"},
        }
        vars(server).update(url=url, use=use, now=time.time(), token="a+token")
        vars(server).update(asked=[], signed=[], statuses=[])
        (home / "token").write_text(server.token)
        monkeypatch.setenv("HOME", str(home))
        monkeypatch.setenv("AWS_ENDPOINT_URL", url)
        monkeypatch.setattr(role, "time", SimpleNamespace(time=lambda: server.now))
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.fixture
def store(aws, source):
    aws.use(source)
    with closing(open_writable("s3://bucket", 0)) as opened:
        yield opened


def key(store):
    return store.get("a", limit=100).decode()


each_source = pytest.mark.parametrize("source", ["web", "container"])


@each_source
def test_reads_load_no_boto3(source, aws, home):
    aws.use(source)
    (home / "aws-config").write_text(f"[default]\nregion = eu-west-1\n[profile other]\n{KEYS}")
    program = (
        "import sys; from snapfs.store import open_store; store = open_store('s3://bucket')\n"
        "print(store.get('a', limit=100).decode(), store.grant()[1].address.region, *sys.modules)"
    )
    words = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert words[:2] == [f"{source}1", "eu-west-1"] and "botocore" not in words


@each_source
def test_reads_writes_and_grants_share_one_fetch(source, store, aws):
    calls = [store.grant, lambda: key(store), lambda: store.put("a", [b"a"])] * 3
    with ThreadPoolExecutor(len(calls)) as pool:
        list(pool.map(lambda call: call(), calls))
    assert (len(aws.asked), {*aws.signed}) == (1, {f"{source}1"})


@each_source
def test_keys_are_renewed_with_the_newest_token(source, store, aws, home):
    store.put("a", [b"a"])
    aws.now += 1000
    assert key(store) == f"{source}1"
    aws.now += 1000
    aws.token = "rotated"
    (home / "token").write_text(aws.token)
    store.put("a", [b"a"])
    assert aws.signed[-1] == key(store) == f"{source}2"


@each_source
def test_old_keys_serve_while_the_source_is_down(source, store, aws):
    key(store)
    aws.now += 2000
    aws.statuses.append(500)
    assert (key(store), key(store), len(aws.asked)) == (f"{source}1", f"{source}1", 2)
    aws.now += 1000
    assert key(store) == f"{source}3"


@each_source
def test_boto3_takes_over_when_the_keys_run_out(source, store, aws):
    store.put("a", [b"a"])
    aws.now += 3590
    aws.statuses.append(500)
    store.put("a", [b"a"])
    assert aws.signed[-1] == key(store) == f"{source}3"


@pytest.mark.parametrize(
    ("source", "message"), [("web", "STS refused"), ("container", "the container's credentials")]
)
@pytest.mark.parametrize("call", [key, lambda store: store.put("a", [b"a"])], ids=["read", "write"])
def test_a_refusal_is_reported_as_for_any_source(message, call, store, aws, monkeypatch):
    monkeypatch.setattr("botocore.utils.ContainerMetadataFetcher.SLEEP_TIME", 0)
    aws.token = "another"
    with pytest.raises(StoreError, match=f"^can't get AWS credentials: {message}"):
        call(store)


@pytest.mark.parametrize(
    ("sources", "profile", "config", "expected"),
    [
        ("web container", "", "", "web"),
        ("web container keys", "", "", "variable"),
        ("web container keys profile", "own", "[profile own]\nregion = eu-west-1\n", "container"),
        ("container", "own", "[profile own]\n{identity}role_session_name = named\n", "web"),
        ("container", "", "[default]\n{identity}", "web"),
        ("container", "", f"[default]\n{KEYS}", "file"),
        ("container", "", f"[profile own]\n{KEYS}", "container"),
        ("container profile", "", f"[profile own]\n{KEYS}", "file"),
        ("container boto", "", f"[Credentials]\n{KEYS}", "file"),
    ],
)
def test_the_source_is_boto3s(sources, profile, config, expected, aws, home):
    aws.use(*sources.split())
    identity = f"role_arn = {ARN}\nweb_identity_token_file = {home / 'token'}\n"
    (home / "aws-config").write_text(config.format(identity=identity))
    with (
        closing(Access("bucket", profile=profile)) as ours,
        closing(Boto(profile, None, CredentialProcess(None))) as theirs,
    ):
        assert {each.keys().access.rstrip("12") for each in (ours, theirs)} == {expected}
        assert (ours._boto is None) == (expected != "file")
    for form in aws.asked:
        form["RoleSessionName"] = form.get("RoleSessionName", "").rstrip("0123456789")
    assert aws.asked[:1] == aws.asked[1:]


@pytest.mark.parametrize(
    ("profile", "config", "message"),
    [("", "[default\n", "can't parse"), ("own", "", "there is no AWS profile")],
)
def test_a_bad_profile_never_falls_back_on_a_role(profile, config, message, aws, home):
    aws.use("container")
    (home / "aws-config").write_text(config)
    with pytest.raises(StoreError, match=message):
        Access("bucket", profile=profile).keys()


def test_the_instances_role(aws):
    """The metadata service stays disabled in this process: only `choose` sees other settings."""
    environ = {"AWS_EC2_METADATA_SERVICE_ENDPOINT": f"{aws.url}/"}
    with closing(Pool()) as pool:
        keys = role.Role(role.choose("", {}, None, environ), pool).keys()
    assert keys == ("instance1", "s", "token")
    assert role.choose("", {}, None, environ | {"AWS_EC2_METADATA_DISABLED": "True"}) is None


@pytest.mark.parametrize(
    ("name", "value", "url"),
    [
        ("RELATIVE_URI", "/v2/a", "http://169.254.170.2/v2/a"),
        ("RELATIVE_URI", "@host.example/", None),
        ("FULL_URI", "http://[fd00:ec2::23]/v1", "http://[fd00:ec2::23]/v1"),
        ("FULL_URI", "http://host.example/", None),
        ("FULL_URI", "nonsense", None),
    ],
)
def test_a_containers_token_goes_only_where_boto3_sends_it(name, value, url, monkeypatch):
    """Nothing is sent: the issuer is only chosen."""
    monkeypatch.setenv("http_proxy", "")
    environ = os.environ | {f"AWS_CONTAINER_CREDENTIALS_{name}": value}
    issuer = role.choose("", {}, None, environ)
    assert (issuer and issuer.keywords["url"]) == url
    monkeypatch.setenv("http_proxy", "http://127.0.0.1:1")
    monkeypatch.setenv("no_proxy", "")
    assert role.choose("", {}, None, environ) is None


@pytest.mark.parametrize("region", [None, "us-east-1", "ap-southeast-2", "cn-north-1"])
def test_the_address_of_sts_is_boto3s(region, aws, monkeypatch):
    """Nothing is sent: both sides only work out the address."""
    aws.use("web")
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    monkeypatch.setenv("AWS_STS_REGIONAL_ENDPOINTS", "regional")
    session = Boto("", region, CredentialProcess(None))._session
    theirs = session.create_client("sts").meta.endpoint_url
    issuer = role.choose("", {}, region, os.environ)
    assert issuer is None if region == "cn-north-1" else issuer.keywords["url"] == theirs
