"""Snapshots from a worker with AppArmor or SELinux, made by editing a real dump."""

import shutil

import pytest

import snapfs
from snapfs.restore.criu import images, lsm
from snapfs.restore.criu.fields import (
    APPARMOR,
    SELINUX,
    CoreEntry,
    CredsEntry,
    InventoryEntry,
    ThreadCoreEntry,
)

THREADS = "import threading; threading.Thread(target=threading.Event().wait).start()"


def only_entry(path, kind):
    (entry,) = images.entries(kind, path.read_bytes())
    return entry


def profiles(folder):
    cores = (only_entry(path, "core") for path in folder.glob("core-*.img"))
    creds = (core.message(CoreEntry.THREAD_CORE).message(ThreadCoreEntry.CREDS) for core in cores)
    return [item.text(CredsEntry.LSM_PROFILE) for item in creds]


def confine(folder, kind, profile):
    inventory = only_entry(folder / "inventory.img", "inventory")
    edited = inventory.edited({InventoryEntry.LSMTYPE: kind})
    images.write(folder, "inventory.img", "inventory", [edited])
    for path in folder.glob("core-*.img"):
        thread = (core := only_entry(path, "core")).message(CoreEntry.THREAD_CORE)
        creds = thread.message(ThreadCoreEntry.CREDS).edited({CredsEntry.LSM_PROFILE: profile})
        thread = thread.edited({ThreadCoreEntry.CREDS: creds})
        images.write(folder, path.name, "core", [core.edited({CoreEntry.THREAD_CORE: thread})])


@pytest.fixture
def dump(puppets, tmp_path):
    puppets.stored(f"{THREADS}; os.setgroups([5, 6])")
    snapfs.Client().extract("it", tmp_path / "tree")
    return tmp_path / "tree/memory"


@pytest.mark.parametrize(
    ("kind", "profile"), [(APPARMOR, "first-worker"), (SELINUX, "u:r:first_worker_t:s0")]
)
def test_a_profile_that_the_worker_lacks_is_left_out_with_a_warning(puppets, dump, kind, profile):
    confine(dump, kind, profile.encode())
    puppets.cli("publish", "it", "--memory", dump)
    said = puppets.cli("restore", "it", "--detach").stderr
    assert said.count(f"{profile}, which this worker lacks") == 1
    (replica,) = puppets.cli.json("ps")
    assert puppets.ask(replica["pid"], "os.getgroups(), threading.active_count()") == ([5, 6], 2)


def test_a_profile_that_the_worker_has_is_kept(dump, tmp_path, monkeypatch, caplog):
    (tmp_path / "profiles").write_text("web (enforce)\ndocker-default (enforce)\n")
    monkeypatch.setattr(lsm, "APPARMOR_FS", str(tmp_path))
    for profile, is_kept in (b"web", True), (b"web//&docker-default", True), (b"docker", False):
        shutil.copytree(dump, staged := tmp_path / "staged", dirs_exist_ok=True)
        confine(staged, APPARMOR, profile)
        caplog.clear()
        lsm.adapt(str(staged))
        assert profiles(staged) == [profile if is_kept else b""] * 2
        assert bool(caplog.records) != is_kept
