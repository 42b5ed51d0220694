"""Bytes go in and out: as a raw body, and out as base64 inside JSON."""

from dataclasses import dataclass
from typing import Literal

import pydantic
import pytest

from snapfs import app

FORM, RAW = "application/x-www-form-urlencoded", "application/octet-stream"


@dataclass
class Clip:
    data: str


class Upload(pydantic.BaseModel, val_json_bytes="base64", ser_json_bytes="base64"):
    data: bytes


class Model:
    @app.method
    def echo(self, data: bytes):
        return data

    @app.method
    def options(
        self,
        image: bytes | None = None,
        name: str = "",
        top=5,
        flip: bool = False,
        sizes: list[float] | None = None,
        mode: Literal["1", 2] = 2,
        clip: Clip | None = None,
    ):
        return [image, name, top, flip, sizes, mode, clip]

    @app.method
    def upload(self, upload: Upload):
        return [list(upload.data), upload]

    @app.method
    def text(self, text: str):
        return text


@pytest.mark.parametrize(
    ("content_type", "body", "data"),
    [
        ("image/png", b"\x89PNG\0", b"\x89PNG\0"),
        (RAW, b'{"data": "aGk="}', b'{"data": "aGk="}'),
        (RAW, b"", b""),
        ("application/x-ndjson", b"{}\n{}\n", b"{}\n{}\n"),
        (FORM, b"a=b", b"a=b"),
        (FORM, b"{\xff", b"{\xff"),
        (None, b"\xff", b"\xff"),
    ],
)
def test_a_body_is_raw_unless_it_is_json(shared, content_type, body, data):
    headers = {"content_type": content_type} if content_type else {}
    got = shared.open("echo", body, accept="application/json", **headers)
    assert (got.status, got.headers["content-type"], got.read()) == (200, RAW, data)


def test_the_query_has_the_other_arguments_of_a_raw_body(shared):
    query = 'name=12+%C3%A9&top=3&flip=True&sizes=1&sizes=5e0&mode=1&clip={"data":"AA"}'
    expected = ["/w==", "12 é", 3, True, [1, 5], "1", {"data": "AA"}]
    assert shared.json(f"options?{query}", b"\xff") == (200, expected)
    assert shared.json("options?top=3")[1][:3] == [None, "", 5]


@pytest.mark.parametrize("content_type", [FORM, "text/plain;charset=UTF-8", "Application/JSON"])
def test_a_string_in_json_stays_a_string_for_methods_that_decode_it(shared, content_type):
    assert shared.json("echo", b' {"data": "aGk="}', content_type=content_type) == (200, "aGk=")


def test_a_pydantic_model_decodes_its_own_bytes(shared):
    upload = {"data": "AAE="}
    assert shared.json("upload", {"upload": upload}) == (200, [[0, 1], upload])


@pytest.mark.parametrize("content_type", [FORM, RAW, "multipart/form-data", "nonsense"])
def test_a_method_without_bytes_reads_json_whatever_the_type_and_query(shared, content_type):
    assert shared.json("text?text=b&%ff", {"text": "a"}, content_type=content_type) == (200, "a")


@pytest.mark.parametrize(
    ("path", "content_type", "body", "cause"),
    [
        ("echo", FORM, b'{"data": ', f"give Content-Type: {RAW}"),
        ("echo", FORM, b"", "missing a required argument: 'data'"),
        ("echo", "multipart/form-data; boundary=a", b"--a", "multipart form"),
        ("echo?data=aGk", RAW, b"a", "Remove it from the query"),
        ("echo?typo=1", RAW, b"a", "'typo'"),
        ("options?flip=yes", RAW, b"a", 'flip must be true or false, not "yes"'),
        ("options?name=a&name=b", RAW, b"a", "only once"),
        ("options?name=%ff", RAW, b"a", "UTF-8"),
    ],
)
def test_a_wrong_call_names_its_cause(shared, path, content_type, body, cause):
    status, answer = shared.json(path, body, content_type=content_type)
    assert status == 400 and cause in answer["error"], answer
