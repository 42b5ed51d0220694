"""Editing the text of containerd's configuration."""

import pytest

from snapfs.errors import SnapfsError
from snapfs.node.install import handler

PATHS = handler.HandlerPaths("/opt/snapfs/bin/snapfs-runc", "/run/snapfs/s.sock", "/var/lib/l")
CRI = 'plugins."io.containerd.grpc.v1.cri".containerd'
RUNC = f"""
[{CRI}.runtimes.runc]
  runtime_type = "io.containerd.runc.v2"
  pod_annotations = [
    "example.test/*",
  ]
  [{CRI}.runtimes.runc.options]
    SystemdCgroup = true
"""
USUAL = f"# Ours.\nversion = 2\n[{CRI}]\n  discard_unpacked_layers = true # Small disks.\n{RUNC}"
DUMP = handler.parse(USUAL)


@pytest.mark.parametrize(
    "text",
    [
        *(USUAL, USUAL.rstrip(), USUAL.replace("\n", "\r\n"), f"\ufeff{USUAL}"),
        *(USUAL.replace('"', "'"), f"version = 2{RUNC}", "version = 2\n", "# Nothing.\n", ""),
    ],
)
def test_the_handler_inherits_from_runc_and_removal_gives_back_the_same_text(text):
    new = handler.add(text, DUMP, "runc", PATHS)
    config = handler.parse(new)
    assert handler.runtimes(config)["runc"] == handler.runtimes(DUMP)["runc"]
    added = handler.runtimes(config)["snapfs"]
    assert added["options"] == {"SystemdCgroup": True, "BinaryName": PATHS.wrapper}
    assert added["pod_annotations"] == ["example.test/*", "snapfs.io/*"]
    assert handler.lookup(config, handler.images_key(2))["discard_unpacked_layers"] is False
    assert handler.add(new, config, "runc", PATHS) == new
    assert handler.remove(new) == text


def test_removal_keeps_what_was_edited_in_between():
    more = '[debug]\nlevel = "warn"\n'
    assert handler.remove(handler.add(USUAL, DUMP, "runc", PATHS) + more) == USUAL + more


def test_removal_finds_the_handler_after_a_tool_has_dropped_the_comments():
    bare = handler.add(USUAL, DUMP, "runc", PATHS).replace(handler.ADDED, "")
    assert "snapfs" not in handler.remove(bare)


@pytest.mark.parametrize(
    ("text", "inherit", "cause"),
    [
        ("version = ", "runc", "not valid TOML"),
        ("[plugins.cri]\nx = 1\n", "runc", "version 1"),
        (f"version = 2\n{CRI} = {{snapshotter = 'zfs'}}\n", "runc", "inline tables"),
        (USUAL, "nvidia", "no handler 'nvidia'.* Its handlers are: runc"),
    ],
)
def test_a_file_that_cant_take_the_handler_is_refused(text, inherit, cause):
    with pytest.raises(SnapfsError, match=cause):
        handler.add(text, DUMP, inherit, PATHS)
