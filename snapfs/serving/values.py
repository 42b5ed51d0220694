"""Converts JSON to a method's arguments, following their annotations, and its result to JSON."""

import base64
import dataclasses
import datetime
import enum
import inspect
import json
import os
import uuid
from collections.abc import Callable
from contextlib import suppress
from types import NoneType, SimpleNamespace, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

# The annotations that are checked. Each has its name in messages, and the types that it accepts.
KINDS: dict[object, tuple[str, tuple[type, ...]]] = {
    str: ("a string", (str,)),
    int: ("a whole number", (int,)),
    float: ("a number", (int, float)),
    bool: ("true or false", (bool,)),
    list: ("an array", (list,)),
    dict: ("an object", (dict,)),
    NoneType: ("null", (NoneType,)),
}
BYTES = bytes, bytearray


class WrongCallError(Exception):
    """The request doesn't fit the method."""


def signature(method: Callable[..., Any]) -> inspect.Signature:
    """Return a method's signature with its annotations evaluated.

    Each is evaluated separately, since one may fail on a name that exists only for type checkers.
    """
    found = inspect.signature(method)
    scope = getattr(inspect.unwrap(method), "__globals__", {})

    def evaluated(annotation: object) -> object:
        with suppress(Exception):
            return get_type_hints(SimpleNamespace(__annotations__={"it": annotation}), scope)["it"]
        return annotation

    parameters = [p.replace(annotation=evaluated(p.annotation)) for p in found.parameters.values()]
    result = evaluated(found.return_annotation)
    return found.replace(parameters=parameters, return_annotation=result)


def members(annotation: Any) -> tuple[Any, ...]:
    """Return the members of a union, or else the annotation alone."""
    return get_args(annotation) if get_origin(annotation) in (Union, UnionType) else (annotation,)


def fitted(name: str, value: Any, annotation: Any) -> object:
    """Check and convert an argument by its annotation. An unknown annotation accepts any value."""
    kind, parts = get_origin(annotation) or annotation, get_args(annotation)
    if kind is Literal and not any(value == getattr(part, "value", part) for part in parts):
        raise WrongCallError(f"{name} must be one of {', '.join(map(repr, parts))}.")
    if kind in (Union, UnionType):
        errors = []
        for part in parts:
            try:
                return fitted(name, value, part)
            except WrongCallError as error:
                errors.append(error)
        raise errors[0]
    if not isinstance(kind, type):
        return value
    if hasattr(kind, "model_validate") or dataclasses.is_dataclass(kind):
        return _built(name, value, kind)
    words, kinds = KINDS.get(kind, ("", (type(value),)))
    if type(value) not in kinds:
        raise WrongCallError(f"{name} must be {words}, not {json.dumps(value)[:40]}.")
    if kind is list and parts:
        return _items(name, value, parts[0])
    if kind is dict and parts:
        return {key: fitted(f"{name}.{key[:40]}", item, parts[-1]) for key, item in value.items()}
    return value


def to_json(value: object) -> bytes:
    return _ENCODER.encode(value).encode()


def plain(value: Any) -> object:
    """Turn what models usually return into JSON: arrays, tensors, dataclasses, pydantic models."""
    if isinstance(value, BYTES):
        return base64.b64encode(value).decode()
    if hasattr(value, "tolist"):
        return value.tolist()
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json")
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return dataclasses.asdict(value)
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, uuid.UUID | os.PathLike):
        return str(value)
    if isinstance(value, enum.Enum):
        return value.value
    raise TypeError(f"the result holds a {type(value).__name__}, which JSON can't carry")


_ENCODER = json.JSONEncoder(allow_nan=False, default=plain)


def _items(name: str, items: list[Any], annotation: object) -> list[Any]:
    _, kinds = KINDS.get(annotation, ("", ())) if isinstance(annotation, type) else ("", ())
    # Check all items at once, since one call for each number of a large tensor would be slow.
    if set(map(type, items)) <= set(kinds):
        return items
    return [fitted(f"{name}[{index}]", item, annotation) for index, item in enumerate(items)]


def _built(name: str, value: Any, kind: Any) -> object:
    """Build a pydantic model or a dataclass from a JSON value."""
    try:
        if hasattr(kind, "model_validate"):
            return kind.model_validate(value)
        fitted(name, value, dict)
        hints = {}
        with suppress(NameError):
            hints = get_type_hints(kind)
        given = {key: item for key, item in value.items() if item is not getattr(kind, key, ...)}
        return kind(**{k: fitted(f"{name}.{k}", item, hints.get(k)) for k, item in given.items()})
    except WrongCallError:
        raise
    except Exception as error:  # The class's own checks may raise anything.
        cause = str(error)[:500] or type(error).__name__
        raise WrongCallError(f"{name} is no {kind.__name__}: {cause}") from None
