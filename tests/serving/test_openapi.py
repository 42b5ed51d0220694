"""GET /openapi.json is valid, and says what the methods take and return."""

import datetime
import enum
from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import dataclass, field, make_dataclass
from typing import Literal, TypedDict

import jsonschema
import numpy
import openapi_spec_validator
import pydantic
import pytest

from snapfs import app

JSON, RAW = "application/json", "application/octet-stream"


class Color(enum.Enum):
    RED = "red"


class Style(pydantic.BaseModel):
    heat: float = pydantic.Field(1, ge=0, alias="temperature")
    color: Color = Color.RED


class Tree(pydantic.BaseModel):
    style: Style
    children: list["Tree"] = []


class Opaque(pydantic.BaseModel, arbitrary_types_allowed=True):
    array: numpy.ndarray


@dataclass
class Prompt:
    """What to answer."""

    text: str
    before: "Prompt | None" = None
    count: int = None
    tags: list[str] = field(default_factory=list)


class Score(TypedDict):
    span: tuple[int, float]
    day: datetime.date


Namesake = make_dataclass("Prompt", [("number", int)])


class Model:
    """A model of everything."""

    @app.method
    def ask(self, prompt: Prompt, mode: Literal["a", "b"] = "a", tree: Tree | None = None) -> Tree:
        """Answer a prompt.

        It takes a while.

        Args:
            mode: How to answer.

        Returns:
            The tree again.
        """
        return tree

    @app.method
    def score(self, other: Namesake, **more) -> dict[str, Score]:
        return {"a": {"span": (1, 0.5), "day": datetime.date(2000, 1, 1)}}

    @app.method
    def resize(self, image: bytes, width: int, style: Style | None = None) -> bytes | None:
        """:param width: In pixels."""

    @app.method
    def words(self) -> Iterator[str]:
        return iter(["a"])

    @app.method
    async def speak(self) -> AsyncIterator[bytes]:
        yield b"a"

    @app.method
    def bare(self, anything):
        yield anything

    @app.method
    def odd(
        self,
        a: "Unknown",  # noqa: F821
        b: Opaque,
        c: Callable[[int], int],
        d: float = float("inf"),
        e: int = "wrong",
        f: Color = "green",
        g: [int] = (),
        h: datetime.date = 0,
    ) -> numpy.ndarray:
        """Args:
        :param
        """


@pytest.fixture(scope="module")
def document(shared):
    status, document = shared.json("openapi.json", method="GET")
    assert status == 200
    return document


def fits(document, part, value):
    schema = part["content"][JSON]["schema"] | {"components": document["components"]}
    return jsonschema.Draft202012Validator(schema).is_valid(value)


def test_the_document_is_valid_and_has_the_docstrings(document):
    openapi_spec_validator.OpenAPIV31SpecValidator(document).validate()
    assert document["info"]["description"] == "A model of everything."
    ask = document["paths"]["/ask"]["post"]
    assert (ask["summary"], ask["description"]) == ("Answer a prompt.", "It takes a while.")
    assert ask["responses"]["200"]["description"].startswith("The tree again.")
    assert ask["requestBody"]["content"][JSON]["schema"]["properties"]["mode"] == {
        "type": "string",
        "enum": ["a", "b"],
        "default": "a",
        "description": "How to answer.",
    }
    assert document["components"]["schemas"]["Prompt"]["description"] == "What to answer."


TREE = {"style": {"temperature": 2}, "children": [{"style": {"color": "red"}}]}


@pytest.mark.parametrize(
    ("name", "body", "status"),
    [
        ("ask", {"prompt": {"text": "", "before": {"text": "", "count": None}}, "tree": TREE}, 200),
        ("ask", {"prompt": {"text": "", "before": {}}}, 400),
        ("ask", {"prompt": {"text": ""}, "mode": "c"}, 400),
        ("ask", {"prompt": {"text": ""}, "typo": 1}, 400),
        ("ask", {"prompt": {"text": ""}, "tree": {"style": {"temperature": -1}}}, 400),
        ("ask", {}, 400),
        ("score", {"other": {"number": 1}, "more": 1, "extra": 2}, 200),
        ("score", {"other": {"text": ""}}, 400),
        ("words", {}, 200),
        ("speak", {}, 200),
        ("bare", {"anything": [{}]}, 200),
    ],
)
def test_the_schemas_agree_with_the_server(shared, document, name, body, status):
    operation = document["paths"][f"/{name}"]["post"]
    got, answer = shared.json(name, body)
    assert got == status and fits(document, operation["requestBody"], body) == (status == 200)
    errors = document["components"]["responses"]
    assert fits(document, operation["responses"]["200"] if got == 200 else errors["400"], answer)


def test_a_result_has_the_field_names_that_are_sent(document):
    result = document["paths"]["/ask"]["post"]["responses"]["200"]
    assert fits(document, result, {"style": {"heat": 1}})
    assert not fits(document, result, {"style": {"heat": "hot"}})


def test_bytes_and_streams_have_their_media_types(document):
    def results(name):
        return document["paths"][f"/{name}"]["post"]["responses"]["200"]["content"]

    streams = {JSON, "text/event-stream", "application/x-ndjson"}
    assert results("words").keys() == results("bare").keys() == streams
    assert results("words")["text/event-stream"]["schema"] == {"type": "string"}
    assert results("speak").keys() == {*streams, RAW}
    resize = document["paths"]["/resize"]["post"]
    assert results("resize").keys() == {JSON, RAW}
    assert resize["requestBody"]["content"].keys() == {RAW}
    width, style = resize["parameters"]
    assert width["description"].startswith("In pixels.") and width["schema"] == {"type": "integer"}
    assert JSON in style["content"]


def test_fetching_the_document_does_not_end_the_recording_of_the_working_set(host):
    hosted = host(Model)
    hosted.json("openapi.json", method="GET")
    hosted.json("words")
    hosted.stop()
    hosted.loop_thread.join()
    assert hosted.server.served == 1
