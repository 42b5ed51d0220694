"""A worker's store uses what the deciding process has resolved, and asks no source itself."""

import json
import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import UTC, datetime, timedelta

import pytest

from snapfs.errors import StoreError, UnavailableError
from snapfs.store import open_store, open_writable, retry
from snapfs.store.aws import Access
from snapfs.store.loan import LentAccess
from tests.store.test_s3 import scripted
from tools.servers import KEY, SECRET

CALLS = lambda store: store.get("a", limit=100), lambda store: store.put("a", [b"a"])
WORKER = """
import pickle, sys
from snapfs.store import open_writable
store = open_writable(sys.argv[1])
store.adopt(pickle.load(sys.stdin.buffer))
assert store.get("a", limit=1) == b"a" and "botocore" not in sys.modules
store.put("b", [b"b"])
"""


@pytest.fixture
def issue(home, monkeypatch):
    """Sets the keys that a credential_process gives. Each run of it adds a line to `runs`."""

    def issue(key=KEY, minutes=60):
        expiry = (datetime.now(UTC) + timedelta(minutes=minutes)).isoformat()
        keys = {"Version": 1, "AccessKeyId": key, "SecretAccessKey": SECRET, "Expiration": expiry}
        (home / "issued").write_text(json.dumps(keys))

    program = f"sh -c 'echo >> {home}/runs; cat {home}/issued'"
    (home / "aws-config").write_text(f"[default]\ncredential_process = {program}\n")
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name, raising=False)
    issue()
    return issue


def runs(home):
    return len((home / "runs").read_text())


def test_credentials_are_fetched_once_for_all_processes(bucket, issue, home):
    with closing(open_writable(bucket)) as store, ThreadPoolExecutor() as pool:
        grants = [pool.submit(store.grant) for _ in range(4)]
        store.put("a", [b"a"])
        grant = grants[0].result()
        # If the worker ignored the grant's address, it would try this closed port.
        env = os.environ | {"AWS_ENDPOINT_URL": "http://127.0.0.1:1"}
        command = [sys.executable, "-c", WORKER, bucket]
        subprocess.run(command, input=pickle.dumps(grant), env=env, check=True)
        assert store.get("b", limit=1) == b"b"
    assert runs(home) == 1
    assert KEY not in repr(grant) and SECRET not in repr(grant)


def test_short_lived_keys_are_not_fetched_for_each_job(bucket, issue, home, monkeypatch):
    monkeypatch.setattr("snapfs.store.aws.LOAN_SECONDS", 3600)
    issue(minutes=5)
    with closing(open_store(bucket)) as store:
        store.grant()
        before = runs(home)
        assert store.grant() == store.grant() and runs(home) == before


@pytest.mark.parametrize(
    ("change", "call"), [("keys", CALLS[0]), ("keys", CALLS[1]), ("region", CALLS[0])]
)
def test_a_refused_grant_fails_at_once_and_the_lender_renews_it(
    change, call, issue, home, monkeypatch
):
    def answer(request):
        sent.append(request.headers["Authorization"])
        if f"={key}/" not in sent[-1]:
            return 400, {}, b"<Error><Code>ExpiredToken</Code></Error>"
        if f"/{region}/" not in sent[-1]:
            fields = f"<Code>AuthorizationHeaderMalformed</Code><Region>{region}</Region>"
            return 400, {}, f"<Error>{fields}</Error>".encode()
        return 200, {}, b""

    sent, key, region = [], KEY, "us-east-1"
    with scripted(answer, monkeypatch) as lender, closing(open_writable(lender.url)) as worker:
        worker.adopt(lender.grant())
        call(worker)
        key, region = ("NEW", region) if change == "keys" else (key, "eu-north-1")
        issue(key)
        sent.clear()
        with pytest.raises(StoreError) as caught:
            call(worker)
        assert (caught.type, len(sent), runs(home)) == (StoreError, 1, 1)
        CALLS[0](lender)
        worker.adopt(lender.grant())
        call(worker)


@pytest.mark.parametrize("kind", ["s3", "web"])
def test_a_worker_knows_that_the_store_has_answered(kind, issue, monkeypatch):
    monkeypatch.setattr(retry, "FIRST_CONTACT_DEADLINE", 0)
    monkeypatch.setattr(retry, "DEADLINE", 0.1)
    with scripted(lambda _: (200, {}, b""), monkeypatch) as s3:
        url = s3.url if kind == "s3" else os.environ["AWS_ENDPOINT_URL"]
        with closing(open_store(url)) as lender:
            before = lender.grant()
            CALLS[0](lender)
            after = lender.grant()
    for grant, advice in ((before, "Check its address"), (after, "Try again later")):
        with closing(open_store(url)) as worker, pytest.raises(UnavailableError, match=advice):
            worker.adopt(grant)
            CALLS[0](worker)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("models", {}),
        ("with.dots", {}),
        ("models", {"AWS_USE_FIPS_ENDPOINT": "true", "AWS_USE_DUALSTACK_ENDPOINT": "true"}),
        ("models", {"AWS_ENDPOINT_URL": "https://store.example:8443/below/"}),
    ],
)
def test_a_workers_boto3_uses_the_lenders_address(name, settings, issue, monkeypatch):
    """Nothing is sent: both sides only prepare a request."""
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    for setting, value in (settings | {"AWS_REGION": "us-west-2"}).items():
        monkeypatch.setenv(setting, value)
    access = Access(name)
    lent = LentAccess(name, "", access.lend())
    assert lent.boto.prepare_get(name, "a")[0] == access.boto.prepare_get(name, "a")[0]


def test_a_directory_bucket_is_not_lent(issue, monkeypatch):
    expiry = (datetime.now(UTC) + timedelta(minutes=5)).isoformat()
    keys = "<AccessKeyId>a</AccessKeyId><SecretAccessKey>b</SecretAccessKey>"
    more = f"<SessionToken>c</SessionToken><Expiration>{expiry}</Expiration>"
    session = f"<Result><Credentials>{keys}{more}</Credentials></Result>".encode()
    with (
        scripted(lambda _: (200, {}, session), monkeypatch),
        closing(open_store("s3://models--use1-az4--x-s3")) as store,
        pytest.raises(StoreError, match="only boto3 can sign"),
    ):
        store.grant()


def test_a_source_that_fails_is_an_error_of_snapfs(bucket, issue, home):
    (home / "issued").unlink()
    with closing(open_store(bucket)) as store, pytest.raises(StoreError, match="process failed"):
        store.grant()
