"""A WSGI app that gunicorn loads once, before it forks its workers."""

import json
import secrets

TOKEN = secrets.token_hex(16)
SQUARES = [number * number for number in range(100_000)]


def app(environ, start_response):
    number = int(environ["PATH_INFO"].removeprefix("/square/"))
    start_response("200 OK", [("Content-Type", "application/json")])
    return [json.dumps({"square": SQUARES[number], "token": TOKEN}).encode()]
