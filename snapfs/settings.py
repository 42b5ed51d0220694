"""A worker's settings, by precedence: flags, the environment, one TOML file, and defaults.

Every setting has one name: `cache_size` is that key in the file, `SNAPFS_CACHE_SIZE` in the
environment and that keyword of `Client`. All three go through the same parser.
"""

import os
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from snapfs.errors import UsageError
from snapfs.quantities import parse_duration, parse_size
from snapfs.text import KEY_PATTERN

HOOKS = ("pre-checkpoint", "post-checkpoint", "pre-restore", "post-restore", "post-stop")
LOG_LEVELS = ("debug", "info", "warning", "error")
LOG_FORMATS = ("text", "json")
SYSTEM_FILE = "/etc/snapfs/config.toml"

# A settings file is a few lines. Anything this large is some other file.
MAX_FILE_SIZE = 1 << 20
MAX_PROCESSES = 256  # One for each core of a large host.

MOVES_NO_REF = (
    "this worker checks signatures and has no signing_key, so it moves no ref. To publish from "
    "here, set signing_key."
)

Hooks = Mapping[str, tuple[tuple[str, ...], ...]]  # From an event to its argument lists.


class Keyring(NamedTuple):
    """The keys that one command has obtained so far.

    Copies of its settings share this, and the processes that it starts get it with their settings,
    through a socket or a memfd. So `key_command` runs once, and a store is unlocked once.
    It is no msgspec struct, since `--help` and completion would then wait for that library.
    """

    own: dict[str, str]  # It holds `key`, which changes.
    masters: dict[str, str]  # By store URL, the master key in hex.

    @classmethod
    def empty(cls) -> "Keyring":
        return cls({"key": ""}, {})

    @property
    def key(self) -> str:
        """The key from `key_file` or `key_command`, in hex."""
        return self.own["key"]

    def set_key(self, key: str) -> None:
        self.own["key"] = key

    def __repr__(self) -> str:
        return "Keyring(...)"


class Settings(NamedTuple):
    store: str  # A store URL. A directory is an absolute path.
    cache: str
    cache_size: int
    state: str  # The folder for the registry entries, status files and logs of replicas and mounts.
    log_level: str = "warning"
    log_format: str = "text"
    metrics: str = ""  # HOST:PORT to listen on, or the absolute path of a folder to write to.
    # With None, `store.retry` applies its defaults: one before the first answer, and one after it.
    retry_deadline: float | None = None
    hooks: Hooks = {}  # noqa: RUF012 - typed as read-only
    # Long enough to reconnect to a database, and short enough that a hang is reported soon.
    hook_deadline: float = 60.0
    # The deadline of one call that copies video memory. A checkpoint copies about 1 GB/s, and the
    # largest GPUs hold 288 GB.
    gpu_deadline: float = 300.0
    workers: int | None = None  # Processes that move bulk bytes. None chooses by the cores.
    gpu_fillers: int = 0  # Unless it is 0, this replaces `workers` in a restore with GPU state.
    memory_check: bool = True  # Refuse a snapshot that is larger than the available memory.
    # The profile that snapfs itself uses. AWS keys in the environment are then left to the
    # workload.
    aws_profile: str = ""
    exclude: tuple[str, ...] = ()  # Files and folders that a process's snapshot doesn't carry.
    file: str = ""  # The settings file that was read, if any.
    publish_images: bool = True  # `snapfs node` stores the layers that it had to pull.
    kms_key: str = ""  # The KMS key that uploads to S3 name. Without one, the bucket's applies.
    # With one of these two, the store must be encrypted. The command is run by /bin/sh.
    key_file: str = ""
    key_command: str = ""
    signing_key: str = ""  # The file of an OpenSSH private key, which signs each ref that is moved.
    allowed_signers: str = ""  # With this file, only the refs that its keys have signed are used.
    keyring: Keyring | None = None  # This is no setting. Without one, nothing is remembered.

    @property
    def has_key(self) -> bool:
        return bool(self.key_file or self.key_command)

    @property
    def may_move_refs(self) -> bool:
        """If not, `MOVES_NO_REF` says why."""
        return bool(self.signing_key or not self.allowed_signers)

    @property
    def key_files(self) -> list[str]:
        """The files that no snapshot may hold."""
        return [path for path in (self.key_file, self.signing_key) if path]

    def with_key(self, key_file: str = "", key_command: str = "") -> "Settings":
        """Return a copy with another key, or with none."""
        return self._replace(key_file=key_file, key_command=key_command, keyring=Keyring.empty())

    def for_scratch_store(self, folder: str) -> "Settings":
        """Return a copy for a store in the state folder, which is plain, as the cache is."""
        return self.with_key()._replace(store=folder, signing_key="", allowed_signers="")


