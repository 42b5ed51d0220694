"""Which secrets count as snapfs's own, and how they are named when a dump's bytes hold them."""

import json

import pytest

from snapfs import settings
from snapfs.publish import exposure
from snapfs.repository import Repository

SECRET = "hunter2/hunter2+"
KEYS = {"AWS_ACCESS_KEY_ID": "id", "AWS_SECRET_ACCESS_KEY": SECRET}
OWN = {"SNAPFS_AWS_PROFILE": "own"}
STATIC = f"aws_access_key_id = id\naws_secret_access_key = {SECRET}\n"
OTHER = "aws_access_key_id = id\naws_secret_access_key = another-secret\n"
ROLE = "[profile own]\nrole_arn = arn:aws:iam::123456789012:role/worker\n"


@pytest.fixture
def search(tmp_path, home, monkeypatch, caplog):
    """Returns what the warning names for a dump of `data`, or None if there is no warning."""

    def search(data, env, config=""):
        for name, value in env.items():
            monkeypatch.setenv(name, value)
        (home / "aws-config").write_text(config)
        (tmp_path / "pages-1.img").write_bytes(data.encode())
        (tmp_path / "empty.img").touch()
        caplog.clear()
        with Repository.open(settings.load()) as repository:
            exposure.warn_if_exposed(repository, [str(tmp_path)])
        assert "hunter2" not in caplog.text
        return caplog.messages[0].split("(")[1].split(")")[0] if caplog.messages else None

    return search


@pytest.mark.parametrize(
    ("env", "config"),
    [
        (KEYS, ""),
        ({"AWS_SESSION_TOKEN": SECRET}, ""),
        ({"AWS_SECURITY_TOKEN": SECRET}, ""),
        ({"AWS_CONTAINER_AUTHORIZATION_TOKEN": SECRET}, ""),
        ({"AWS_CONTAINER_AUTHORIZATION_TOKEN": SECRET} | OWN, "[profile own]\n"),
        ({"https_proxy": "user:hunter2%2Fhunter2+@127.0.0.1:1"}, ""),
        ({"SNAPFS_STORE": f"https://127.0.0.1:1/store?{SECRET}"}, ""),
        ({}, f"[default]\n{STATIC}"),
        ({"AWS_PROFILE": "work"}, f"[profile work]\n{STATIC}"),
        (OWN, f"[profile own]\n{STATIC}source_profile = own\n"),
        (OWN, f"{ROLE}source_profile = base\n[profile base]\n{STATIC}"),
        (OWN | KEYS, f"{ROLE}credential_source = Environment\n"),
    ],
)
def test_what_opens_the_store_is_named(env, config, search):
    assert search(f"\0PATH=/bin\0MINE={SECRET}\0", env, config) == "MINE"


@pytest.mark.parametrize(
    "env", [KEYS, {"AWS_SESSION_TOKEN": SECRET}, {"AWS_CONTAINER_AUTHORIZATION_TOKEN": SECRET}]
)
def test_beside_a_profile_the_workloads_secrets_are_its_own_affair(env, search):
    assert search(f"\0MINE={SECRET}\0", env | OWN, f"[profile own]\n{OTHER}") is None


def test_keys_from_a_program_and_tokens_from_a_file_count(search, home):
    issued = {"Version": 1, "AccessKeyId": "id", "SecretAccessKey": SECRET}
    (home / "issued").write_text(json.dumps(issued))
    (home / "token").write_text("hunter2.token\n")
    env = {"SNAPFS_STORE": "s3://bucket", "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE": f"{home}/token"}
    config = f"[default]\ncredential_process = cat {home}/issued\n"
    assert search(f"A={SECRET}\0B=hunter2.token\0", env, config) == "A, B"


def test_a_copy_outside_any_variable_is_found_wherever_it_lies(search, monkeypatch):
    monkeypatch.setattr(exposure, "WINDOW", 32)
    for offset in range(40):
        assert search("\0" * offset + SECRET, KEYS) == "a copy of AWS_SECRET_ACCESS_KEY"
    assert search(SECRET[:-1], KEYS) is None


def test_a_short_secret_counts_only_as_a_whole_value(search):
    env = KEYS | {"AWS_SECRET_ACCESS_KEY": "key", "http_proxy": "http://me:pw@127.0.0.1:1"}
    assert search("\0A=keys\0monkey\0 =key\0B=upward\0", env) is None
    assert search("\0A=key\0http_proxy=http://me:pw@127.0.0.1:1\0", env) == "A, http_proxy"
