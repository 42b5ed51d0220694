"""Buckets with a KMS key, on a MinIO that has one, and the refusals that only AWS sends."""

import base64
import json
import os
import random
import shutil
from contextlib import closing

import boto3
import pytest

import snapfs
from snapfs.errors import ReadOnlyError, StoreError, UsageError
from snapfs.store import open_store, open_writable
from tests.store.test_s3 import keys, scripted  # noqa: F401
from tools import servers

KEY = "store-key"
DATA = random.Random(0).randbytes(3_000_000)


def with_key(folder, name):
    secret = base64.b64encode(os.urandom(32)).decode()
    return servers.minio(folder, MINIO_KMS_SECRET_KEY=f"{name}:{secret}")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("kms")


@pytest.fixture(scope="module")
def minio(folder):
    """This replaces the server behind the fixture `bucket`."""
    with with_key(folder, KEY) as server:
        yield server


@pytest.fixture
def source(tmp_path):
    (path := tmp_path / "file").write_bytes(DATA)
    return path


def keys_used(server, url):
    name, client = url.split("/")[2], server.client
    listed = client.list_objects_v2(Bucket=name)["Contents"]
    return {client.head_object(Bucket=name, Key=it["Key"]).get("SSEKMSKeyId") for it in listed}


@pytest.mark.minio
def test_a_buckets_default_key_needs_no_setting(minio, bucket, source, tmp_path):
    default = {"SSEAlgorithm": "aws:kms", "KMSMasterKeyID": KEY}
    minio.client.put_bucket_encryption(
        Bucket=bucket.split("/")[2],
        ServerSideEncryptionConfiguration={
            "Rules": [{"ApplyServerSideEncryptionByDefault": default}]
        },
    )
    snapfs.Client().publish("model", source)
    assert keys_used(minio, bucket) == {f"arn:aws:kms:{KEY}"}
    elsewhere = snapfs.Client(cache=tmp_path / "cache")
    elsewhere.extract("model", tmp_path / "out")
    assert (tmp_path / "out/file").read_bytes() == DATA
    assert not elsewhere.verify()["damaged"]
    assert elsewhere.gc(grace=0)["packs"] == 0


@pytest.mark.minio
def test_a_policy_may_demand_the_key_in_each_upload(minio, bucket, source, cli, monkeypatch):
    everything = {"Effect": "Allow", "Action": "s3:*", "Resource": "arn:aws:s3:::*"}
    other_key = {"StringNotEquals": {"s3:x-amz-server-side-encryption-aws-kms-key-id": KEY}}
    demand = everything | {"Effect": "Deny", "Action": "s3:PutObject", "Condition": other_key}
    with closing(boto3.Session().client("sts")) as sts:
        granted = sts.assume_role(
            RoleArn="arn:minio:iam:::role/unused",
            RoleSessionName="demanding",
            Policy=json.dumps({"Version": "2012-10-17", "Statement": [everything, demand]}),
        )["Credentials"]
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", granted["AccessKeyId"])
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", granted["SecretAccessKey"])
    monkeypatch.setenv("AWS_SESSION_TOKEN", granted["SessionToken"])
    with pytest.raises(ReadOnlyError, match="demands a KMS key in each upload, set kms_key"):
        snapfs.Client().publish("model", source)
    cli("publish", "model", source, env={"SNAPFS_KMS_KEY": KEY})
    assert keys_used(minio, bucket) == {f"arn:aws:kms:{KEY}"}


@pytest.mark.minio
def test_an_object_whose_key_is_gone_is_not_taken_for_missing(
    bucket, folder, tmp_path, monkeypatch
):
    with closing(open_writable(bucket, kms_key=KEY)) as store:
        store.put("refs/a/latest", [b"data"])
    name = bucket.split("/")[2]
    with with_key(tmp_path / "other", "another") as other:
        other.client.create_bucket(Bucket=name)
        shutil.copytree(folder / "data" / name, tmp_path / "other/data" / name, dirs_exist_ok=True)
        monkeypatch.setenv("AWS_ENDPOINT_URL", other.endpoint)
        with closing(open_writable(bucket, kms_key=KEY)) as store:
            with pytest.raises(StoreError, match=r"HTTP 404.*KMS key that the object was written"):
                store.get("refs/a/latest", limit=4)
            with pytest.raises(StoreError, match="KMS key for new objects is missing"):
                store.put("packs/a", [b"data"])


def test_a_key_that_can_be_no_header_is_a_wrong_call():
    with pytest.raises(UsageError, match="kms_key"):
        snapfs.Client(kms_key="a\r\nb")


DENIED = "User: arn:aws:sts::1:assumed-role/hunter2 is not authorized to perform: {} because no {}"
UNSIGNED = "Requests specifying Server Side Encryption with AWS KMS managed keys require hunter2."


def error(status, code, message):
    body = f"<Error><Code>{code}</Code><Message>{message}</Message></Error>"
    return lambda _: (status, {}, body.encode())


@pytest.mark.parametrize(
    ("status", "code", "message", "advice"),
    [
        (403, "AccessDenied", DENIED.format("kms:X", "policy"), "Allow them kms:{action}"),
        (403, "AccessDenied", DENIED.format("s3:X", "VPC endpoint policy"), "the VPC endpoint"),
        (403, "AccessDenied", DENIED.format("s3:X", "policy"), "the bucket's policy"),
        (400, "KMS.DisabledException", "hunter2 is disabled.", "missing, disabled"),
        (400, "InvalidArgument", UNSIGNED, "only over TLS"),
    ],
)
@pytest.mark.usefixtures("keys")
def test_a_refusal_of_aws_names_the_policy_to_change(status, code, message, advice, monkeypatch):
    with scripted(error(status, code, message), monkeypatch) as store:
        with pytest.raises(StoreError, match=advice.format(action="Decrypt")) as read:
            store.get("a", limit=1)
        with pytest.raises(StoreError, match=advice.format(action="GenerateDataKey")) as written:
            store.put("a", [b"a"])
    # A worker that may not write goes on without pins.
    assert (read.type, written.type is ReadOnlyError) == (StoreError, status == 403)
    assert "hunter2" not in f"{read.value} {written.value}"


@pytest.mark.usefixtures("keys")
def test_a_cache_that_does_not_sign_is_told_why_it_is_refused(monkeypatch):
    with (
        scripted(error(400, "InvalidArgument", UNSIGNED), monkeypatch),
        closing(open_store(os.environ["AWS_ENDPOINT_URL"])) as cache,
        pytest.raises(StoreError, match="KMS key, so S3 gives it only to signed requests"),
    ):
        cache.get("packs/a", limit=1)
