"""Media types: which one a request has or asks for, and how an item is written in each."""

import json

import mimeparse  # type: ignore[import-untyped]

from snapfs.serving import values

JSON = "application/json"
RAW = "application/octet-stream"
EVENTS = "text/event-stream"
NDJSON = "application/x-ndjson"
# One JSON value on each line has no registered type, so clients use all of these.
LINES = (
    NDJSON,
    "application/ndjson",
    "application/jsonl",
    "application/x-jsonl",
    "application/jsonlines",
    "application/x-jsonlines",
    "application/json-lines",
)
# Only this much of a header is parsed. Real ones are far shorter, and mimeparse takes quadratic
# time on some others.
MAX_HEADER = 1024


def content_type(header: bytes) -> str:
    """Return the type in a Content-Type header, without parameters. It is "" if there is none."""
    ranges = _ranges(header)
    return "/".join(ranges[0][:2]) if ranges else ""


def stream_type(accept: bytes) -> str | None:
    """Return the type of stream that an Accept header asks for, if any.

    A wildcard never asks for one. The client must name it, and must not prefer JSON to it.
    """
    ranges = _ranges(accept)
    named = {f"{kind}/{subtype}": float(options["q"]) for kind, subtype, options in ranges}
    streams = [name for name in named if name in (EVENTS, RAW, *LINES) and named[name] > 0]
    best = max(streams, key=named.__getitem__, default=None)
    return best if best and named[best] >= mimeparse.quality_parsed(JSON, ranges) else None


def item(media_type: str, value: object) -> bytes:
    if media_type != RAW:
        # JSON escapes line breaks, so an item is always one line.
        return (b"data: %b\n\n" if media_type == EVENTS else b"%b\n") % values.to_json(value)
    if not isinstance(value, values.BYTES):
        raise TypeError(f"a stream of bytes can't carry a {type(value).__name__}")
    return bytes(value)


def failure(media_type: str, cause: str) -> bytes:
    """Return the last item of a stream that has failed. A stream of bytes has no way to say so."""
    error = json.dumps({"error": cause}).encode()
    if media_type == EVENTS:
        return b"event: error\ndata: %b\n\n" % error
    return b"" if media_type == RAW else error + b"\n"


def _ranges(header: bytes) -> list[tuple[str, str, dict[str, str]]]:
    """Parse a list of media ranges, and leave out those that are malformed."""
    ranges = []
    for text in header[:MAX_HEADER].decode("latin-1").lower().split(","):
        try:
            ranges.append(mimeparse.parse_media_range(text))
        except ValueError:
            continue
    return ranges
