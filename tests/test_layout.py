"""Rules about the source that the linters don't check."""

import ast
from collections import defaultdict
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def test_no_two_classes_share_a_name():
    files = defaultdict(list)
    for top in ("chunker", "gpu", "restore", "snapfs"):
        for path in (ROOT / top).rglob("*.py"):
            for node in ast.parse(path.read_text()).body:
                if isinstance(node, ast.ClassDef):
                    files[node.name].append(str(path.relative_to(ROOT)))
    assert "Supervisor" in files
    assert {name: paths for name, paths in files.items() if len(paths) > 1} == {}
