"""`publish --rootfs`, from each kind of input to an extracted tree."""

import gzip
import json
import os
import random
import stat
import subprocess
import tarfile

import pytest
import zstandard

import snapfs
from snapfs.errors import SnapfsError
from snapfs.oci import RootfsSource, blobs
from snapfs.oci.manifest import blob_name, choose
from snapfs.settings import load
from tests.mount.test_semantics import acl
from tests.oci.archives import (
    ARCHITECTURE,
    Layout,
    configuration,
    docker_save,
    file,
    folder,
    hardlink,
    member,
    symlink,
    tar,
)

NOISE = random.Random(0).randbytes(1_500_000)
CAPABILITY = b"\x01\x00\x00\x02\x00\x20\x00\x00" + bytes(12)
BASE = tar(
    folder("./", mode=0o711),
    folder("usr"),
    folder("usr/lib", uid=7, gid=8),
    symlink("lib", "usr/lib"),
    file("usr/lib/big", NOISE),
    file("usr/ping", b"p", mode=0o4755, pax_headers={
        "SCHILY.xattr.security.capability": CAPABILITY.decode(),
        "SCHILY.xattr.user.binary": "\udcff\0\udc80",
    }),
    file("secret", b"deleted by the next layer"),
    folder("var"),
    file("var/old", b"old"),
    file("one", b"linked"),
    hardlink("two", "/one"),
    hardlink("three", "./one"),
    member("null", tarfile.CHRTYPE, devmajor=1, devminor=3),
    member("fifo", tarfile.FIFOTYPE),
    file("caf\udce9", b"not UTF-8"),
    file("n" * 200, b"long"),
)  # fmt: skip
TOP = tar(
    file("var/new", b"new"),
    file("var/.wh..wh..opq"),
    file(".wh.secret"),
    file("lib/through", b"a symlink"),
    file("one", b"replaced"),
    file("no/parents/here", b"implied"),
)


def listing(root):
    """Return every property of a tree that its image determines."""
    found, inodes = {}, {}
    for path in [root, *sorted(root.rglob("*"))]:
        facts = path.lstat()
        regular = stat.S_ISREG(facts.st_mode)
        found[str(path.relative_to(root))] = (
            path.read_bytes() if regular else os.readlink(path) if path.is_symlink() else None,
            *(facts.st_mode, facts.st_uid, facts.st_gid, facts.st_rdev),
            regular and facts.st_mtime_ns,
            inodes.setdefault(facts.st_ino, path.relative_to(root)),
            regular and {name: os.getxattr(path, name) for name in os.listxattr(path)},
        )
    return found


def publish(spec, ref="image"):
    return snapfs.Client().publish(ref, rootfs=str(spec))


def identify(spec):
    with RootfsSource(spec, load()) as rootfs:
        return rootfs.origin()


def extracted(spec, where):
    publish(spec)
    snapfs.Client().extract("image", where)
    return listing(where / "rootfs")


def by_umoci(layout, where):
    command = ["umoci", "unpack", "--image", f"{layout.path}:latest", where]
    subprocess.run(command, check=True, capture_output=True, umask=0o022)
    return listing(where / "rootfs")


@pytest.fixture
def layout(tmp_path):
    return Layout(tmp_path / "layout")


def test_an_image_comes_out_as_umoci_unpacks_it(layout, tmp_path):
    ours = extracted(layout.add(BASE, TOP), tmp_path / "ours")
    assert ours == by_umoci(layout, tmp_path / "theirs")
    assert (ours["two"][0], ours["usr/lib/through"][0]) == (b"linked", b"a symlink")


