"""Messages between snapfs's processes, including those of the first release."""

import json
import os

import pytest

from snapfs import errors, protocol, settings
from snapfs.protocol import Outcome
from snapfs.replicas.messages import Arguments, ControlRequest, Launch
from snapfs.restore.description import Volume
from snapfs.restore.plan import FirstSnapshot, Plan

KINDS = [kind for kind in vars(errors).values() if isinstance(kind, type)]


@pytest.mark.parametrize("kind", KINDS)
def test_an_error_keeps_its_class(kind):
    with pytest.raises(kind, match=r"^the cause$") as caught:
        protocol.decode(protocol.encode(Outcome.of(kind("the cause"))), Outcome).check()
    assert caught.type is kind


@pytest.mark.parametrize("kind", ["LaterError", "__name__"])
def test_an_unknown_class_is_still_an_error(kind):
    with pytest.raises(errors.SnapfsError, match="the cause"):
        Outcome(error="the cause", kind=kind).check()


def test_a_launch_arrives_whole_with_paths_that_are_not_utf8(home):
    odd = os.fsdecode(b"/caf\xe9\n")
    plan = Plan(
        ref="a",
        cwd=odd,
        inherited_env={odd: odd},
        command=[odd],
        volumes=[Volume(source=odd, target="/data", read_only=True)],
        first_snapshot=FirstSnapshot(ref="a", is_required=True, is_awaited=False),
    )
    hooks = {"post-stop": (("echo", odd),)}
    sent = Launch(settings=settings.load()._replace(hooks=hooks, state=odd), plan=plan)
    line = protocol.encode(sent)
    assert line.count(b"\n") == 1
    assert protocol.decode(line, Launch) == sent


def test_requests_are_those_of_the_first_release():
    old = {"request": "stop", "arguments": {"grace": 2}}
    assert protocol.decode(json.dumps(old).encode(), ControlRequest) == ControlRequest(
        "stop", Arguments(2)
    )
    # The first release passes the arguments on as keywords, so an unknown one would break it.
    assert json.loads(protocol.encode(ControlRequest("fill", Arguments())))["arguments"] == {}
    assert json.loads(protocol.encode(Outcome()))["error"] is None
    with pytest.raises(errors.SnapfsError, match="the cause"):
        protocol.decode(b'{"error": "the cause"}', Outcome).check()


def test_a_new_field_is_ignored_and_a_new_version_is_refused():
    assert protocol.decode(b'{"version": 1, "later": 1}', Outcome) == Outcome()
    with pytest.raises(errors.UnsupportedError, match="version 2"):
        protocol.decode(b'{"version": 2}', Outcome)
