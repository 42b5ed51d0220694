"""Describes a class's methods in an OpenAPI 3.1 document, from their signatures and docstrings."""

import inspect
from collections import abc
from collections.abc import Callable, Mapping
from typing import Any, get_args, get_origin

import docstring_parser
from docstring_parser.common import Docstring

from snapfs.serving import media, values
from snapfs.serving.arguments import Parameters, list_item, query_annotation
from snapfs.serving.asgi import HEALTH
from snapfs.serving.schemas import Schema, Schemas

ITERATORS = abc.Iterator, abc.Generator, abc.AsyncIterator, abc.AsyncGenerator, abc.AsyncIterable
ERRORS = {
    "400": "The arguments don't fit the method.",
    "413": "The body is too large.",
    "500": "The method raised an exception.",
}
ERROR = {"type": "object", "properties": {"error": {"type": "string"}}, "required": ["error"]}
BINARY = {"schema": {"type": "string", "format": "binary"}}
STREAM = (
    "An array of the items, unless Accept asks for a stream. "
    "The schema of a stream is that of each line, or of each event's data."
)


def document(kind: type, methods: Mapping[str, Callable[..., Any]]) -> bytes:
    schemas = Schemas()
    paths = {f"/{name}": {"post": _operation(name, it, schemas)} for name, it in methods.items()}
    health = {"operationId": "get-health", "responses": {"200": {"description": "It is up."}}}
    paths.setdefault(HEALTH, {})["get"] = health
    errors = {
        status: {"description": text, "content": {media.JSON: {"schema": ERROR}}}
        for status, text in ERRORS.items()
    }
    info = {"title": kind.__name__, "version": "1", **_described(inspect.getdoc(kind))}
    components = {"schemas": schemas.named, "responses": errors}
    return values.to_json(
        {"openapi": "3.1.0", "info": info, "paths": paths, "components": components}
    )


def _operation(name: str, method: Callable[..., Any], schemas: Schemas) -> Schema:
    parameters, docstring = Parameters(name, method), _docstring(method)
    notes = {param.arg_name: _described(param.description) for param in docstring.params}
    operation: Schema = {"operationId": name, **_described(docstring.long_description)}
    if docstring.short_description:
        operation["summary"] = docstring.short_description
    arguments = _arguments(parameters, notes, schemas)
    content: Schema = {media.JSON: {"schema": arguments}}
    if parameters.raw:
        # JSON can't carry the bytes, so it is offered only if they may be left out.
        required = arguments["required"] if parameters.raw in arguments["required"] else []
        content = {media.RAW: BINARY} | ({} if required else content)
        operation["parameters"] = [
            _query_parameter(parameter, notes.get(key, {}), schemas) | {"required": key in required}
            for key, parameter in parameters.named.items()
            if key != parameters.raw
        ]
    operation["requestBody"] = {"required": bool(arguments["required"]), "content": content}
    result = _result(method, parameters.signature.return_annotation, schemas)
    if docstring.returns and docstring.returns.description:
        result["description"] = f"{docstring.returns.description}\n\n{result['description']}"
    errors = {status: {"$ref": f"#/components/responses/{status}"} for status in ERRORS}
    return operation | {"responses": {"200": result, **errors}}


def _arguments(parameters: Parameters, notes: dict[str, Schema], schemas: Schemas) -> Schema:
    named = parameters.named
    return {
        "type": "object",
        "properties": {
            key: schemas.field(each.annotation, each.default, "validation") | notes.get(key, {})
            for key, each in named.items()
        },
        "required": [key for key, each in named.items() if each.default is each.empty],
        "additionalProperties": parameters.takes_others,
    }


def _query_parameter(parameter: inspect.Parameter, note: Schema, schemas: Schemas) -> Schema:
    """Describe a parameter for a call with a raw body."""
    annotation = query_annotation(parameter)
    schema = schemas.field(annotation, parameter.default, "validation")
    text = f"{note.get('description', '')} The query is read only with a raw body.".strip()
    is_json = list_item(annotation) is None and any(
        "$ref" in option or option.get("type") in ("object", "array")
        for option in (schemas.of(member, "validation") for member in values.members(annotation))
    )
    form = {"content": {media.JSON: {"schema": schema}}} if is_json else {"schema": schema}
    return {"name": parameter.name, "in": "query", "description": text, **form}


def _result(method: Callable[..., Any], annotation: Any, schemas: Schemas) -> Schema:
    content: Schema = {}
    if (get_origin(annotation) or annotation) in ITERATORS or _is_generator(method):
        item = (*get_args(annotation), Any)[0]
        schema = schemas.of(item, "serialization")
        content[media.JSON] = {"schema": {"type": "array", "items": schema}}
        content[media.EVENTS] = content[media.NDJSON] = {"schema": schema}
        if item in values.BYTES:
            content[media.RAW] = BINARY
        return {"description": STREAM, "content": content}
    members = values.members(annotation)
    if others := [schemas.of(it, "serialization") for it in members if it not in values.BYTES]:
        content[media.JSON] = {"schema": others[0] if len(others) == 1 else {"anyOf": others}}
    if len(others) < len(members):
        content[media.RAW] = BINARY
    return {"description": "The method's result.", "content": content}


def _is_generator(method: Callable[..., Any]) -> bool:
    return any(
        inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function)
        for function in (method, inspect.unwrap(method))
    )


def _docstring(method: Callable[..., Any]) -> Docstring:
    text = inspect.getdoc(method) or ""
    try:
        return docstring_parser.parse(text)
    except Exception:  # No docstring may keep the server from starting, whatever the parser raises.
        whole = Docstring()
        whole.long_description = text
        return whole


def _described(text: str | None) -> Schema:
    return {"description": text} if text else {}
