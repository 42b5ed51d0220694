"""Real registries that share their images, and an environment without the user's own logins."""

import json
import os
from contextlib import ExitStack

import pytest

import snapfs
from snapfs.oci.registry import transport
from tests.oci.archives import Layout
from tests.oci.registry.servers import LAYERS, Front, Tokens, serving
from tools import certificates, registry


@pytest.fixture(autouse=True)
def docker_config(home, monkeypatch):
    """The path of this test's config.json, which doesn't exist yet."""
    for name in tuple(os.environ):
        if name.lower().endswith("_proxy") or name.startswith(("XDG_", "SSL_", "REGISTRY_")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("DOCKER_CONFIG", str(home))
    monkeypatch.setattr(transport, "CERTIFICATE_FOLDERS", (str(home / "certs.d"),))
    return home / "config.json"


@pytest.fixture
def configure(docker_config):
    return lambda **sections: docker_config.write_text(json.dumps(sections))


@pytest.fixture
def helper(home, monkeypatch):
    """Install a shell script as docker-credential-NAME."""
    monkeypatch.setenv("PATH", f"{home}:{os.environ['PATH']}")

    def install(name, script):
        (path := home / f"docker-credential-{name}").write_text(f"#!/bin/sh\n{script}\n")
        path.chmod(0o755)

    return install


@pytest.fixture(scope="session")
def issued(tmp_path_factory):
    return certificates.issue(tmp_path_factory.mktemp("registry") / "certificates")


@pytest.fixture(scope="session")
def start_registry(tmp_path_factory):
    storage = tmp_path_factory.mktemp("images")
    with ExitStack() as stack:
        yield lambda **options: stack.enter_context(
            registry.running(tmp_path_factory.mktemp("registry"), storage=storage, **options)
        )


@pytest.fixture(scope="session")
def image(tmp_path_factory):
    return Layout(tmp_path_factory.mktemp("image")).add(*LAYERS, Cmd=["serve"], User="7")


@pytest.fixture(scope="session")
def plain(start_registry, image):
    """A registry that anyone may use. Every registry has `image` as team/app and public/app."""
    server = start_registry()
    for name in ("team/app", "public/app"):
        server.push(f"{image.path}:latest", name)
    return server


@pytest.fixture(scope="session")
def expected(image):
    """The id of `image` when it is published from its layout."""
    return snapfs.Client().publish("expected", rootfs=str(image))["id"]


@pytest.fixture(scope="session")
def with_password(start_registry, plain):
    return start_registry(basic_auth=True)


@pytest.fixture(scope="session")
def with_tls(start_registry, plain, issued):
    return start_registry(basic_auth=True, tls=issued)


@pytest.fixture(scope="session")
def _token_server(issued):
    with serving(Tokens(issued)) as server:
        yield server


@pytest.fixture
def tokens(_token_server, issued):
    _token_server.answer = Tokens(issued)
    return _token_server.answer


@pytest.fixture(scope="session")
def with_tokens(start_registry, plain, _token_server):
    return start_registry(token_auth=_token_server.answer.settings(_token_server.host))


@pytest.fixture
def serve():
    with ExitStack() as stack:
        yield lambda *arguments: stack.enter_context(serving(*arguments))


@pytest.fixture
def front(plain, serve):
    """A server before the plain registry. `front.seen` has its requests."""
    return serve(Front(plain.port))
