"""A node with only the rights of node.json stores, restores and replaces a pod's snapshot."""

from contextlib import closing
from pathlib import Path

import boto3
import pytest

from tests.node.wrapped import Pods, ask, environment, load_image
from tools.nodes.node import until

POLICY = Path(__file__).parents[2] / "tools/deploy/policies/node.json"
# Every start has this data, so a new snapshot would reuse damaged chunks that are not marked.
SETUP = "import random; data = random.Random(1).randbytes(8 << 20)"
DIGEST = "__import__('zlib').crc32(data)"


@pytest.mark.minio
def test_a_damaged_snapshot_is_replaced(new_containerd, minio, bucket, tmp_path):
    _, _, name, prefix = bucket.split("/")
    policy = POLICY.read_text().replace("BUCKET", name).replace("PREFIX", prefix)
    with closing(boto3.Session().client("sts")) as sts:
        role = {"RoleArn": "arn:minio:iam:::role/unused", "RoleSessionName": "node"}
        keys = sts.assume_role(**role, Policy=policy)["Credentials"]
    env = environment(bucket) | minio.environment() | {"SNAPFS_CACHE_SIZE": "0"}
    env["AWS_ACCESS_KEY_ID"], env["AWS_SESSION_TOKEN"] = keys["AccessKeyId"], keys["SessionToken"]
    env["AWS_SECRET_ACCESS_KEY"] = keys["SecretAccessKey"]
    containerd = new_containerd(env=env)
    containerd.node.reach(minio.port)

    with Pods(containerd, load_image(containerd, tmp_path)) as pods:
        right = ask(pods.first(SETUP), DIGEST)
        for item in minio.client.list_objects_v2(Bucket=name, Prefix=f"{prefix}/packs/")[
            "Contents"
        ]:
            where = {"Bucket": name, "Key": item["Key"]}
            data = bytearray(minio.client.get_object(**where)["Body"].read())
            for at in range(64, len(data) * 9 // 10, 1024):  # Its list of contents stays whole.
                data[at] ^= 1
            minio.client.put_object(**where, Body=bytes(data))

        replacement = pods.first(SETUP)
        assert "damaged" in replacement.logs() and pods.counted("cold", "damaged") == 1
        restored = pods.restored(SETUP)
        assert ask(restored, f"[BORN, {DIGEST}]") == [ask(replacement, "BORN"), right]
        until(lambda: pods.counted("restored") == 1)
