"""What the clients of a served class write."""

import inspect

from snapfs.serving import methods
from tools.fuzzing import Target


def _method(text: str, count: int = 1, scale: float | None = None, *, names: list[str] = ()): ...


TARGETS = {
    "method-call": Target(
        lambda data: methods._arguments(data, "f", inspect.signature(_method)),
        (methods.WrongCallError,),
        [b'{"text": "a", "count": 2, "scale": 1e3, "names": []}'],
    ),
}
