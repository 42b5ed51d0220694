"""The shipped bucket policies, on MinIO: each lets its role work, and nothing more."""

import json
import math
import os
import random
from contextlib import closing, contextmanager
from pathlib import Path

import boto3
import pytest

import snapfs
from snapfs import settings
from snapfs.format.ref import Ref
from snapfs.maintenance.unused import UnusedRefs
from snapfs.node import images
from snapfs.repository import Repository
from snapfs.store import open_writable
from tests.maintenance import served
from tests.maintenance.schedule import Inline
from tests.waiting import until

POLICIES = Path(__file__).parents[2] / "tools" / "deploy" / "policies"


def statements(which):
    return json.loads((POLICIES / f"{which}.json").read_text())["Statement"]


@pytest.fixture
def role(bucket, monkeypatch):
    _, _, name, prefix = bucket.split("/")

    @contextmanager
    def role(which):
        # MinIO has no VPC endpoints. Their policy limits a request as that of a session does.
        own = [{k: v for k, v in item.items() if k != "Principal"} for item in statements(which)]
        policy = json.dumps({"Version": "2012-10-17", "Statement": own})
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


@pytest.mark.minio
def test_the_roles_note_a_start_and_a_collector_removes_what_is_unused(role):
    with role("node"):
        id = served.process("pods.default:key", b"memory")
    for which in ("worker", "publisher", "node"):
        with role(which), Repository.open(settings.load()) as repository:
            repository.pins.note_use(id)
    with role("collector") as client, Repository.open(settings.load()) as repository:
        assert client.gc(unused="1h")["refs"] == []
        assert UnusedRefs(repository, Inline(), math.inf).remove() == [Ref("pods.default", "key")]
        assert [row["id"] for row in client.history("pods.default:key")] == [id]
        until(lambda: client.gc(grace=0) and not list(repository.list("pins/")))


@pytest.mark.minio
def test_a_node_writes_only_the_refs_of_pods_and_of_their_images(role, tmp_path):
    (source := tmp_path / "file").write_bytes(b"first")
    snapfs.Client().publish("model", source)
    (point := tmp_path / "point").mkdir()
    with role("node") as client:
        for ref in (str(images.ref_of("sha256:" + "ab" * 32)), "pods.default:key") * 2:
            source.write_bytes(os.urandom(100))
            client.publish(ref, source)
        client.mount("pods.default:key", point, record=True)
        try:
            assert (point / "file").read_bytes() == source.read_bytes()
        finally:
            assert client.unmount(point)["recorded"]
        assert client.prefetch("model")["bytes"] == 5
        with pytest.raises(snapfs.NotFoundError):
            client.prefetch("pods.other:key")
        for ref in ("model", "pods", "podsx", f"{images.NAME}2"):
            with denied():
                client.tag("pods.default:key", ref)
        with denied():
            client.rm("pods.default:key")


@pytest.mark.minio
def test_only_a_keyholder_changes_the_keys_of_an_encrypted_store(
    role, keys, minio, bucket, tmp_path
):
    (source := tmp_path / "file").write_bytes(b"data")
    _, _, name, prefix = bucket.split("/")
    other = snapfs.Client().key_new(tmp_path / "other")
    with role("publisher") as client, denied():
        client.init()
    with role("keyholder") as client:
        client.init()
        client.key_add(other["file"])
        with denied():
            client.publish("model", source)
    with role("publisher") as client:
        client.publish("model", source)
        client.sign("model")
    with role("node") as client:
        client.publish("pods.default:key", source)
    with role("worker") as client:
        assert client.prefetch("model")["bytes"] == 4
    minio.client.delete_object(Bucket=name, Key=f"{prefix}/refs/_snapfs/encrypted")
    with role("collector") as client:
        client.verify()
        minio.client.head_object(Bucket=name, Key=f"{prefix}/refs/_snapfs/encrypted")
        client.rm("pods.default:key")
        client.gc(grace=0)
        assert [row["name"] for row in client.ls()] == ["model"]

    for which in ("worker", "publisher", "node", "collector"):
        with role(which) as client, closing(open_writable(bucket)) as store:
            assert len(client.key_list()) == 2
            with denied():
                store.put(f"keys/{keys.id}", [b"other"], mutable=True)
            with denied():
                store.delete(f"keys/{keys.id}")
    with role("keyholder") as client:
        client.key_remove(other["id"])
        assert [key["id"] for key in client.key_list()] == [keys.id]


@pytest.mark.minio
def test_an_endpoint_lets_every_request_to_the_store_pass_and_no_other(role, bucket, tmp_path):
    (source := tmp_path / "file").write_bytes(b"data")
    with role("endpoint") as client:
        client.publish("model", source)
        assert client.prefetch("model")["bytes"] == 4
        client.rm("model")
        assert client.ls() == []
        with denied():
            snapfs.Client(f"{bucket}-beside").publish("model", source)


def test_a_cache_gets_the_same_rights_through_an_endpoint():
    """MinIO knows no endpoints, so only cache.json is tried on it, by the tests of the cache."""
    for plain, through in zip(statements("cache"), statements("cache-vpc"), strict=True):
        del plain["Condition"]
        keys = {key for tests in through.pop("Condition").values() for key in tests}
        # A request through an endpoint has no aws:SourceIp, and any VPC may use a private address.
        assert (through, keys) == (plain, {"aws:SourceVpce", "aws:VpcSourceIp"})