def load(
    store: str | os.PathLike[str] | None = None,
    cache: str | os.PathLike[str] | None = None,
    config: str | os.PathLike[str] | None = None,
    **others: object,
) -> Settings:
    """Return the settings. Arguments that are None or empty count as not given."""
    values: dict[str, Any] = {
        "store": _xdg("DATA", ".local/share", "store"),
        "cache": _xdg("CACHE", ".cache"),
        "cache_size": 20 << 30,
        "state": _xdg("STATE", ".local/state"),
    }
    if file := _find_file(config):
        _override(values, _read_file(file) | {"file": file}, file)
    given = {_known(name, KEYS, "setting"): value for name, value in others.items()}
    given |= {"store": store, "cache": cache}
    arguments, variables = {}, {}
    for key in KEYS:
        variable = f"SNAPFS_{key.upper()}"
        if given.get(key) not in (None, ""):
            arguments[key] = parse(key, given[key], key)
        elif os.environ.get(variable):
            variables[key] = parse(key, os.environ[variable], variable)
    _override(values, variables, "the environment")
    _override(values, arguments, "the call")
    return Settings(**values, keyring=Keyring.empty())


def _override(values: dict[str, Any], stronger: Mapping[str, object], where: str) -> None:
    """Apply one source of settings. Its way to get the key replaces that of a weaker source."""
    ways = {"key_file": "", "key_command": ""}
    if ways.keys() <= stronger.keys():
        raise UsageError(f"{where} sets both key_file and key_command. Remove one.")
    if ways.keys() & stronger.keys():
        values |= ways
    values |= stronger


def _key_path(text: str) -> str:
    """Parse the path of a key's file. A key that was given in its place is never repeated."""
    if re.search(KEY_PATTERN, text.lower()) or "PRIVATE KEY-----" in text or "ssh-ed25519 " in text:
        raise UsageError("this is a key, and not the path of a file. Save it, and give the path.")
    if not text:
        raise UsageError("the path is empty.")
    return _path(text)


def _key_command(text: str) -> str:
    if re.search(KEY_PATTERN, text.lower()):
        raise UsageError(
            "the command holds the key itself, which every user could see in `ps`. Save the key "
            "in a file, and set key_file."
        )
    if not text.strip():
        raise UsageError("give a command that prints the key.")
    return text.strip()


def _path(text: str) -> str:
    return os.path.abspath(os.path.expanduser(text))


def _paths(values: Iterable[object]) -> tuple[str, ...]:
    paths = [os.fsdecode(item) if isinstance(item, str | os.PathLike) else "" for item in values]
    if not all(path and "\0" not in path for path in paths):
        raise UsageError("each item is the path of a file or a folder.")
    for path in paths:
        if re.search(r"[*?]", path) and not os.path.lexists(_path(path)):
            raise UsageError(
                f"{path[:200]!r} looks like a pattern. Give each file, or their folder."
            )
    return tuple(map(_path, paths))


def _store(text: str) -> str:
    if "://" in text:
        return text.strip()
    if start := _url_start(text):
        raise UsageError(
            f"what starts with {start[:20]!r} looks like a mistyped URL. Write s3://bucket/prefix "
            "or http(s)://host/path, or put ./ before the name of a folder."
        )
    return _path(text)


def _url_start(text: str) -> str:
    """Return the scheme that a URL starts with, even one that has lost a colon or a slash."""
    if text.startswith("/"):  # The usual case returns early, to save compiling the pattern.
        return ""
    start = re.match(r"(?i)(s3|https?)(:/?|//)|[a-z][a-z0-9]*:/", text.strip())
    return start[0] if start else ""


