"""Describes annotations in JSON Schema. One that is unknown allows any value."""

import dataclasses
import datetime
import enum
import inspect
import json
import os
import re
import uuid
from collections.abc import Iterable, Mapping
from contextlib import suppress
from itertools import count
from types import NoneType
from typing import Any, Literal, get_args, get_origin, get_type_hints, is_typeddict

from snapfs.serving import values

Schema = dict[str, Any]
# These are pydantic's words for an argument and for a result.
Mode = Literal["validation", "serialization"]

PREFIX = "#/components/schemas/"
# A class comes before those that it derives from.
SIMPLE: list[tuple[Any, Schema]] = [
    (NoneType, {"type": "null"}),
    (bool, {"type": "boolean"}),
    (int, {"type": "integer"}),
    (float, {"type": "number"}),
    (str, {"type": "string"}),
    (os.PathLike, {"type": "string"}),
    (datetime.datetime, {"type": "string", "format": "date-time"}),
    (datetime.date, {"type": "string", "format": "date"}),
    (datetime.time, {"type": "string", "format": "time"}),
    (uuid.UUID, {"type": "string", "format": "uuid"}),
]


class Schemas:
    """Collects the schemas of classes in `named`, and refers to them there."""

    def __init__(self) -> None:
        self.named: dict[str, Schema] = {}
        self._names: dict[tuple[type, Mode], str] = {}

    def of(self, annotation: Any, mode: Mode) -> Schema:
        try:
            return self._of(annotation, mode)
        except Exception:  # A class that can't be described must not keep the server from starting.
            return {}

    def field(self, annotation: Any, default: object, mode: Mode) -> Schema:
        """Describe a parameter or a field, with its default if that is a valid plain value."""
        schema = self.of(annotation, mode)
        if default is None and schema and NoneType not in values.members(annotation):
            return {"anyOf": [schema, {"type": "null"}]}
        if type(default) in (str, int, float, bool):
            with suppress(ValueError, values.WrongCallError):
                values.fitted("default", default, annotation)
                return schema | {"default": json.loads(values.to_json(default))}
        return schema

    def _of(self, annotation: Any, mode: Mode) -> Schema:
        kind, parts = get_origin(annotation) or annotation, get_args(annotation)
        if len(members := values.members(annotation)) > 1:
            return {"anyOf": [self.of(member, mode) for member in members]}
        if kind is Literal:
            return _choice(parts)
        if not isinstance(kind, type):
            return {}
        if issubclass(kind, enum.Enum):
            return _choice(kind)
        if hasattr(kind, "model_json_schema"):
            return self._model(kind, mode)
        if dataclasses.is_dataclass(kind) or is_typeddict(kind):
            return self._record(kind, mode)
        if issubclass(kind, values.BYTES):  # An argument in JSON is passed on as it is.
            return {"type": "string", "contentEncoding": "base64"} if mode != "validation" else {}
        for base, schema in SIMPLE:
            if issubclass(kind, base):
                return dict(schema)
        if issubclass(kind, Mapping):
            value = self.of(parts[-1], mode) if parts else {}
            return {"type": "object", "additionalProperties": value}
        if kind is tuple and parts and ... not in parts:
            items, size = [self.of(part, mode) for part in parts], len(parts)
            return {"type": "array", "prefixItems": items, "minItems": size, "maxItems": size}
        if issubclass(kind, Iterable) and not hasattr(kind, "tolist"):
            return {"type": "array", "items": self.of(parts[0], mode) if parts else {}}
        return {}  # This includes arrays and tensors, which may have any number of dimensions.

    def _record(self, kind: Any, mode: Mode) -> Schema:
        if (kind, mode) not in self._names:
            # The name is taken first, since a field may refer to its own class.
            name = self._names[kind, mode] = self._free_name(kind)
            schema = self.named[name] = {"type": "object", "title": kind.__name__}
            hints = {}
            with suppress(NameError):
                hints = get_type_hints(kind)
            if is_typeddict(kind):
                properties = {key: self.of(hints.get(key), mode) for key in kind.__annotations__}
                required = sorted(kind.__required_keys__)
            else:
                fields = [f for f in dataclasses.fields(kind) if f.init or mode == "serialization"]
                properties = {
                    f.name: self.field(hints.get(f.name), f.default, mode) for f in fields
                }
                missing = dataclasses.MISSING
                required = [f.name for f in fields if f.default is f.default_factory is missing]
            schema.update(properties=properties, required=required)
            # A dataclass without a docstring gets its signature as one.
            if kind.__doc__ and not kind.__doc__.startswith(f"{kind.__name__}("):
                schema["description"] = inspect.cleandoc(kind.__doc__)
        return {"$ref": PREFIX + self._names[kind, mode]}

    def _model(self, kind: Any, mode: Mode) -> Schema:
        """Take a pydantic model's own schema, with those of the classes that it refers to."""
        if (kind, mode) not in self._names:
            name, found = _model_schemas(kind, mode, "")
            if any(self.named.get(key, schema) != schema for key, schema in found.items()):
                group = self._free_name(kind)
                name, found = _model_schemas(kind, mode, f"{group}.")
            self.named |= found
            self._names[kind, mode] = name
        return {"$ref": PREFIX + self._names[kind, mode]}

    def _free_name(self, kind: type) -> str:
        taken = {name.partition(".")[0] for name in self.named}
        names = (f"{_name(kind)}{number if number > 1 else ''}" for number in count(1))
        return next(name for name in names if name not in taken)


def _model_schemas(kind: Any, mode: Mode, group: str) -> tuple[str, dict[str, Schema]]:
    """Return the name of a model's schema, and all schemas. Each name starts with `group`."""
    by_alias = mode == "validation" or bool(kind.model_config.get("serialize_by_alias"))
    template = f"{PREFIX}{group}{{model}}"
    own = kind.model_json_schema(by_alias=by_alias, ref_template=template, mode=mode)
    own = json.loads(values.to_json(own))  # This raises for a default such as infinity.
    found = {group + key: schema for key, schema in own.pop("$defs", {}).items()}
    if own.keys() == {"$ref"}:  # A model that refers to itself is among its own definitions.
        return own["$ref"].removeprefix(PREFIX), found
    name = group + _name(kind)
    while name in found:
        name += "_"
    return name, found | {name: own}


def _name(kind: type) -> str:
    return re.sub(r"[^A-Za-z0-9_-]", "_", kind.__name__)


def _choice(options: Iterable[object]) -> Schema:
    plain = json.loads(values.to_json(list(options)))
    kinds = set(map(type, plain))
    # Generators of clients need the type beside the values.
    shared = next((schema for base, schema in SIMPLE if kinds == {base}), {})
    return shared | {"enum": plain}
