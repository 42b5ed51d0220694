"""snapfs's own reading of the AWS settings agrees with boto3's, and other sources still work."""

import json
import os
import subprocess
import sys
import threading
from contextlib import closing, contextmanager
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

from snapfs.errors import SnapfsError, StoreError, UsageError
from snapfs.store import open_writable, retry
from snapfs.store.aws import Access
from snapfs.store.connection import split
from snapfs.store.signature import Keys, sign
from tools.servers import KEY, SECRET


@pytest.fixture
def keys(monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", KEY)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)


@pytest.fixture
def no_keys(bucket, monkeypatch):
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_DEFAULT_REGION"):
        monkeypatch.delenv(name)


def round_trip(url):
    with closing(open_writable(url)) as store:
        store.put("packs/a", [b"data"])
        return store.get("packs/a", limit=4)


@contextmanager
def scripted(answer, monkeypatch):
    """A store whose server replies with `answer(request)`: a status, headers and a body."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, headers, body = answer(self)
            self.send_response_only(status)
            for name, value in (
                headers | {"Content-Length": len(body), "Connection": "close"}
            ).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)

        do_PUT = do_GET

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.server_port}")
        try:
            with closing(open_writable("s3://bucket")) as store:
                yield store
        finally:
            server.shutdown()


@pytest.mark.parametrize("token", [None, "a/session+token=="])
@pytest.mark.parametrize("host", ["b.s3.eu-west-1.amazonaws.com", "127.0.0.1:9000", "[::1]:9000"])
def test_the_signature_is_botocores(host, token):
    path = "/bucket/a%20%C3%BC%2B~/packs/0f"
    request = AWSRequest("GET", f"https://{host}{path}")
    S3SigV4Auth(Credentials(KEY, SECRET, token), "s3", "eu-west-1").add_auth(request)
    now = datetime.strptime(request.headers["X-Amz-Date"], "%Y%m%dT%H%M%S%z").timestamp()
    ours = sign(Keys(KEY, SECRET, token), "eu-west-1", host, path, now)
    assert ours["Authorization"] == request.headers["Authorization"]


@pytest.mark.parametrize(
    ("bucket_name", "settings"),
    [
        ("models", {"AWS_REGION": "eu-west-1"}),
        ("models", {"AWS_DEFAULT_REGION": "us-east-1"}),
        ("with.dots", {"AWS_REGION": "eu-west-1"}),
        ("models", {"AWS_REGION": "cn-north-1"}),
        ("models", {"AWS_REGION": "us-west-2", "AWS_USE_FIPS_ENDPOINT": "true"}),
        (
            "models",
            {
                "AWS_REGION": "eu-west-1",
                "AWS_ENDPOINT_URL_S3": "https://bucket.vpce-1a-2b.s3.eu-west-1.vpce.amazonaws.com",
            },
        ),
        ("models", {"AWS_ENDPOINT_URL": "https://store.example:8443/below/"}),
        (
            "models",
            {"AWS_ENDPOINT_URL": "http://a.example", "AWS_ENDPOINT_URL_S3": "http://b.example"},
        ),
    ],
)
def test_the_address_is_boto3s(bucket_name, settings, keys, monkeypatch):
    """Nothing is sent: both sides only prepare a request."""
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    access = Access(bucket_name)
    origin, target, headers = access.request("a b/packs/0f")
    url, expected = access.boto.prepare_get(bucket_name, "a b/packs/0f")
    theirs, parts = split(url, "url")
    assert (origin, target) == (theirs, parts.path)
    assert headers["Authorization"].split("/")[2] == expected["Authorization"].split("/")[2]


def test_plain_reads_load_nothing_slow(bucket, home):
    round_trip(bucket)
    (home / "aws-config").write_text("[default]\nregion = eu-west-1\noutput = json\n")
    program = (
        "import sys; from snapfs.store import open_store\n"
        "assert open_store(sys.argv[1]).get('packs/a', limit=4) == b'data'; print(*sys.modules)"
    )
    loaded = subprocess.check_output([sys.executable, "-c", program, bucket], text=True).split()
    assert not {"botocore", "ssl", "http.client", "email", "dataclasses", "random"} & {*loaded}


def test_a_profile_with_its_own_endpoint(bucket, minio, no_keys, home, monkeypatch):
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    monkeypatch.setenv("AWS_PROFILE", "work")
    (home / "aws-config").write_text(
        f"[profile work]\nendpoint_url = {minio.endpoint}\n"
        f"aws_access_key_id = {KEY}\naws_secret_access_key = {SECRET}\n"
    )
    # The endpoint is checked before anything is sent, so that a mistake can't reach the real S3.
    assert Access("bucket").request("key")[0].port == minio.port
    assert round_trip(bucket) == b"data"


def test_an_assumed_role(bucket, no_keys, home, monkeypatch):
    monkeypatch.setenv("AWS_PROFILE", "role")
    (home / "aws-config").write_text(
        "[profile role]\nrole_arn = arn:aws:iam::123456789012:role/worker\nsource_profile = base\n"
        "region = us-east-1\n"
        f"[profile base]\naws_access_key_id = {KEY}\naws_secret_access_key = {SECRET}\n"
    )
    assert Access("bucket").keys().token
    assert round_trip(bucket) == b"data"


def test_credentials_are_renewed_before_they_expire(home, monkeypatch):
    def issue(key):
        expiry = (datetime.now(UTC) + timedelta(minutes=5)).isoformat()
        issued = {"Version": 1, "AccessKeyId": key, "SecretAccessKey": "s", "Expiration": expiry}
        (home / "issued").write_text(json.dumps(issued))

    (home / "aws-config").write_text(f"[default]\ncredential_process = cat {home}/issued\n")
    with scripted(lambda it: (200, {}, it.headers["Authorization"].encode()), monkeypatch) as store:
        for key in ("FIRST", "SECOND"):
            issue(key)
            assert key.encode() in store.get("a", limit=1000)


@pytest.mark.parametrize("code", ["ExpiredToken", "InvalidAccessKeyId"])
def test_a_rewritten_credentials_file_is_read_again(code, home, monkeypatch):
    def answer(request):
        if f"={valid}/" in request.headers["Authorization"]:
            return 200, {}, valid.encode()
        return 403, {}, f"<Error><Code>{code}</Code></Error>".encode()

    with scripted(answer, monkeypatch) as store:
        for valid in ("FIRST", "SECOND"):
            text = f"[default]\naws_access_key_id = {valid}\naws_secret_access_key = s\n"
            (home / "aws-credentials").write_text(text)
            assert store.get("a", limit=10) == valid.encode()


def test_a_bucket_in_another_region(keys, monkeypatch):
    def answer(request):
        regions.append(request.headers["Authorization"].split("/")[2])
        if regions[-1] == "eu-north-1":
            return 200, {}, b"data"
        return 301, {"x-amz-bucket-region": "eu-north-1"}, b""

    regions = []
    with scripted(answer, monkeypatch) as store:
        assert store.get("a", limit=4) == store.get("b", limit=4) == b"data"
    assert regions == ["us-east-1", "eu-north-1", "eu-north-1"]


@pytest.mark.parametrize("status", [200, 400, 501])
def test_a_store_that_ignores_or_refuses_crc32_gets_md5(status, keys, monkeypatch):
    def answer(request):
        sent.append("md5" if "Content-MD5" in request.headers else "crc32")
        if sent[-1] == "md5" or status == 200:
            return 200, {}, b""
        return status, {}, b"<Error><Code>InvalidArgument</Code></Error>"

    sent = []
    with scripted(answer, monkeypatch) as store:
        store.put("a", [b"data"])
        store.put("b", [b"data"])
    assert sent == ["crc32", "md5", "md5"]


def test_a_listing_that_can_not_go_on_is_an_error(keys, monkeypatch):
    monkeypatch.setattr(retry, "DEADLINE", 0)
    page = b"<ListBucketResult><IsTruncated>true</IsTruncated></ListBucketResult>"
    with scripted(lambda _: (200, {}, page), monkeypatch) as store, pytest.raises(StoreError):
        list(store.list("refs/"))


def test_caches_are_told_what_may_change(bucket, minio):
    with closing(open_writable(bucket)) as store:
        store.put("refs/a/b", [b"a"], mutable=True)
        store.put("packs/a", [b"a"])
    name = bucket.split("/")[2]
    assert (
        minio.client.head_object(Bucket=name, Key="snapfs/refs/a/b")["CacheControl"] == "no-cache"
    )
    assert (
        "immutable" in minio.client.head_object(Bucket=name, Key="snapfs/packs/a")["CacheControl"]
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        pytest.param(
            {"AWS_SECRET_ACCESS_KEY": "hunter2"}, "credentials are wrong", marks=pytest.mark.minio
        ),
        pytest.param(
            {"AWS_ACCESS_KEY_ID": "hunter2"}, "credentials are wrong", marks=pytest.mark.minio
        ),
        ({"AWS_ACCESS_KEY_ID": "hunter2\r"}, "AWS_ACCESS_KEY_ID holds a control character"),
        ({"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": ""}, "no AWS credentials"),
        ({"AWS_PROFILE": "absent"}, "absent"),
        ({"AWS_ENDPOINT_URL": "127.0.0.1:9000"}, "AWS_ENDPOINT_URL"),
        ({"SNAPFS_STORE": "s3://no-such-bucket"}, "bucket .* does not exist"),
    ],
)
def test_wrong_settings_are_explained(settings, message, bucket, monkeypatch):
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    for call in (lambda store: store.get("a", limit=1), lambda store: store.put("a", [b"a"])):
        with pytest.raises(SnapfsError, match=message) as caught:  # noqa: SIM117
            with closing(open_writable(os.environ["SNAPFS_STORE"])) as store:
                call(store)
        assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize(
    "url",
    ["s3://", "s3://key:hunter2@bucket", "s3://bucket/../a", "gs://b", "http://", "http://a:b"],
)
def test_a_bad_url_is_a_wrong_call(url):
    with pytest.raises(UsageError) as caught:
        open_writable(url)
    assert "hunter2" not in str(caught.value)
