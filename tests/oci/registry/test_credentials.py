"""Finding a registry's credentials in the files and helpers of Docker and podman."""

import base64
import json

import pytest

from snapfs.errors import UsageError
from snapfs.oci.registry import credentials
from snapfs.oci.registry.reference import parse


def auth(user, password="hunter2"):
    return {"auth": base64.b64encode(f"{user}:{password}".encode()).decode()}


def login(name="ghcr.io/team/app"):
    return credentials.find_login(parse(f"docker://{name}"))


@pytest.mark.parametrize(
    ("key", "name", "matches"),
    [
        ("https://index.docker.io/v1/", "redis", True),
        ("docker.io", "team/app", True),
        ("https://GHCR.io/v2/", "ghcr.io/a", True),
        ("ghcr.io/team", "ghcr.io/team/app", True),
        ("ghcr.io/team", "ghcr.io/team2/app", False),
        ("ghcr.io", "ghcr.io:5000/a", False),
        ("ghcr.io", "ghcr.io.example/a", False),
        ("https://index.docker.io/v1/", "ghcr.io/a", False),
    ],
)
def test_an_entry_is_for_its_own_registry_only(key, name, matches, configure):
    configure(auths={key: auth("me")})
    assert bool(login(name)) == matches


def test_the_most_specific_entry_of_the_first_file_wins(configure, home, monkeypatch):
    (podman := home / "containers/auth.json").parent.mkdir()
    podman.write_text(json.dumps({"auths": {"ghcr.io": auth("podman"), "quay.io": auth("q")}}))
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(home))
    configure(auths={"ghcr.io/team": auth("team", "a:b"), "ghcr.io": auth("all"), "quay.io": {}})
    assert (login().user, login().password) == ("team", "a:b") and "a:b" not in repr(login())
    assert (login("ghcr.io/other").user, login("quay.io/a").user) == ("all", "q")
    monkeypatch.setenv("REGISTRY_AUTH_FILE", str(podman))
    assert login().user == "podman"


def test_a_hosts_helper_comes_before_the_store_and_the_file(configure, helper):
    helper("own", """printf '{"Username": "%s", "Secret": "%s"}' "$1" "$(cat)" """)
    helper("store", "echo credentials not found in native keychain; exit 1")
    helpers = {"ghcr.io": "own", "docker.io": "own"}
    configure(credHelpers=helpers, credsStore="store", auths={"quay.io": auth("file")})
    assert (login().user, login().password) == ("get", "ghcr.io")
    assert login("redis").password == "https://index.docker.io/v1/"
    assert login("quay.io/a").user == "file" and login("gcr.io/a") is None


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        (None, "can't be run: No such file"),
        ("echo hunter2; echo hunter2 >&2; exit 3", "failed with status 3"),
        ("echo hunter2", "printed no Username"),
        ("exec sleep 100", "gave no answer"),
    ],
)
def test_a_helpers_failure_is_named_without_its_output(
    script, cause, configure, helper, monkeypatch
):
    if script:
        helper("snapfs-test", script)
    if "answer" in cause:
        monkeypatch.setattr(credentials, "HELPER_SECONDS", 0.05)
    configure(credsStore="snapfs-test")
    with pytest.raises(credentials.HelperError, match=cause) as raised:
        login()
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_from_windows_or_from_echo_is_read(encoding, docker_config):
    text = json.dumps({"auths": {"ghcr.io": auth("me", "hünter2\n")}}, indent=2)
    docker_config.write_text(text, encoding, newline="\r\n")
    assert login().password == "hünter2"


def test_keys_may_be_in_any_case_as_for_docker(configure, helper):
    helper("own", """echo '{"username": "helped", "secret": "s"}'""")
    configure(Auths={"ghcr.io": {"Username": "Me", "Password": "P"}}, credhelpers={"a.io": "own"})
    assert (login().user, login().password, login("a.io/a").user) == ("Me", "P", "helped")


@pytest.mark.parametrize(
    ("text", "cause"),
    {
        '{"auths": {"ghcr.io": {"password": "hunter2",}}}': "line 1, column 4",
        '["hunter2"]': "not a JSON object",
        '{"auths": ["hunter2"]}': '"auths" is not an object',
        '{"auths": {"ghcr.io": "hunter2"}}': "not an object of strings",
        '{"auths": {"ghcr.io": {"auth": "me:hunter2"}}}': "USER:PASSWORD in base64",
        '{"credsStore": "../hunter2"}': "not the name of a program",
    }.items(),
)
def test_a_broken_file_is_named_without_its_values(text, cause, docker_config):
    docker_config.write_text(text)
    with pytest.raises(UsageError, match=f"{docker_config}: .*{cause}") as raised:
        login()
    assert "hunter2" not in str(raised.value)
