import pytest


@pytest.fixture
def tree(tmp_path):
    (tmp_path / "tree").mkdir()
    (tmp_path / "tree/file").write_text("content")
    return tmp_path / "tree"


@pytest.fixture
def objects(home):
    """Return every object in the test's store, with its bytes."""
    return lambda: {p: p.read_bytes() for p in (home / "store").rglob("*") if p.is_file()}