def random_layer(rng, tree):
    """Return a random layer like a builder's, and apply it to `tree`, a dict of path to type."""
    members, added = [folder(".")], set()
    for _ in range(12):
        parent = rng.choice(sorted(path for path, kind in tree.items() if kind == "folder"))
        name = rng.choice("abc")
        path, kind = (
            f"{parent}/{name}",
            rng.choice(["folder"] * 3 + ["file", "link", "sym", "gone"]),
        )
        files = sorted(p for p in tree if tree[p] == "file" and not f"{p}/".startswith(f"{path}/"))
        if any(f"{p}/".startswith(f"{path}/") for p in added) or (kind == "link" and not files):
            continue
        added.update([path, *files[:1]] if kind == "link" else [path])
        opaque = kind == "folder" and rng.random() < 0.3
        if opaque or kind != "folder":
            for old in [old for old in tree if f"{old}/".startswith(f"{path}/")]:
                del tree[old]
        if kind == "gone":
            members.append(file(f"{parent}/.wh.{name}"))
            continue
        tree[path] = kind
        if kind == "folder":
            members.append(folder(path, mode=rng.choice([0o700, 0o1777]), gid=rng.randrange(3)))
            members += [file(f"{path}/.wh..wh..opq")] * opaque
        elif kind == "file":
            members.append(file(path, rng.randbytes(20), uid=rng.randrange(3)))
        else:
            members.append(symlink(path, "/a") if kind == "sym" else hardlink(path, files[0]))
    return tar(*members)


@pytest.mark.parametrize("seed", range(8))
def test_random_images_come_out_as_umoci_unpacks_them(seed, layout, tmp_path):
    rng, tree = random.Random(seed), {".": "folder"}
    layout.add(*(random_layer(rng, tree) for _ in range(5)))
    assert extracted(layout, tmp_path / "ours") == by_umoci(layout, tmp_path / "theirs")


def in_parts(compress):
    return lambda data: compress(data[:700]) + compress(data[700:])


def test_every_form_of_an_image_gives_the_same_snapshot(tmp_path):
    layers, settings = (TOP, BASE, TOP), {"Cmd": ["serve"], "User": "7"}
    skippable = b"\x50\x2a\x4d\x18\x02\0\0\0hi"
    forms = {
        "layer.v1.tar": bytes,
        "layer.v1.tar+gzip": in_parts(gzip.compress),
        "layer.v1.tar+zstd": lambda data: skippable + in_parts(zstandard.compress)(data),
    }
    specs = [
        Layout(tmp_path / kind).add(*layers, kind=kind, compress=compress, **settings)
        for kind, compress in forms.items()
    ]
    for name, new, compress in (("old", 0, bytes), ("new", 1, bytes), ("a:b", 1, gzip.compress)):
        (tmp_path / name).write_bytes(compress(docker_save(layers, new, **settings)))
        specs += [f"docker-archive:{tmp_path / name}"]
    specs += [specs[-1] + ":app:v1"]
    assert len({publish(spec)["id"] for spec in specs}) == 1
    assert len({identify(str(spec)) for spec in specs}) == 1


@pytest.mark.parametrize("compress", [gzip.compress, zstandard.compress])
def test_a_compressed_archive_is_read_three_times_at_most(compress, layout, monkeypatch):
    layers = [tar(file(f"{n}", NOISE[n : n + 50_000])) for n in range(20)]
    layout.add(*layers, *layers[:5])
    paths = sorted(path for path in layout.path.rglob("*") if path.is_file())
    members = (file(str(path.relative_to(layout.path)), path.read_bytes()) for path in paths)
    archive = plain(layout, compress(tar(*members)))
    passes, decompressed = [], blobs.decompressed
    monkeypatch.setattr(blobs, "decompressed", lambda it: passes.append(1) or decompressed(it))
    assert publish(f"oci-archive:{archive}")["id"] == publish(layout)["id"]
    assert len(passes) <= 3


