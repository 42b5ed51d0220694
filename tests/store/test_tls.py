"""Reads, writes and STS trust the same certificate authorities, however those are configured."""

import os
import pickle
import subprocess
import sys
from contextlib import closing
from functools import partial

import pytest

from snapfs.errors import StoreError, UsageError
from snapfs.store import issuers, open_store, open_writable
from snapfs.store.connection import Pool
from snapfs.store.retry import Transient
from tools.servers import KEY, SECRET

KEYS = f"aws_access_key_id = {KEY}\naws_secret_access_key = {SECRET}\n"
ROLE = "role_arn = arn:aws:iam::123456789012:role/worker\nsource_profile = base\n"
CALLS = lambda store: store.put("a", [b"a"]), lambda store: store.get("a", limit=1)


@pytest.fixture
def authority(bucket, minio, nginx, tmp_path, monkeypatch):
    """Put MinIO behind TLS, and return the hashed folder that holds its `cert.pem`."""
    (tmp_path / "trusted").mkdir()
    make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key.pem"
    names = "-out trusted/cert.pem -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    for command in (f"{make} {names}", "openssl rehash trusted"):
        subprocess.run(command.split(), cwd=tmp_path, check=True, capture_output=True)
    for name in ("REQUESTS_CA_BUNDLE", "SSL_CERT_FILE", "SSL_CERT_DIR"):
        monkeypatch.delenv(name, raising=False)
    server = (
        "ssl_certificate trusted/cert.pem; ssl_certificate_key key.pem; location / {"
        f"proxy_pass {minio.endpoint}; proxy_set_header Host $http_host; }}"
    )
    with nginx(server, "ssl") as port:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"https://127.0.0.1:{port}")
        yield tmp_path / "trusted"


@pytest.mark.parametrize("own", [KEYS, ROLE], ids=["keys", "role"])
@pytest.mark.parametrize(
    ("setting", "name"),
    [
        ("SSL_CERT_FILE", "cert.pem"),
        ("SSL_CERT_DIR", ""),
        ("AWS_CA_BUNDLE", "cert.pem"),
        ("AWS_CA_BUNDLE", ""),
        ("REQUESTS_CA_BUNDLE", ""),
        ("ca_bundle", "cert.pem"),
    ],
)
def test_an_authority_serves_every_request(
    setting, name, own, authority, home, bucket, monkeypatch
):
    if setting == "ca_bundle":
        own += f"ca_bundle = {authority / name}\n"
        monkeypatch.setenv("AWS_CA_BUNDLE", "/the/workloads")
    else:
        monkeypatch.setenv(setting, str(authority / name))
    (home / "aws-config").write_text(f"[profile own]\n{own}[profile base]\n{KEYS}")
    with closing(open_writable(bucket, profile="own")) as store:
        assert [call(store) for call in CALLS] == [None, b"a"]


@pytest.mark.parametrize("call", CALLS, ids=["write", "read"])
def test_nothing_else_is_trusted(call, authority, bucket, monkeypatch):
    def fails(kind, message):
        with closing(open_writable(bucket)) as store, pytest.raises(kind, match=message):
            call(store)

    fails(StoreError, r"certificate of 127.0.0.1:\d+ is not trusted")
    monkeypatch.setenv("SSL_CERT_FILE", str(authority / "cert.pem"))
    monkeypatch.setenv("AWS_CA_BUNDLE", str(authority / "missing.pem"))
    fails(UsageError, "can't load certificates from .*missing.pem")
    monkeypatch.delenv("AWS_CA_BUNDLE")
    endpoint = os.environ["AWS_ENDPOINT_URL"]
    monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint.replace("127.0.0.1", "localhost"))
    fails(StoreError, r"certificate of localhost:\d+ is not trusted")


@pytest.mark.parametrize("own", [KEYS, ROLE], ids=["keys", "role"])
@pytest.mark.parametrize(
    ("settings", "trusted"),
    [
        ({}, "the system's authorities"),
        ({"SSL_CERT_FILE": "nope"}, r"SSL_CERT_FILE \(\S+/nope, which does not exist\)"),
        (
            {"SSL_CERT_FILE": "trusted/cert.pem", "REQUESTS_CA_BUNDLE": "empty"},
            r"REQUESTS_CA_BUNDLE \(\S+/empty\), which overrides SSL_CERT_FILE",
        ),
        ({"AWS_CA_BUNDLE": "empty"}, r"AWS_CA_BUNDLE \(\S+/empty\)\. "),
        (
            {"AWS_CA_BUNDLE": "trusted", "ca_bundle": "empty"},
            r"the profile's ca_bundle \(\S+/empty\), which overrides AWS_CA_BUNDLE",
        ),
    ],
)
def test_the_error_names_the_bundle_in_force(
    settings, trusted, own, authority, home, bucket, tmp_path, monkeypatch
):
    (tmp_path / "empty").mkdir()
    for setting, name in settings.items():
        if setting == "ca_bundle":
            own += f"ca_bundle = {tmp_path / name}\n"
        else:
            monkeypatch.setenv(setting, str(tmp_path / name))
    (home / "aws-config").write_text(f"[profile own]\n{own}[profile base]\n{KEYS}")
    with closing(open_writable(bucket, profile="own")) as store:
        for call in CALLS:
            with pytest.raises(StoreError, match=f"checked against {trusted}"):
                call(store)


def test_a_worker_needs_only_the_authority_that_its_lender_used(authority, bucket, monkeypatch):
    monkeypatch.setenv("AWS_CA_BUNDLE", str(authority / "cert.pem"))
    with closing(open_writable(bucket)) as lender:
        assert [call(lender) for call in CALLS] == [None, b"a"]
        grant = pickle.dumps(lender.grant())
    (authority / "cert.pem").unlink()
    # The fork server only opens the store, so that has to import all that a read needs.
    program = (
        "import pickle, sys; from snapfs.store import open_store; store = open_store(sys.argv[1])\n"
        "loaded = {*sys.modules}; store.adopt(pickle.load(sys.stdin.buffer))\n"
        "print(store.get('a', limit=1), *sys.modules.keys() - loaded)"
    )
    output = subprocess.check_output([sys.executable, "-c", program, bucket], input=grant)
    assert output == b"b'a'\n"


def test_a_worker_loads_the_bundle_for_another_authority(authority, bucket, tmp_path, monkeypatch):
    make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=other"
    other = subprocess.check_output([*make.split(), "-keyout", tmp_path / "other.pem"], text=True)

    def read():
        with closing(open_store(bucket)) as worker:
            worker.adopt(((True, frozenset([other])), worker.grant()[1]))
            return worker.get("a", limit=1)

    with pytest.raises(StoreError, match="checked against the system's authorities"):
        read()
    monkeypatch.setenv("AWS_CA_BUNDLE", str(authority / "cert.pem"))
    with closing(open_writable(bucket)) as store:
        store.put("a", [b"a"])
    assert read() == b"a"


@pytest.mark.minio
def test_a_web_identity_is_exchanged_only_with_a_trusted_server(authority, home, monkeypatch):
    """The server refuses the token, so its answer shows that the handshake has succeeded."""
    (home / "token").write_text("token")
    url, token = os.environ["AWS_ENDPOINT_URL"], str(home / "token")
    ask = partial(issuers.web_identity, url=url, role="r", session="s", token_file=token)
    with closing(Pool()) as pool, pytest.raises(StoreError, match="is not trusted"):
        ask(pool)
    with closing(Pool()) as pool, pytest.raises(Transient, match="HTTP 4"):
        pool.ca_bundle = str(authority / "cert.pem")
        ask(pool)
