"""The S3 server that tests and benchmarks share."""


def test_a_bucket_is_removed_even_if_an_object_arrives_after_it_was_emptied(minio, monkeypatch):
    url, late, delete = minio.bucket(), ["first", "second"], minio.client.delete_bucket

    def delete_after_a_write(**bucket):
        if late:
            minio.client.put_object(Key=late.pop(), **bucket)
        delete(**bucket)

    monkeypatch.setattr(minio.client, "delete_bucket", delete_after_a_write)
    minio.remove(url)
    assert not late
    assert url.split("/")[2] not in [b["Name"] for b in minio.client.list_buckets()["Buckets"]]
