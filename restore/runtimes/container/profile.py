"""Turning a seccomp profile in Docker's format into the one in an OCI configuration, with no I/O.

Docker's format adds conditions to OCI's: a rule may apply only with some capabilities, on some
architectures or from some kernel on. They are decided here, as Docker does before it calls runc.
"""

import json
import logging
import re
from collections.abc import Collection
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from snapfs.restore.description import Json

log = logging.getLogger(__name__)

# For each machine, its name in a rule's `arches`, and libseccomp's name for it.
_MACHINES = {
    "x86_64": ("amd64", "SCMP_ARCH_X86_64"),
    "aarch64": ("arm64", "SCMP_ARCH_AARCH64"),
    "ppc64le": ("ppc64le", "SCMP_ARCH_PPC64LE"),
    "riscv64": ("riscv64", "SCMP_ARCH_RISCV64"),
    "s390x": ("s390x", "SCMP_ARCH_S390X"),
}
# These keys don't change which calls are allowed. runc before 1.2 refuses any `flags`, and Podman
# writes an errno's name beside its number.
_UNUSED_KEYS = ("comment", "flags", "listenerPath", "listenerMetadata", "defaultErrno", "errno")
# If a profile kills one of runc's threads, the others wait for it for ever. So an action that kills
# a thread becomes the one that kills its whole process.
_WIDENED = dict.fromkeys(("SCMP_ACT_KILL", "SCMP_ACT_KILL_THREAD"), "SCMP_ACT_KILL_PROCESS")

_Action = Literal[
    "SCMP_ACT_ALLOW",
    "SCMP_ACT_ERRNO",
    "SCMP_ACT_KILL",
    "SCMP_ACT_KILL_PROCESS",
    "SCMP_ACT_KILL_THREAD",
    "SCMP_ACT_LOG",
    "SCMP_ACT_NOTIFY",
    "SCMP_ACT_TRACE",
    "SCMP_ACT_TRAP",
]
_Operator = Literal[
    "SCMP_CMP_EQ",
    "SCMP_CMP_GE",
    "SCMP_CMP_GT",
    "SCMP_CMP_LE",
    "SCMP_CMP_LT",
    "SCMP_CMP_MASKED_EQ",
    "SCMP_CMP_NE",
]
_Architecture = Annotated[str, Meta(pattern=r"^SCMP_ARCH_[A-Z0-9_]+$")]
_Errno = Annotated[int, Meta(ge=0, le=4095)]
_Word = Annotated[int, Meta(ge=0)]


class _Comparison(Struct, rename="camel", kw_only=True):
    index: Annotated[int, Meta(ge=0, le=5)] = 0
    value: _Word = 0
    value_two: _Word = 0
    op: _Operator

    def __post_init__(self) -> None:
        if max(self.value, self.value_two) >> 64:
            raise ValueError("A value has more than 64 bits")


class _Conditions(Struct, rename="camel", frozen=True):
    caps: tuple[str, ...] = ()
    arches: tuple[str, ...] = ()
    min_kernel: Annotated[str, Meta(pattern=r"^(\d{1,3}\.\d{1,3})?$")] = ""


class _CallRule(Struct, rename="camel"):
    action: _Action
    name: str = ""
    names: list[Annotated[str, Meta(min_length=1)]] = []
    errno_ret: _Errno | None = None
    args: list[_Comparison] = []
    includes: _Conditions = _Conditions()
    excludes: _Conditions = _Conditions()

    def __post_init__(self) -> None:
        if self.name and self.names:
            raise ValueError("A rule has both `name` and `names`")


class _ArchitectureFamily(Struct, rename="camel"):
    architecture: _Architecture
    sub_architectures: list[_Architecture] = []


class _DockerProfile(Struct, rename="camel"):
    default_action: _Action
    default_errno_ret: _Errno | None = None
    architectures: list[_Architecture] = []
    arch_map: list[_ArchitectureFamily] = []
    syscalls: list[_CallRule] = []

    def __post_init__(self) -> None:
        if self.architectures and self.arch_map:
            raise ValueError("It has both `architectures` and `archMap`")
        if "SCMP_ACT_NOTIFY" in (self.default_action, *(rule.action for rule in self.syscalls)):
            raise ValueError("It uses SCMP_ACT_NOTIFY, whose listener can't be part of a snapshot")


_KEYS = {
    key.lower(): key
    for shape in (_Comparison, _Conditions, _CallRule, _ArchitectureFamily, _DockerProfile)
    for key in (*shape.__struct_encode_fields__, *_UNUSED_KEYS)
}


def to_oci(data: bytes, capabilities: Collection[str], machine: str, release: str) -> Json:
    """Return `linux.seccomp` for a container with these capabilities. Raises ValueError.

    `machine` and `release` are as `uname` gives them.
    """
    profile = _parse(data)
    arch, native = _MACHINES.get(machine, (machine, ""))

    def tests(conditions: _Conditions) -> list[bool]:
        results = [name in capabilities for name in conditions.caps]
        if conditions.arches:
            results.append(arch in conditions.arches)
        if conditions.min_kernel:
            results.append(_version(release) >= _version(conditions.min_kernel))
        return results

    rules = [
        _present(
            names=[rule.name] if rule.name else rule.names,
            action=_WIDENED.get(rule.action, rule.action),
            errnoRet=rule.errno_ret,
            args=msgspec.to_builtins(rule.args),
        )
        for rule in profile.syscalls
        if (rule.name or rule.names) and all(tests(rule.includes)) and not any(tests(rule.excludes))
    ]
    families = [family for family in profile.arch_map if family.architecture == native]
    mapped = [name for family in families for name in (native, *family.sub_architectures)]
    return _present(
        defaultAction=_WIDENED.get(profile.default_action, profile.default_action),
        defaultErrnoRet=profile.default_errno_ret,
        architectures=profile.architectures or mapped,
        syscalls=rules,
    )


def _parse(data: bytes) -> _DockerProfile:
    unknown: set[str] = set()

    def as_docker_reads(fields: Json) -> Json:
        """Docker ignores the case of a key, and takes null for a missing value."""
        unknown.update(key for key in fields if key.lower() not in _KEYS)
        return {_KEYS.get(k.lower(), k): value for k, value in fields.items() if value is not None}

    try:
        parsed = json.loads(data, object_hook=as_docker_reads)
    except RecursionError:
        raise ValueError("It is nested too deeply") from None
    except ValueError as error:
        raise ValueError(f"It is not JSON: {error}") from None
    try:
        profile = msgspec.convert(parsed, _DockerProfile)
    except msgspec.ValidationError as error:
        raise ValueError(str(error)[:300]) from None
    if unknown:
        names = ", ".join(map(repr, sorted(unknown)))[:200]
        log.warning("the seccomp profile's unknown keys are ignored: %s. Check for typos.", names)
    return profile


def _version(text: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", text)[:2]]


def _present(**fields: Any) -> Json:
    return {key: value for key, value in fields.items() if value not in (None, [])}
