import json
import os

import pytest

from snapfs.telemetry import logs


@pytest.mark.parametrize(
    "text",
    [
        "https://user:hunter22@example.org/store",
        "https://example.org/packs/1?X-Amz-Signature=hunter22&X-Amz-Date=1",
        "{'Authorization': b'AWS4-HMAC-SHA256 Credential=hunter22'}",
        "x-amz-security-token: hunter22",
        "the key from-the-environment-hunter22 is wrong",
    ],
)
def test_credentials_are_taken_out(text, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "from-the-environment-hunter22")
    assert "hunter22" not in logs.redact(text)


def test_ordinary_text_stays():
    text = "there is no ref model@ab12 in s3://bucket/prefix or http://cache:8080/store."
    assert logs.redact(text) == text


def test_a_debug_log_of_a_failing_store_is_json_and_holds_no_credential(cli, link):
    link.inject("error", 1)
    link.inject("deny", None)
    lines = cli.fails("ls", "--log-level=debug", "--log-format=json").splitlines()
    records = [json.loads(line) for line in lines]
    assert [record["level"] for record in (records[0], records[-1])] == ["debug", "error"]
    assert records[0].keys() == {"time", "level", "logger", "pid", "message"}
    assert os.environ["AWS_ACCESS_KEY_ID"] not in "".join(lines)


def test_a_signed_store_url_is_not_repeated(cli, link):
    url = f"{link.endpoint.replace('//', '//user:hunter22@')}/store?signature=hunter22"
    assert "hunter22" not in cli.fails("inspect", "x", "--store", url, "--log-level=debug")