def test_a_sparse_tar_through_a_pipe_equals_its_directory(cli, tmp_path):
    (root := tmp_path / "root").mkdir()
    (root / ".wh.kept").write_text("a plain tar has no whiteouts")
    with open(root / "sparse", "wb") as sparse:
        sparse.seek(1 << 20)
        sparse.write(b"middle")
        sparse.truncate(3 << 20)
    command = ["tar", "-cSz", "--format=posix", "-C", root, "."]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as packer:
        cli("publish", "piped", "--rootfs", "/dev/stdin", stdin=packer.stdout)
    cli("extract", "piped", tmp_path / "piped")
    assert listing(tmp_path / "piped/rootfs") == listing(root) == extracted(root, tmp_path / "dir")


@pytest.mark.parametrize("option", ["--label=backup", "--listed-incremental=state"])
def test_a_labelled_or_incremental_tar_equals_its_directory(option, tmp_path):
    (root := tmp_path / "root").mkdir()
    for name in ("short", "long" * 40):
        (root / name).mkdir()
        (root / name / "file").write_text(name)
        os.utime(root / name / "file", (5, 5))
    subprocess.run(["tar", "-cf", "x.tar", option, "-C", root, "."], cwd=tmp_path, check=True)
    assert extracted(tmp_path / "x.tar", tmp_path / "out") == listing(root)


@pytest.mark.parametrize("kind", ["access", "default"])
def test_a_tars_acls_are_kept_or_warned_of(kind, cli, tmp_path):
    (root := tmp_path / "root").mkdir()
    name = f"system.posix_acl_{kind}"
    os.setxattr(root, name, acl((1, 7, -1), (2, 4, 1234), (4, 5, -1), (16, 5, -1), (32, 0, -1)))
    for ref, options, warnings in (("text", [], 1), ("kept", ["--xattrs"], 0)):
        subprocess.run(
            ["tar", "--acls", *options, "-cf", tmp_path / ref, "-C", root, "."], check=True
        )
        assert cli("publish", ref, "--rootfs", tmp_path / ref).stderr.count("--xattrs") == warnings
    cli("extract", "kept", tmp_path / "out")
    assert os.getxattr(tmp_path / "out/rootfs", name) == os.getxattr(root, name)


def test_images_share_chunks_without_sharing_a_layer(layout):
    layout.add(tar(file("a", NOISE)), tag="one").add(tar(file("b/c", NOISE)), tag="two")
    assert publish(f"{layout}:one")["uploaded_bytes"] > len(NOISE)
    assert publish(f"{layout}:two")["uploaded_bytes"] < len(NOISE) / 50


def test_what_a_later_layer_deletes_is_never_uploaded(layout):
    layout.add(tar(file("secret", NOISE)), tar(file(".wh.secret")))
    assert publish(layout)["uploaded_bytes"] < len(NOISE) / 50


def test_a_layer_may_end_without_padding_or_end_marker(layout, tmp_path):
    layout.add(tar(file("a", b"short"))[:517], b"")
    assert extracted(layout, tmp_path / "out")["a"][0] == b"short"


@pytest.mark.parametrize("zeros", [512, 700, 1024, 3 << 20])
def test_a_tar_may_end_in_any_run_of_zeros(zeros, layout, tmp_path):
    spec = plain(layout, tar(file("a"))[:512] + bytes(zeros))
    assert set(extracted(spec, tmp_path / "out")) == {".", "a"}


def test_a_layer_ends_at_two_blocks_of_zeros_as_for_a_runtime(layout, tmp_path):
    layout.add(tar(folder("."), file("a"))[:2048] + tar(file("b")))
    assert extracted(layout, tmp_path / "ours") == by_umoci(layout, tmp_path / "theirs")


def index_of(layout, *architectures):
    items = [
        layout.manifest([tar(file(name))], architecture=name)
        | {"platform": {"os": "linux", "architecture": name}}
        for name in architectures
    ]
    return layout.tag(layout.blob("index.v1+json", {"manifests": items}))


def test_an_index_gives_this_machines_platform(layout, tmp_path):
    spec = index_of(layout, "s390x", ARCHITECTURE, "riscv64")
    assert set(extracted(spec, tmp_path / "out")) == {".", ARCHITECTURE}


