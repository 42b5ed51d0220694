"""Turns a request into a method's arguments.

They come as a JSON object, or as a raw body for a `bytes` parameter with the others in the query.
"""

import inspect
import json
import re
from collections.abc import Callable
from typing import Any, Literal, get_args, get_origin
from urllib.parse import parse_qs

from snapfs.serving import media, values
from snapfs.serving.values import WrongCallError

# What curl, urllib, requests and fetch send if they are given no type. It says nothing of the body.
DEFAULT_TYPES = "", "application/x-www-form-urlencoded", "text/plain"
# The start of a JSON object, after an optional byte order mark, or else a blank body.
OBJECT_START = re.compile(rb"(\xef\xbb\xbf)?\s*(\{|\Z)")


class Parameters:
    def __init__(self, name: str, method: Callable[..., Any]) -> None:
        self.signature = values.signature(method)
        every = self.signature.parameters
        self.named = {
            key: parameter
            for key, parameter in every.items()
            if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
        }
        self.takes_others = any(each.kind == each.VAR_KEYWORD for each in every.values())
        # The parameter that a raw body goes to.
        self.raw = next((key for key, each in self.named.items() if _takes_bytes(each)), None)
        self._required = {
            key
            for key, each in every.items()
            if each.default is each.empty
            and each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
        }
        self._usage = f"{name} takes {', '.join(every) or 'no arguments'}."
        if self.raw:
            self._usage += (
                f" To send the body as {self.raw}, give Content-Type: {media.RAW}, "
                "and put the other arguments in the query string."
            )

    def parse(self, body: bytes, content_type: bytes, query: bytes) -> dict[str, Any]:
        """Return the checked and converted arguments, or raise WrongCallError."""
        try:
            if self.raw and self._is_raw(body, media.content_type(content_type)):
                given = self._from_query(query)
                self._check_names(given | {self.raw: body})
                return self._fitted(given) | {self.raw: body}
            given = self._from_json(body)
            self._check_names(given)
            return self._fitted(given)
        except RecursionError:
            raise WrongCallError("the body's JSON is nested too deeply.") from None

    def _is_raw(self, body: bytes, media_type: str) -> bool:
        if media_type in DEFAULT_TYPES:
            return not (OBJECT_START.match(body) and _is_text(body))
        if media_type == "multipart/form-data":
            raise WrongCallError(f"the body is a multipart form, not the file. {self._usage}")
        return not media_type.endswith(("/json", "+json"))

    def _from_json(self, body: bytes) -> dict[str, Any]:
        try:
            given = json.loads(body) if body.strip() else {}
        except ValueError as error:
            way_out = f" {self._usage}" if self.raw else ""
            raise WrongCallError(f"the body is not JSON: {error}.{way_out}") from None
        if not isinstance(given, dict):
            cause = "the body must be a JSON object of keyword arguments."
            raise WrongCallError(f"{cause} {self._usage}")
        return given

    def _from_query(self, query: bytes) -> dict[str, Any]:
        try:
            fields = parse_qs(query.decode(), keep_blank_values=True, errors="strict")
        except ValueError:
            raise WrongCallError("the query string is not percent-encoded UTF-8.") from None
        if self.raw in fields:
            raise WrongCallError(f"{self.raw} is the body. Remove it from the query string.")
        given: dict[str, Any] = {}
        for key, texts in fields.items():
            annotation = query_annotation(self.named[key]) if key in self.named else str
            if (item := list_item(annotation)) is not None:
                given[key] = [_from_text(text, item) for text in texts]
            elif len(texts) > 1:
                raise WrongCallError(f"{key[:40]} is not a list. Give it only once in the query.")
            else:
                given[key] = _from_text(texts[0], annotation)
        return given

    def _check_names(self, given: dict[str, Any]) -> None:
        if self._required <= given.keys() <= self.named.keys():
            return  # `bind` is slow, and is needed only for its messages and for `**kwargs`.
        try:
            # This check comes first, so that a misspelt name is reported as unexpected and the
            # right one isn't reported as missing.
            self.signature.bind_partial(**given)
            self.signature.bind(**given)
        except TypeError as error:
            raise WrongCallError(f"{str(error)[:200]}. {self._usage}") from None

    def _fitted(self, given: dict[str, Any]) -> dict[str, Any]:
        for key, value in given.items():
            if (parameter := self.named.get(key)) and value is not parameter.default:
                given[key] = values.fitted(key, value, parameter.annotation)
        return given


def query_annotation(parameter: inspect.Parameter) -> Any:
    """Return the type to read a query's text as. A default stands in for a missing annotation."""
    if parameter.annotation not in (parameter.empty, Any):
        return parameter.annotation
    return kind if (kind := type(parameter.default)) in (int, float, bool) else str


def list_item(annotation: Any) -> Any:
    """Return the annotation of a list's items, or None if `annotation` allows no list."""
    for member in values.members(annotation):
        if (get_origin(member) or member) is list:
            return (*get_args(member), str)[0]
    return None


def _from_text(text: str, annotation: Any) -> object:
    """Read a query's value as JSON, unless its annotation takes the text as it is."""
    for member in values.members(annotation):
        if member is str:
            return text
        if get_origin(member) is Literal and text in get_args(member):
            return text
    try:
        # Python's HTTP clients write True and False with a capital.
        return json.loads(text.lower() if text in ("True", "False") else text)
    except (ValueError, RecursionError):
        return text  # The check of the annotation reports it, if it can't be a string.


def _takes_bytes(parameter: inspect.Parameter) -> bool:
    return bytes in values.members(parameter.annotation)


def _is_text(body: bytes) -> bool:
    try:
        body.decode()
    except UnicodeDecodeError:
        return False
    return True
