"""Names of images and challenges, parsed without any request."""

import pytest

from snapfs.errors import UsageError
from snapfs.oci import RootfsSource
from snapfs.oci.registry.auth import parse_challenges
from snapfs.oci.registry.reference import parse
from snapfs.settings import load

DIGEST = "sha256:" + "ab" * 32


@pytest.mark.parametrize(
    ("given", "full"),
    {
        "redis": "docker.io/library/redis:latest",
        "python:3.11-slim": "docker.io/library/python:3.11-slim",
        "vllm/vllm-openai:V1": "docker.io/vllm/vllm-openai:V1",
        "docker.io/redis": "docker.io/library/redis:latest",
        "index.docker.io/redis:7": "docker.io/library/redis:7",
        f"redis:7@{DIGEST}": f"docker.io/library/redis@{DIGEST}",
        "GHCR.io/a/b__c/d--e": "ghcr.io/a/b__c/d--e:latest",
        "localhost/app": "localhost/app:latest",
        "registry:5000/app:5000": "registry:5000/app:5000",
        "[::1]:5000/app": "[::1]:5000/app:latest",
    }.items(),
)
def test_a_name_is_completed_as_docker_does(given, full):
    assert str(parse(f"docker://{given}")) == f"docker://{full}"


def test_the_scheme_may_be_in_any_case():
    assert RootfsSource("Docker://redis", load()).remote == parse("docker://redis")


def test_docker_hub_has_another_host_for_requests():
    assert parse("docker://redis").server == "registry-1.docker.io"
    assert parse("docker://quay.io/a/b").server == "quay.io"


@pytest.mark.parametrize(
    ("given", "cause"),
    {
        "": "NAME is",
        "ghcr.io/Team/app": "lower-case",
        "ghcr.io/a/../b": "NAME is",
        "ghcr.io/a?b=c": "NAME is",
        "ghcr.io/" + "a" * 256: "NAME is",
        "ghcr.io/a:": "TAG is",
        "ghcr.io/a:v1\n": "TAG is",
        "ghcr.io/a@sha256:abc": "64 hex digits",
        "ghcr.io:99999/a": "host or port",
        "a..b/c": "host or port",
        "[:]/c": "host or port",
        "localhost:5000": "only a host",
        "ghcr.io/": "only a host",
        "https://ghcr.io/a": "second scheme",
        "me:hunter2@ghcr.io/a": "docker login",
        "me:hunter2/x@y@ghcr.io/a": "docker login",
    }.items(),
)
def test_a_malformed_name_is_refused_with_its_cause(given, cause):
    with pytest.raises(UsageError, match=cause) as raised:
        parse(f"docker://{given}")
    assert "docker://HOST/NAME" in str(raised.value) and "hunter2" not in str(raised.value)


def test_challenges_keep_their_own_parameters():
    header = (
        r'Basic realm="a \"b\"", BEARER Realm="https://x/?a=b", service=s,scope="r:n:pull,push"'
    )
    assert parse_challenges(header) == {
        "basic": {"realm": 'a "b"'},
        "bearer": {"realm": "https://x/?a=b", "service": "s", "scope": "r:n:pull,push"},
    }
