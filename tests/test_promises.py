"""Compatibility of the public API, the flags, the settings and the JSON keys.

`promises.txt` has a line for each. A release may add lines, and never changes or removes one.
`python -m tests.test_promises` appends what is new.
"""

import argparse
import ast
import inspect
import typing
from pathlib import Path

import snapfs
from snapfs import app, settings
from snapfs.cli import build_parser

RECORD = Path(__file__).with_name("promises.txt")


def arguments(name, function):
    yield name
    for index, parameter in enumerate(inspect.signature(function).parameters.values()):
        place = "by name" if parameter.kind >= parameter.KEYWORD_ONLY else f"at {index}"
        variadic = parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
        needed = parameter.default is parameter.empty and not variadic
        if parameter.name != "self":
            yield f"{name} {'needs' if needed else 'takes'} {parameter.name} {place}"


def keys(name, kind):
    """Yield the JSON keys of a result type.

    With `--json` a command prints what its method returns, and mypy checks that against the type.
    """
    for key, inner in typing.get_type_hints(kind).items() if typing.is_typeddict(kind) else ():
        yield f"{name}.{key}"
        yield from keys(f"{name}.{key}", inner)
    for inner in typing.get_args(kind):
        yield from keys(name, inner)


def result_type(method):
    """Resolve the annotation, though its module may import the type only for the type checker."""
    names = dict(method.__globals__)
    for node in ast.parse(inspect.getsource(inspect.getmodule(method))).body:
        if isinstance(node, ast.If):
            exec(ast.unparse(node.body), names)
    return typing.get_type_hints(method, names)["return"]


def python_api():
    for module in (snapfs, app):
        for name in module.__all__:
            value, name = getattr(module, name), f"{module.__name__}.{name}"
            if inspect.isclass(value) and issubclass(value, Exception):
                yield f"{name} is a {value.__base__.__name__} with status {value.exit_status}"
            else:
                yield from arguments(name, value)
    for name, method in inspect.getmembers(snapfs.Client, inspect.isfunction):
        if not name.startswith("_"):
            yield from arguments(f"Client.{name}", method)
            yield from keys(f"Client.{name} gives ", result_type(method))


def command_line(name, parser):
    yield name
    positional = [action for action in parser._actions if not action.option_strings]
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for command, inner in action.choices.items():
                yield from command_line(f"{name} {command}", inner)
            continue
        verb = "needs" if action.required else "takes"
        if action in positional:
            shown = action.metavar or action.dest.upper()
            yield f"{name} {verb} {shown} at {positional.index(action)}"
        for flag in action.option_strings:
            yield f"{name} {verb} {flag}{'' if action.nargs == 0 else ' VALUE'}"


def offered():
    own = {*python_api(), *command_line("snapfs", build_parser())}
    named = {f"setting {key}" for key in settings.KEYS} | {f"hook {key}" for key in settings.HOOKS}
    return own | named


def promised():
    return set(RECORD.read_text().splitlines())


def test_every_promise_is_kept():
    # An argument that has become optional can still be given.
    kept = offered() | {line.replace(" takes ", " needs ") for line in offered()}
    assert sorted(promised() - kept) == []


def test_all_that_is_public_is_written_down():
    assert sorted(offered() - promised()) == []


def test_the_results_have_the_keys_of_their_types(cli, tmp_path):
    (tmp_path / "file").write_text("data")
    calls = [("publish", "a", tmp_path), ("inspect", "a"), ("tag", "a", "b"), ("verify",), ("gc",)]
    for verb, *words in calls:
        lines = {f"Client.{verb} gives .{key}" for key in cli.json(verb, *words)}
        top = {line for line in promised() if line.rpartition(".")[0] == f"Client.{verb} gives "}
        assert lines == top


if __name__ == "__main__":
    RECORD.write_text("".join(f"{line}\n" for line in sorted(promised() | offered())))
