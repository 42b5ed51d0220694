import pytest

from tools import keys as throwaway


@pytest.fixture
def keys(home, monkeypatch):
    """Keys with which this test encrypts, signs and checks signatures. It runs `init` itself."""
    made = throwaway.make(home / "keys")
    for name, value in made.variables().items():
        monkeypatch.setenv(name, value)
    return made