def test_an_artifact_without_a_platform_is_passed_over(layout, tmp_path):
    empty = layout.blob("", {}) | {"mediaType": "application/vnd.oci.empty.v1+json"}
    artifact = layout.blob("manifest.v1+json", {"config": empty, "layers": []})
    index = layout.blob(
        "index.v1+json", {"manifests": [artifact, layout.manifest([tar(file("a"))])]}
    )
    assert set(extracted(layout.tag(index), tmp_path / "out")) == {".", "a"}

    def read(item):
        return json.loads((layout.path / blob_name(item["digest"])).read_bytes())

    assert choose(index, read)["layers"]  # This is how a pull from a registry chooses.


def saved_for_platforms(layout, *architectures, without=None):
    """Return what `docker save` writes for several platforms: manifest.json has only the first."""
    index_of(layout, *architectures).tag(layout.tagged[0], "v1")
    layout.tagged[0]["annotations"] = {"io.containerd.image.name": "docker.io/library/app:v2"}
    layout.tag(layout.tagged.pop(), "v1")
    layer = tar(file(architectures[0]))
    config = json.dumps(configuration([layer], architectures[0])).encode()
    config, layer = (
        str(layout.file_of(data).relative_to(layout.path))
        for data in (config, gzip.compress(layer, 1, mtime=0))
    )
    listed = [{"Config": config, "RepoTags": ["app:v1", "app:v2"], "Layers": [layer]}]
    (layout.path / "manifest.json").write_text(json.dumps(listed))
    if without:
        layout.file_of(gzip.compress(tar(file(without)), 1, mtime=0)).unlink()
    paths = sorted(path for path in layout.path.rglob("*") if path.is_file())
    members = (file(str(path.relative_to(layout.path)), path.read_bytes()) for path in paths)
    return f"docker-archive:{plain(layout, tar(*members))}"


@pytest.mark.parametrize("tag", ["", ":v1", ":app:v2"])
def test_a_saved_archive_gives_a_platform_that_only_its_index_lists(tag, layout, tmp_path):
    spec = saved_for_platforms(layout, "s390x", ARCHITECTURE) + tag
    assert set(extracted(spec, tmp_path / "out")) == {".", ARCHITECTURE}


@pytest.mark.parametrize("second", ["in its index", "a variant", "the same", "a signature"])
def test_the_first_image_wins_where_the_second_is_no_rival(second, layout, tmp_path):
    one, two = (layout.manifest([tar(file(name))]) for name in ("one", "two"))
    for item in {
        "in its index": [layout.blob("index.v1+json", {"manifests": [one, two]})],
        "a variant": [one, two | {"platform": {"variant": "v3"}}],
        "the same": [one, one],
        "a signature": [one, layout.manifest([b"{}"], kind="signature")],
    }[second]:
        layout.tag(item, None)
    assert set(extracted(layout, tmp_path / "out")) == {".", "one"}


def test_identify_sees_an_edit_that_keeps_size_and_time(tmp_path):
    (path := tmp_path / "app.py").write_text("one")
    before, facts = identify(str(tmp_path)), path.stat()
    assert identify(str(tmp_path)) == before
    while path.stat().st_ctime_ns == facts.st_ctime_ns:
        path.write_text("two")
        os.utime(path, ns=(facts.st_atime_ns, facts.st_mtime_ns))
    assert identify(str(tmp_path)) != before


def changed(layout, change):
    layout.add(BASE, kind="layer.v1.tar", compress=bytes)
    layout.file_of(BASE).write_bytes(change(BASE))
    return layout


def plain(layout, data):
    (path := layout.path.parent / "rootfs.tar").write_bytes(data)
    return path


def declaring(size, kind=tarfile.REGTYPE):
    return member("huge", kind, size=size)[0].tobuf(tarfile.GNU_FORMAT) + bytes(1024)


