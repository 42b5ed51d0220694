"""Running a module's tests twice: on a plain store, and on an encrypted store with signed refs."""

import pytest

from tests import keyed


def on_both_kinds():
    """Return a fixture for all tests of a module. Its value says whether the store is encrypted.

    `Client(url).init()` makes a further store of the same kind.
    """

    @pytest.fixture(autouse=True, params=[False, True], ids=["plain", "encrypted"])
    def encrypted(request, home, monkeypatch):
        if "bucket" in request.fixturenames:  # It replaces the test's store, so it must come first.
            request.getfixturevalue("bucket")
        keyed.protect(monkeypatch, home, encrypt=request.param, sign=request.param)
        return request.param

    return encrypted


plain_only = pytest.mark.parametrize("encrypted", [False], ids=["plain"], indirect=True)
encrypted_only = pytest.mark.parametrize("encrypted", [True], ids=["encrypted"], indirect=True)