def _positive(convert: Callable[[str], float]) -> Callable[[str], float]:
    def checked(text: str) -> float:
        if (value := convert(text)) <= 0:
            raise UsageError("it must be more than zero.")
        return value

    return checked


def _processes(text: str) -> int:
    if not (text.isascii() and text.strip().isdigit() and int(text[:9]) <= MAX_PROCESSES):
        raise UsageError(f"{text[:40]!r} is not a number from 0 to {MAX_PROCESSES}.")
    return int(text[:9])


def _workers(text: str) -> int | None:
    words = {"auto": None, "off": 0}
    word = text.strip().lower()
    return words[word] if word in words else _processes(text)


def _switch(text: str) -> bool:
    yes, no = ("on", "true", "yes", "1"), ("off", "false", "no", "0")
    return _known(text, yes + no, "value") in yes


def _profile(text: str) -> str:
    if not text.strip() or not text.strip().isprintable():
        raise UsageError("give the name of a profile in ~/.aws/config or ~/.aws/credentials.")
    return text.strip()


def _kms_key(text: str) -> str:
    if not re.fullmatch(r"[!-~]+", text.strip()):  # It is sent in a header.
        raise UsageError("give the id, the alias or the ARN of a KMS key, as one word.")
    return text.strip()


def _metrics(text: str) -> str:
    if text.strip().lower() == "off":
        return ""
    if "/" in text and "://" not in text:
        return _path(text)
    host, _, port = text.strip().rpartition(":")
    if "/" in host or not (port.isascii() and port.isdigit() and 0 < int(port[:6]) < 65_536):
        raise UsageError(f"{text[:40]!r} is not PORT, HOST:PORT, the path of a folder, or off.")
    return f"{host or '127.0.0.1'}:{port}"


KEYS: dict[str, Callable[[str], object]] = {
    "store": _store,
    "cache": _path,
    "cache_size": parse_size,
    "state": _path,
    "log_level": lambda text: _known(text, LOG_LEVELS, "level"),
    "log_format": lambda text: _known(text, LOG_FORMATS, "format"),
    "metrics": _metrics,
    "retry_deadline": parse_duration,
    "hook_deadline": _positive(parse_duration),
    "gpu_deadline": _positive(parse_duration),
    "workers": _workers,
    "gpu_fillers": _processes,
    "memory_check": _switch,
    "publish_images": _switch,
    "aws_profile": _profile,
    "kms_key": _kms_key,
    "key_file": _key_path,
    "key_command": _key_command,
    "signing_key": _key_path,
    "allowed_signers": _key_path,
    "exclude": lambda text: _paths(filter(None, text.split(":"))),
}


def parse(key: str, value: object, where: str) -> Any:
    """Return a setting's value. Errors call it by `where`."""
    try:
        if key == "exclude" and isinstance(value, list | tuple):
            return _paths(value)
        if key == "key_command" and isinstance(value, list | tuple) and _is_command([*value]):
            import shlex

            value = shlex.join(value)
        misplaced_bool = isinstance(value, bool) and KEYS[key] is not _switch
        if misplaced_bool or not isinstance(value, str | int | float | os.PathLike):
            raise UsageError(f"it takes one string or number, not a {type(value).__name__}.")
        text = os.fsdecode(value) if isinstance(value, os.PathLike) else str(value)
        if "\0" in text:
            raise UsageError("it holds a NUL character.")
        return KEYS[key](text)
    except UsageError as error:
        raise UsageError(f"{where}: {error}") from None


def _known(word: str, choices: Iterable[str], kind: str) -> str:
    """Return the choice that `word` spells, whatever its case and its dashes."""
    for choice in choices:
        if word.strip().lower().replace("-", "_") == choice.replace("-", "_"):
            return choice
    from difflib import get_close_matches

    near = get_close_matches(word.lower(), list(choices), n=1, cutoff=0.5)
    advice = f"Did you mean {near[0]!r}?" if near else f"Choose from {', '.join(choices)}."
    raise UsageError(f"unknown {kind} {word[:40]!r}. {advice}")


