"""The shipped bucket policies, on MinIO: each lets its role work, and nothing more."""

import os
import random
from contextlib import closing, contextmanager
from pathlib import Path

import boto3
import pytest

import snapfs
from snapfs import settings
from snapfs.format.ref import Ref
from snapfs.repository import Repository
from tests.mount.waiting import until

POLICIES = Path(__file__).parents[2] / "tools" / "deploy" / "policies"


@pytest.fixture
def role(bucket, monkeypatch):
    _, _, name, prefix = bucket.split("/")

    @contextmanager
    def role(which):
        policy = (POLICIES / f"{which}.json").read_text()
        with closing(boto3.Session().client("sts")) as sts:
            granted = sts.assume_role(
                RoleArn="arn:minio:iam:::role/unused",
                RoleSessionName=which,
                Policy=policy.replace("BUCKET", name).replace("PREFIX", prefix),
            )["Credentials"]
        with monkeypatch.context() as patch:
            patch.setenv("AWS_ACCESS_KEY_ID", granted["AccessKeyId"])
            patch.setenv("AWS_SECRET_ACCESS_KEY", granted["SecretAccessKey"])
            patch.setenv("AWS_SESSION_TOKEN", granted["SessionToken"])
            yield snapfs.Client()

    return role


def denied():
    return pytest.raises(snapfs.StoreError, match="AccessDenied")


@pytest.mark.minio
def test_each_role_can_do_its_job_and_not_the_others(role, bucket, tmp_path):
    (source := tmp_path / "file").write_bytes(random.Random(1).randbytes(300_000))
    (point := tmp_path / "point").mkdir()
    with role("publisher") as client:
        client.publish("model", source)
        source.write_bytes(b"second")
        client.publish("old", source)
        client.tag("model", "model:v1")
        client.mount("model", point, record=True)
        try:
            (point / "file").read_bytes()
        finally:
            assert client.unmount(point)["recorded"]
        with denied():
            client.rm("old")
        with denied():
            snapfs.Client(f"{bucket}-beside").publish("model", source)

    with role("worker") as client, Repository.open(settings.load()) as repository:
        assert client.prefetch("model")["bytes"] == 300_000
        assert len(client.ls()) == 3
        repository.pins.renew(repository.refs.head(repository.refs.resolve(Ref("model"))))
        with pytest.raises(snapfs.NotFoundError):
            client.prefetch("missing")
        with denied():
            client.tag("old", "model")

    with role("collector") as client, Repository.open(settings.load()) as repository:
        client.rm("old")
        packs = len(list(repository.list("packs/")))
        until(lambda: client.gc(grace=0) and len(list(repository.list("packs/"))) < packs)
        client.extract("model", tmp_path / "copy")
        assert os.path.getsize(tmp_path / "copy" / "file") == 300_000
        with denied():
            client.tag("model", "other")