BAD = {
    "layer 1 .* is truncated": lambda at: changed(at, lambda data: data[:-5000]),
    "its digest should be": lambda at: changed(at, lambda data: data.replace(b"next", b"last")),
    "its diff id should be": lambda at: at.add(BASE, config=configuration([TOP])),
    "1 layers, but 2 diff ids": lambda at: at.add(BASE, config=configuration([BASE, TOP])),
    "media type .*encrypted": lambda at: at.add(BASE, kind="layer.v1.tar+encrypted"),
    "is for linux/s390x, and": lambda at: at.add(BASE, architecture="s390x"),
    "is for linux/riscv64, linux/s390x": lambda at: index_of(at, "s390x", "riscv64"),
    "it is for linux/s390x": lambda at: saved_for_platforms(
        at, "s390x", ARCHITECTURE, without=ARCHITECTURE
    ),
    "several images.*: a, b": lambda at: at.add(BASE, tag="a").add(TOP, tag="b"),
    "no tag tells them apart": lambda at: at.add(BASE, tag=None).add(TOP, tag=None),
    "no single image tagged v2.*latest": lambda at: f"{at.add(BASE)}:v2",
    "lacks a field": lambda at: at.add(BASE, Cmd="not a list"),
    "not a sha256": lambda at: at.tag(at.manifest([]) | {"digest": "sha256:../../x"}),
    "leads outside": lambda at: at.add(tar(file("a/../../x"))),
    r"\.\./x leads outside": lambda at: at.add(tar(hardlink("a", "../x"))),
    "not a file of the image": lambda at: at.add(tar(symlink("e", "/bin"), hardlink("a", "e/sh"))),
    "loop of symbolic links": lambda at: at.add(tar(symlink("a", "a"), file("a/b"))),
    "over 255 bytes": lambda at: at.add(tar(file("n" * 256))),
    "unpacks to more than 8.0 GiB": lambda at: at.add(declaring(9 << 30)),
    "header over the limit": lambda at: at.add(declaring(1 << 30, tarfile.XHDTYPE)),
    "damaged tar header": lambda at: plain(at, BASE[:1024] + b"x" * 512 + BASE[1536:]),
    "after the zeros .* 1,024": lambda at: plain(at, BASE[:1024] + bytes(512) + BASE[1536:]),
    "layer 1 .* after the zeros": lambda at: at.add(BASE[:1024] + bytes(512) + BASE[1536:]),
    "several tars in a row": lambda at: plain(at, TOP + TOP),
    "no tar at all": lambda at: plain(at, bytes(2 << 20) + b"a disk image"),
    "truncated": lambda at: plain(at, BASE[:1024]),
    "is truncated": lambda at: plain(at, BASE[:100_000]),
    "it is truncated": lambda at: plain(at, gzip.compress(BASE)[:-4]),
    ": it is truncated": lambda at: plain(at, zstandard.compress(BASE)[:-4]),
    "not a tar archive": lambda at: plain(at, b"FROM debian\n" * 100),
    "xz format": lambda at: plain(at, b"\xfd7zXZ\0"),
    "Put docker-archive: before": lambda at: plain(at, docker_save([TOP], new=False)),
    "a saved image": lambda at: plain(at, tar(file("manifest.json"), file("0/layer.tar"))),
    "neither an OCI layout": lambda at: f"docker-archive:{plain(at, TOP)}",
    "Give it as oci:": lambda at: at.add(BASE).path,
    "give docker://HOST": lambda at: "debian:12",
}  # fmt: skip


@pytest.mark.parametrize("message", BAD)
def test_bad_input_names_its_cause_and_publishes_nothing(message, layout, home):
    with pytest.raises(SnapfsError, match=message):
        publish(BAD[message](layout))
    assert not list(home.glob("store/refs/*/*")) + list(home.glob("store/snapshots/*"))
