"""Mounts a tree with every kind of entry, and compares the mount with the original."""

import errno
import mmap
import os
import random
import shutil
import stat
import struct
import subprocess

import pytest

NOBODY = 65534


def acl(*entries):
    return struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)


def build(root):
    chance = random.Random(1)
    folders = [root]
    for number in range(20):
        folders.append(chance.choice(folders) / f"folder{number}")
        folders[-1].mkdir()
    for number, size in enumerate([0, 1, 4095, 4096, 4097, 131_073, 700_000, 3_000_000] * 2):
        (chance.choice(folders) / f"file{number}").write_bytes(chance.randbytes(size))
    (root / "wide").mkdir()
    # This folder spans several metadata blocks, and listing it takes many FUSE replies.
    for number in range(2500):
        (root / "wide" / f"{number:x}{'n' * (number % 40)}").write_bytes(b"%d" % number)
    for name in (b"\xff\xfe", b"new\nline", b"n" * 255, "é".encode(), b" "):
        (root / os.fsdecode(name)).write_bytes(name)
    with open(root / "sparse", "wb") as file:
        file.seek(1 << 40)
        file.write(b"the end")
    (root / "linked").write_bytes(b"two names")
    os.link(root / "linked", folders[5] / "also linked")
    os.link(root / "linked", root / "wide" / "linked too")
    os.symlink("linked", root / "symlink")
    os.symlink("/nowhere/" + "x" * 3000, root / "dangling")
    os.mkfifo(root / "fifo")
    os.mknod(root / "device", stat.S_IFCHR | 0o666, os.makedev(1, 3))
    os.mknod(root / "big device", stat.S_IFBLK | 0o600, os.makedev(4000, 70_000))
    os.setxattr(root / "linked", "user.binary", b"\0\xff" * 100)
    os.setxattr(root / "linked", "user.empty", b"")
    os.setxattr(root / "linked", "trusted.secret", b"root's")
    os.utime(root / "linked", ns=(0, -1_234_567_891_234))
    os.chown(folders[3], 1234, 5678)
    shutil.copy("/usr/bin/id", root / "id")
    os.chmod(root / "id", 0o4755)
    for name in ("private", "granted"):
        (root / name).write_bytes(b"secret")
        os.chmod(root / name, 0o600)
    rules = acl((1, 6, -1), (2, 4, NOBODY), (4, 0, -1), (16, 4, -1), (32, 0, -1))
    os.setxattr(root / "granted", "system.posix_acl_access", rules)
    os.chmod(root, 0o755)


@pytest.fixture(scope="module")
def trees(tmp_path_factory, cli):
    source, mounted = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("mounted")
    build(source)
    home = tmp_path_factory.mktemp("home")
    env = {f"SNAPFS_{name.upper()}": str(home / name) for name in ("store", "cache", "state")}
    cli("publish", "everything", source, env=env)
    cli("mount", "everything", mounted, "--detach", "--allow-other", env=env)
    yield source, mounted
    cli("unmount", mounted, env=env)


def attributes(path):
    found = os.lstat(path)
    common = found.st_mode, found.st_uid, found.st_gid, found.st_mtime_ns, found.st_rdev
    return common if stat.S_ISDIR(found.st_mode) else (*common, found.st_size, found.st_nlink)


def xattrs(path):
    names = os.listxattr(path, follow_symlinks=False)
    return {name: os.getxattr(path, name, follow_symlinks=False) for name in names}


def read(path, where, size, how):
    if not stat.S_ISREG(os.lstat(path).st_mode):
        return None
    offset = int(where * os.path.getsize(path))
    with open(path, "rb", buffering=0) as file:
        if how == "map" and os.path.getsize(path):
            with mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as mapped:
                return mapped[offset : offset + size]
        if how == "uncached":
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        return os.pread(file.fileno(), size, offset)


def outcome(operation, path, *arguments):
    try:
        return operation(path, *arguments)
    except OSError as error:
        return errno.errorcode[error.errno]


