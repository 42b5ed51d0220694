import pytest

from snapfs.restore.criu import causes, program


@pytest.mark.parametrize(
    ("what", "line", "way_out"),
    [
        ("dump process 1", "Nobody has seen this line", causes.UNKNOWN_IN_DUMP),
        ("restore the workload", "Nobody has seen this line", causes.UNKNOWN_IN_RESTORE),
        ("restore the workload", "Can't open file tmp/a on restore", causes.SAME_FILES),
        ("restore the workload", "File tmp/a has bad size 1 (expect 2)", causes.SAME_FILES),
    ],
)
def test_every_line_comes_with_a_way_out(tmp_path, what, line, way_out):
    (log := tmp_path / "log").write_text(f"(00.1) Error (criu/a.c:1): {line}\n")
    is_dump = way_out == causes.UNKNOWN_IN_DUMP
    message = str(program.failure(what, str(log), str(tmp_path / "kept"), is_dump=is_dump))
    assert message.splitlines()[:2] == [f"CRIU can't {what}: {line}", way_out]
