"""What the clients of a served class write: bodies, query strings and headers."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from snapfs.serving import media
from snapfs.serving.arguments import Parameters
from snapfs.serving.values import WrongCallError
from tools.fuzzing import Target
from tools.fuzzing.stored import CUT


@dataclass
class _Part:
    data: bytes
    next: "_Part | None" = None


def _text(text: str, count: int = 1, scale: float | None = None, *, names: list[str] = ()): ...


def _image(
    image: bytes,
    top=5,
    flip: bool = False,
    sizes: list[int] | None = None,
    mode: Literal["fast", 2] = 2,
    part: _Part | None = None,
    masks: Mapping[str, tuple[int, bytes]] | None = None,
): ...


TEXT, IMAGE = Parameters("text", _text), Parameters("image", _image)


def body_with_bytes(data):
    content_type, _, body = data.partition(CUT)
    image = IMAGE.parse(body, content_type, b"")["image"]
    assert image == body or not isinstance(image, bytes)


def query(data):
    assert IMAGE.parse(b"\xff", b"image/png", data)["image"] == b"\xff"


def accept(data):
    if chosen := media.stream_type(data):
        assert chosen.partition("/")[2].encode() in data.lower(), "a wildcard asks for no stream"


TARGETS = {
    "method-call": Target(
        lambda data: TEXT.parse(data, b"", b""),
        (WrongCallError,),
        [b'{"text": "a", "count": 2, "scale": 1e3, "names": []}'],
    ),
    "method-bytes": Target(
        body_with_bytes,
        (WrongCallError,),
        [
            b"application/json; charset=utf-8" + CUT + b'{"image": "_w==", "part": {"data": ""}}',
            b"text/plain" + CUT + b'{"image": "aGk", "masks": {"a": [1, "aGk="]}}',
            CUT + b"\x89PNG",
        ],
    ),
    "method-query": Target(
        query,
        (WrongCallError,),
        [b'top=3&flip=True&sizes=1&sizes=2&mode=fast&part={"data":"aGk%3D"}'],
    ),
    "accept": Target(
        accept, (), [b'application/json;q=0.5, text/event-stream; a="b;c", application/jsonl, */*']
    ),
}