def _find_file(config: str | os.PathLike[str] | None) -> str | None:
    if named := config or os.environ.get("SNAPFS_CONFIG"):
        return _path(os.fspath(named))
    return next(
        filter(os.path.exists, (_xdg("CONFIG", ".config", "config.toml"), SYSTEM_FILE)), None
    )


def _read_file(path: str) -> dict[str, object]:
    values: dict[str, object] = {}
    try:
        for key, value in _items(_read_toml(path), [*KEYS, "hooks"], "setting").items():
            if key == "hooks":
                values |= _hooks(value)
            elif value != "":
                values[key] = parse(key, _relative_to_file(path, key, value), key)
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None
    return values


def _read_toml(path: str) -> dict[str, object]:
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_FILE_SIZE + 1)
    except OSError as error:
        raise UsageError(f"{error.strerror}. Check --config or SNAPFS_CONFIG.") from None
    if len(data) > MAX_FILE_SIZE:
        raise UsageError("this is over 1 MiB, too large to be a settings file.")
    if not data:
        return {}
    import tomllib

    try:
        text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
        return tomllib.loads(text.replace("\r\n", "\n").replace("\r", "\n"))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UsageError(f"line {line} is not UTF-8. Save the file as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        if b"\xc2\xa0" in data:  # Text that was copied from the web often has no-break spaces.
            raise UsageError(f"not valid TOML: {error}. Replace its no-break spaces.") from None
        raise UsageError(
            f'not valid TOML: {error}. Each line is like: cache_size = "20G", with plain quotes.'
        ) from None


def _items(table: Mapping[str, object], choices: Iterable[str], kind: str) -> dict[str, object]:
    items: dict[str, object] = {}
    for word, value in table.items():
        if (key := _known(word, choices, kind)) in items:
            raise UsageError(f"{key} is set twice. Remove one.")
        items[key] = value
    return items


def _relative_to_file(file: str, key: str, value: object) -> object:
    """Resolve a relative path against the file's folder, and not against the working directory."""
    if key == "exclude" and isinstance(value, str | list):
        items = filter(None, value.split(":")) if isinstance(value, str) else value
        return [_relative_to_file(file, "state", item) if item else item for item in items]
    if not isinstance(value, str) or "://" in value or "\0" in value:
        return value
    if key == "store" and _url_start(value):
        return value
    is_path = key in ("store", "cache", "state") or KEYS[key] is _key_path
    if is_path or (key == "metrics" and "/" in value):
        return os.path.join(os.path.dirname(file), os.path.expanduser(value))
    return value


def _hooks(table: object) -> dict[str, object]:
    if not isinstance(table, dict):
        raise UsageError("hooks must be a table. Start it with a line that says [hooks].")
    if misplaced := [word for word in table if word.lower().replace("-", "_") in KEYS]:
        raise UsageError(f"{misplaced[0]} is inside [hooks]. Move it above that line.")
    hooks = {}
    values: dict[str, object] = {}
    for event, value in _items(table, [*HOOKS, "deadline"], "hook").items():
        if event == "deadline":
            values["hook_deadline"] = parse("hook_deadline", value, "hooks.deadline")
            continue
        several = isinstance(value, list) and all(isinstance(item, list) for item in value)
        commands: Any = value if several else [value]
        if not all(map(_is_command, commands)):
            raise UsageError(
                f'hooks.{event} must be a list of strings, like ["/usr/bin/logger", "done"], '
                "or a list of such lists. The command is run without a shell."
            )
        hooks[event] = tuple(map(tuple, commands))
    return values | {"hooks": hooks}


def _is_command(value: object) -> bool:
    if not isinstance(value, list) or not value or not value[0]:
        return False
    return all(isinstance(word, str) and "\0" not in word for word in value)


def _xdg(kind: str, fallback: str, *below: str) -> str:
    home = os.environ.get(f"XDG_{kind}_HOME") or os.path.join(os.path.expanduser("~"), fallback)
    return os.path.abspath(os.path.join(home, "snapfs", *below))
