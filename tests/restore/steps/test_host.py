import pytest
from msgspec.structs import replace

from snapfs.restore.errors import RestoreError
from snapfs.restore.steps import host


def cpu(tmp_path, name, flags):
    path = tmp_path / "cpuinfo"
    path.write_text(f"processor\t: 0\nmodel name\t: {name}\nflags\t\t: {flags}\n\nflags\t: fma\n")
    return host.describe(cpuinfo=str(path))


def test_only_instructions_that_programs_use_count(tmp_path):
    old = cpu(tmp_path, "Old", "sse2 avx avx2 hypervisor ibrs xsaves")
    assert old.features == ["avx", "avx2", "sse2"]
    host.check_cpu(old, cpu(tmp_path, "New", "sse2 avx avx2 sha_ni"))


def test_a_mismatch_names_both_cpus(tmp_path):
    narrow, wide = cpu(tmp_path, "Narrow", "avx"), cpu(tmp_path, "Wide", "avx avx512f avx512bw")
    with pytest.raises(RestoreError, match=r"of Wide that .* Narrow lacks: avx512bw, avx512f\."):
        host.check_cpu(wide, narrow)
    with pytest.raises(RestoreError, match=r"registers of Narrow, .* Wide adds those of avx512f\."):
        host.check_cpu(narrow, wide)
    with pytest.raises(RestoreError, match="needs an s390x CPU"):
        host.check_cpu(replace(narrow, machine="s390x"), narrow)
