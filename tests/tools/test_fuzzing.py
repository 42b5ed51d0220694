"""Runs the fuzz targets without atheris, on their seeds, damaged seeds and past findings."""

import random

import pytest

from tools.fuzzing import targets

TARGETS = targets()
_PAX = TARGETS["tar-headers"].seeds[0]
FINDINGS = [
    # This input has a huge number as the length of a PAX record.
    ("tar-headers", _PAX[:512] + b"9" * 25 + _PAX[514:]),
    ("settings", b'store = "~\\u0000"'),
    ("accounts", b"a\n--\na:x:" + b"9" * 5000 + b":1:c:/home:/bin/sh"),
]


@pytest.mark.parametrize(("name", "data"), FINDINGS, ids=[name for name, _ in FINDINGS])
def test_a_finding_is_now_refused(name, data):
    with pytest.raises(TARGETS[name].refusals):
        TARGETS[name].parse(data)


@pytest.mark.parametrize("name", TARGETS)
def test_a_damaged_input_is_parsed_or_refused(name):
    target, draw = TARGETS[name], random.Random(0)
    for seed in target.seeds:
        target.parse(seed)
        for _ in range(60):
            at = draw.randrange(len(seed))
            target(seed[:at])
            target(seed[:at] + draw.randbytes(1) + seed[at + 1 :])
