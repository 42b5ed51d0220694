"""Profiles in the AWS config and credentials files, read as boto3 reads them but without it."""

import os
from contextlib import suppress

KEYS = "aws_access_key_id", "aws_secret_access_key", "aws_session_token"


def files() -> list[str]:
    """Return the paths of the config file and the credentials file."""
    named = {"AWS_CONFIG_FILE": "config", "AWS_SHARED_CREDENTIALS_FILE": "credentials"}
    return [
        os.path.expanduser(os.path.expandvars(os.environ.get(variable) or f"~/.aws/{name}"))
        for variable, name in named.items()
    ]


def read(name: str) -> dict[str, str]:
    """Return a profile's settings, which are empty if it is missing or can't be parsed.

    boto3 reports both of these errors later, when a request needs the profile.
    """
    return parse(name) or {}


def parse(name: str) -> dict[str, str] | None:
    """Return a profile's settings, which are empty if it is missing. None means a broken file."""
    import configparser
    import shlex

    config, credentials = configparser.RawConfigParser(), configparser.RawConfigParser()
    settings: dict[str, str] = {}
    with suppress(configparser.Error, ValueError):
        for parser, path in zip((config, credentials), files(), strict=True):
            parser.read(path)
        for section in config.sections():
            if section == name == "default" or shlex.split(section) == ["profile", name]:
                settings = dict(config[section])
        # All of the keys come from one file, and the credentials file takes precedence.
        if credentials.has_option(name, KEYS[0]):
            settings = {key: value for key, value in settings.items() if key not in KEYS}
        return settings | dict(credentials[name] if credentials.has_section(name) else {})
    return None
