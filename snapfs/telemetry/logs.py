"""Formats log lines as text or as JSON, and removes credentials from every message.

Only snapfs's own loggers follow the chosen level: botocore logs whole signed requests at `debug`.
"""

import json
import logging
import os
import re
import time

from snapfs.settings import Settings
from snapfs.text import KEY_PATTERN, printable

_SECRET_VARIABLES = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
# A shorter value can only be a test server's key, and redacting it would mangle ordinary words.
_SHORTEST_SECRET = 8

_SECRET_PATTERNS = (
    KEY_PATTERN,
    r"(://)[^/\s]+(?=@)",  # A URL's user and password.
    r"(https?://[^\s?]*\?)[^\s'\"]+",  # A URL's query, which is where signatures go.
    r"(\b(?:signature|credential|x-amz-security-token)=)[^\s,&'\"]+",
    r"(\b(?:authorization|x-amz-security-token)['\"]?: *b?['\"]?)[^'\"\n]+",
)


def configure(settings: Settings, *, timestamps: bool = False) -> None:
    """Send this process's log to stderr. `timestamps` is for text that goes to a file."""
    handler = logging.StreamHandler()
    handler.setFormatter(_Json() if settings.log_format == "json" else _Text(timestamps))
    handler.setLevel(settings.log_level.upper())
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    # botocore warns of a failed renewal with a traceback, and quotes the reply of STS.
    logging.getLogger("botocore.credentials").setLevel(logging.ERROR)
    logging.getLogger("snapfs").setLevel(settings.log_level.upper())


def redact(text: str) -> str:
    for name in _SECRET_VARIABLES:
        if len(secret := os.environ.get(name, "")) >= _SHORTEST_SECRET:
            text = text.replace(secret, "***")
    for pattern in _SECRET_PATTERNS:
        text = re.sub(pattern, r"\1***", text, flags=re.IGNORECASE)
    return text


class _Text(logging.Formatter):
    def __init__(self, timestamps: bool) -> None:
        super().__init__()
        self._timestamps = timestamps

    def format(self, record: logging.LogRecord) -> str:
        prefix = _time(record) if self._timestamps else "snapfs:"
        level = "" if record.levelno == logging.INFO else f"{record.levelname.lower()}: "
        # Continuation lines are indented, so that a name that contains a newline can't be mistaken
        # for the start of another log record.
        lines = map(printable, redact(super().format(record)).split("\n"))
        return f"{prefix} {level}" + "\n  ".join(lines)


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return json.dumps(
            {
                "time": _time(record),
                "level": record.levelname.lower(),
                "logger": record.name,
                "pid": record.process,
                "message": redact(super().format(record)),
            }
        )


def _time(record: logging.LogRecord) -> str:
    seconds = time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(record.created))
    return f"{seconds}.{int(record.msecs):03d}Z"