def test_random_operations_match_the_source(trees):
    source, mounted = trees
    paths = sorted(path.relative_to(source) for path in source.rglob("*"))
    varied = [path for path in paths if path.parent.name != "wide"]
    chance = random.Random(2)
    for _ in range(4000):
        path = chance.choice(chance.choice((paths, varied, varied)))
        path /= chance.choice(["", "", "", "", "missing", "x" * 256, f"../{path.name}"])
        where, size = chance.uniform(0, 1.05), int(2 ** chance.uniform(0, 20))
        operation, *arguments = chance.choice(
            [
                (attributes,),
                (xattrs,),
                (os.readlink,),
                (os.getxattr, "user.missing"),
                (lambda folder: sorted(os.listdir(folder)),),
                *((read, where, size, how) for how in ("read", "map", "uncached")),
            ]
        )
        expected = outcome(operation, source / path, *arguments)
        assert outcome(operation, mounted / path, *arguments) == expected, (operation, path)


def test_every_entry_is_listed_once_with_its_own_inode(trees):
    source, mounted = trees
    listed = sorted(path.relative_to(mounted) for path in mounted.rglob("*"))
    assert listed == sorted(path.relative_to(source) for path in source.rglob("*"))
    assert [attributes(mounted / path) for path in listed] == [
        attributes(source / path) for path in listed
    ]
    inodes = {os.lstat(mounted / path).st_ino for path in listed}
    assert len(inodes) == len(listed) - 2  # One file has three names.
    with os.scandir(mounted / "wide") as entries:
        assert all(entry.inode() == os.lstat(entry).st_ino for entry in entries)


def test_listings_have_both_dots(trees):
    _, mounted = trees
    names = subprocess.check_output(["ls", "-f", mounted / "wide"], text=True).split("\n")
    assert names[:2] == [".", ".."]


def test_a_hole_of_a_terabyte_reads_as_zeros(trees):
    with open(trees[1] / "sparse", "rb") as file:
        file.seek((1 << 40) - 3)
        assert file.read() == b"\0\0\0the end"


def test_direct_reads_work(trees):
    source, mounted = trees
    (path,) = source.rglob("file7")
    copy = [
        "dd",
        f"if={mounted / path.relative_to(source)}",
        "iflag=direct",
        "bs=2M",
        "status=none",
    ]
    assert subprocess.check_output(copy) == path.read_bytes()


@pytest.mark.parametrize(
    "change",
    [
        lambda root: (root / "new").touch(),
        lambda root: (root / "linked").write_bytes(b""),
        lambda root: (root / "linked").unlink(),
        lambda root: (root / "linked").chmod(0),
        lambda root: (root / "linked").rename(root / "other"),
        lambda root: os.setxattr(root / "linked", "user.new", b""),
    ],
)
def test_nothing_can_be_changed(trees, change):
    assert outcome(change, trees[1]) == "EROFS"


def as_nobody(folder, *command):
    drop = ["setpriv", f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups"]
    return subprocess.run([*drop, *command], cwd=folder, capture_output=True, text=True)


def test_the_kernel_checks_modes_and_acls(trees):
    _, mounted = trees
    assert as_nobody(mounted, "cat", "linked").stdout == "two names"
    assert as_nobody(mounted, "cat", "granted").stdout == "secret"
    assert "Permission denied" in as_nobody(mounted, "cat", "private").stderr


def test_programs_run_but_gain_no_privilege_and_devices_stay_shut(trees):
    _, mounted = trees
    assert as_nobody(mounted, "./id", "-u").stdout == f"{NOBODY}\n"
    assert outcome(open, mounted / "device") == "EACCES"


def test_df_shows_the_snapshots_size(trees):
    found = os.statvfs(trees[1])
    assert found.f_blocks * found.f_frsize > 1 << 40
    assert (found.f_bfree, found.f_namemax) == (0, 255)
