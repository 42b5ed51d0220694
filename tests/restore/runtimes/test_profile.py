"""Docker's seccomp format, and the security labels of a stored container."""

import json

import pytest

from snapfs.restore.criu import lsm
from snapfs.restore.runtimes.container import labels, profile

ALLOW, ERRNO = "SCMP_ACT_ALLOW", "SCMP_ACT_ERRNO"


def to_oci(fields, machine="x86_64"):
    data = fields if isinstance(fields, bytes) else json.dumps(fields).encode()
    return profile.to_oci(data, ["CAP_KILL", "CAP_CHOWN"], machine, "5.10.0-9-cloud")


def with_rule(**rule):
    return {"defaultAction": ERRNO, "syscalls": [{"names": ["bpf"], "action": ALLOW} | rule]}


@pytest.mark.parametrize(
    ("conditions", "is_included", "is_excluded"),
    [
        ({}, True, False),
        ({"caps": ["CAP_KILL", "CAP_CHOWN"]}, True, True),
        ({"caps": ["CAP_KILL", "CAP_BPF"]}, False, True),
        ({"caps": ["CAP_BPF"]}, False, False),
        ({"arches": ["x32", "amd64"]}, True, True),
        ({"arches": ["arm64"]}, False, False),
        ({"minKernel": "5.9"}, True, True),
        ({"minKernel": "5.10"}, True, True),
        ({"minKernel": "5.11"}, False, False),
        ({"minKernel": "4.8", "arches": ["s390"]}, False, True),
    ],
)
def test_a_rule_needs_all_that_it_includes_and_nothing_that_it_excludes(
    conditions, is_included, is_excluded
):
    assert ("syscalls" in to_oci(with_rule(includes=conditions))) == is_included
    assert ("syscalls" in to_oci(with_rule(excludes=conditions))) != is_excluded


def test_every_spelling_that_docker_reads_gives_oci_s_form(caplog):
    families = [
        {"architecture": "SCMP_ARCH_X86_64", "subArchitectures": ["SCMP_ARCH_X86"]},
        {"architecture": "SCMP_ARCH_AARCH64", "subArchitectures": None},
    ]
    test = {"index": 1, "value": 2**64 - 1, "op": "SCMP_CMP_NE"}
    rules = [
        {"name": "kill", "action": ALLOW, "args": [test], "comment": "", "includes": {}},
        {"Names": ["bpf"], "action": ERRNO, "errnoRet": 0, "args": None, "exclude": {}},
    ]
    fields = {"defaultAction": ERRNO, "defaultErrnoRet": 38, "archMap": families, "syscalls": rules}
    assert to_oci(fields) == {
        "defaultAction": ERRNO,
        "defaultErrnoRet": 38,
        "architectures": ["SCMP_ARCH_X86_64", "SCMP_ARCH_X86"],
        "syscalls": [
            {"names": ["kill"], "action": ALLOW, "args": [test | {"valueTwo": 0}]},
            {"names": ["bpf"], "action": ERRNO, "errnoRet": 0},
        ],
    }
    assert "ignored: 'exclude'." in caplog.text
    assert to_oci(fields, "aarch64")["architectures"] == ["SCMP_ARCH_AARCH64"]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        (b"", "not JSON"),
        (b"\xff\xff\xff", "not JSON"),
        (b"[" * 100_000, "nested too deeply"),
        ([], "Expected `object`"),
        ({"syscalls": []}, "defaultAction"),
        (with_rule(action="SCMP_ACT_NOTIFY"), "listener"),
        (with_rule(name="kill"), "both `name` and `names`"),
        (with_rule(names="bpf"), r"syscalls\[0\].names"),
        (with_rule(includes={"minKernel": "new"}), "minKernel"),
        (with_rule(args=[{"index": 6, "op": "SCMP_CMP_EQ"}]), "index"),
        (with_rule(args=[{"value": 2**64, "op": "SCMP_CMP_EQ"}]), "64 bits"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_profile_is_refused_with_its_cause(fields, cause):
    with pytest.raises(ValueError, match=cause):
        to_oci(fields)


@pytest.mark.parametrize(
    ("name", "is_kept"), [("my profile", True), ("my", False), ("mine", False)]
)
def test_only_a_loaded_apparmor_profile_is_kept(tmp_path, monkeypatch, caplog, name, is_kept):
    (tmp_path / "profiles").write_text("other (complain)\nmy profile (enforce)\n")
    monkeypatch.setattr(lsm, "APPARMOR_FS", str(tmp_path))
    lsm.warn_of_missing.cache_clear()
    labels.drop_missing(process := {"apparmorProfile": name})
    assert (bool(process), "runs without it" in caplog.text) == (is_kept, not is_kept)
