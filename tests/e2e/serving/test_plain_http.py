"""Each command warns once of an unpinned ref that comes from a remote S3 endpoint without TLS."""

WARNING = "plain HTTP can't prove what nap:latest names on store.invalid"
NAP = "--ready=exec:true", "--detach", "--", "sleep", "999"


def test_each_command_warns_once_unless_the_ref_is_pinned(bucket, minio, cli, home):
    def warnings(*words, **more):
        stderr = cli(*words, env=remote | more).stderr
        assert stderr.count("plain HTTP") == stderr.count(WARNING)
        return stderr.count(WARNING)

    # The name is never resolved: MinIO, on loopback, is also the proxy for every request.
    remote = dict.fromkeys(("http_proxy", "https_proxy"), minio.endpoint)
    remote |= {"AWS_ENDPOINT_URL": "http://store.invalid", "no_proxy": "127.0.0.1"}
    assert warnings("run", "nap", *NAP, AWS_ENDPOINT_URL=minio.endpoint) == 0
    pinned = f"nap@{cli.json('inspect', 'nap')['id']}"
    assert warnings("restore", "nap", "--detach") == warnings("run", "nap", *NAP) == 1
    assert warnings("restore", pinned, "--detach") == warnings("run", pinned, *NAP) == 0

    (home / "aws-config").write_text("[default]\nendpoint_url = http://store.invalid\n")
    assert warnings("restore", "nap", "--detach", AWS_ENDPOINT_URL="") == 1
