"""`publish --rootfs docker://`: what it asks a real registry for, and what it survives."""

import gzip
import json
import os
import signal
import subprocess
import threading
import time
from email.utils import formatdate
from types import SimpleNamespace

import pytest

import snapfs
from snapfs.errors import SnapfsError
from snapfs.oci.registry import downloads
from snapfs.store import retry
from tests.oci.archives import ARCHITECTURE, OCI, Layout, digest, file, tar
from tests.oci.registry.servers import LAYERS, asked, pull
from tests.ports import free_port

BIG, *SMALL = (digest(gzip.compress(layer, 1, mtime=0)) for layer in LAYERS)


@pytest.fixture
def layout(tmp_path):
    return Layout(tmp_path / "layout")


@pytest.fixture
def altering(front, plain):
    """Have `change(request, status, body, headers)` answer the requests that end in `suffix`."""

    def install(suffix, change, without=()):
        front.answer.fault = lambda request: (
            request.path.endswith(suffix)
            and change(request, *request.upstream(plain.port, without))
        )

    return install


def test_an_image_has_its_layouts_id_and_then_costs_only_its_manifest(front, expected, image, home):
    first = pull(front)
    assert first["id"] == expected and asked(front) == ["manifests"] + ["blobs"] * 4
    again = pull(front, f"team/app:other@{image.tagged[0]['digest']}")
    assert asked(front) == ["manifests"]
    assert again | {"uploaded_bytes": 0} == first | {"new_bytes": 0, "uploaded_bytes": 0}
    assert not [thread for thread in threading.enumerate() if thread.name == "pull"]


@pytest.mark.parametrize("harm", ["missing", "damaged"])
def test_publishing_again_repairs_a_snapshot(harm, front, expected, home, cli, tmp_path):
    pull(front)
    pack = max((p for p in home.glob("store/packs/**/*") if p.is_file()), key=os.path.getsize)
    data = pack.read_bytes()
    pack.unlink()
    if harm == "damaged":
        pack.write_bytes(data[:5000] + bytes(100) + data[5100:])
        cli.fails("verify", "image")
    assert pull(front)["new_bytes"] > 0
    elsewhere = snapfs.Client(cache=tmp_path / "cache")
    assert elsewhere.extract("image", tmp_path / "out")["id"] == expected


def test_a_moved_tag_is_pulled_again_in_any_format(plain, layout, tmp_path):
    layers = tar(file("a", b"1")), tar(file("b")), tar(file("a", b"1"))
    for tag, options in enumerate(
        [[], ["--format=v2s2"], ["--dest-compress-format=zstd", "--dest-compress"]]
    ):
        plain_tar = {"kind": "layer.v1.tar", "compress": bytes}
        layout.add(*layers, tar(file(f"{tag}")), tag=f"{tag}", **plain_tar)
        plain.push(f"{layout.path}:{tag}", "moving", *options)
        local = snapfs.Client().publish("local", rootfs=f"{layout}:{tag}")
        assert pull(plain, "moving")["id"] == local["id"]


def index_of(layout, *platforms):
    items = []
    for platform in platforms:
        architecture, _, variant = platform.partition("/")
        item = layout.manifest([tar(file(platform))], architecture=architecture)
        fields = {"os": "linux", "architecture": architecture, "variant": variant}
        items.append(item | {"platform": fields})
    index = {"schemaVersion": 2, "mediaType": f"{OCI}index.v1+json", "manifests": items}
    return layout.tag(layout.blob("index.v1+json", index))


def test_an_index_gives_the_plainest_variant_for_this_machine(front, plain, layout, tmp_path):
    index_of(layout, "s390x", f"{ARCHITECTURE}/v9", ARCHITECTURE, f"{ARCHITECTURE}/v3")
    plain.push(f"{layout.path}:latest", "multi")
    assert pull(front, "multi")["id"] == snapfs.Client().publish("a", rootfs=str(layout))["id"]
    assert asked(front) == ["manifests", "manifests", "blobs", "blobs"]
    snapfs.Client().extract("image", tmp_path / "out")
    assert (tmp_path / "out/rootfs" / ARCHITECTURE).is_file()
    pull(front, "multi")
    assert asked(front) == ["manifests", "manifests"]


@pytest.mark.parametrize("kind", ["index", "manifest"])
def test_an_image_for_another_platform_is_refused_before_its_layers(kind, front, plain, layout):
    if kind == "index":
        index_of(layout, "s390x", "unknown")
    else:
        layout.add(tar(file("a")), architecture="s390x")
    plain.push(f"{layout.path}:latest", f"foreign:{kind}")
    with pytest.raises(SnapfsError, match=r"it is for linux/s390x.*, and this machine.*--platform"):
        pull(front, f"foreign:{kind}")
    assert asked(front).count("blobs") == (kind == "manifest")


@pytest.mark.parametrize(
    ("name", "message"),
    {
        "team/app:v9": "has no tag v9 of team/app.*Check the name and the tag",
        "team/none": "has no tag latest of team/none",
        f"team/app@{digest(b'')}": "has no digest sha256:e3b0",
    }.items(),
)
def test_a_missing_image_is_named(name, message, plain):
    with pytest.raises(snapfs.NotFoundError, match=message):
        pull(plain, name)


def test_an_unreachable_host_is_named(monkeypatch):
    monkeypatch.setattr(retry, "FIRST_CONTACT_DEADLINE", 0.1)
    server = SimpleNamespace(host=f"127.0.0.1:{free_port()}")
    with pytest.raises(SnapfsError, match=f"{server.host} failed: Connection refused.*its address"):
        pull(server)


def test_layers_download_at_once_and_are_read_meanwhile(front, altering, expected, monkeypatch):
    together, reading = threading.Barrier(len(LAYERS), timeout=60), threading.Event()
    original = downloads.Downloads.read

    def read(self, name):
        for block in original(self, name):
            reading.set()
            yield block

    def hold(request, status, body, headers):
        together.wait()
        request.reply(status, body, headers, cut=-1)
        assert reading.wait(60)  # No layer is whole until one is being read.
        return request.wfile.write(body[-1:])

    monkeypatch.setattr(downloads.Downloads, "read", read)
    altering((BIG, *SMALL), hold)
    assert pull(front)["id"] == expected and asked(front).count("blobs") == 4


def test_a_broken_download_resumes_where_it_stopped(front, altering, expected):
    altering(BIG, lambda request, *reply: request.reply(*reply, cut=600_000))
    assert pull(front)["id"] == expected
    ranges = [headers.get("Range") for path, headers in front.seen if BIG in path]
    assert ranges == [None, "bytes=600000-", "bytes=1200000-"]


@pytest.mark.parametrize("length", [{}, {"Content-Length": None}])
def test_a_server_may_ignore_the_range(length, front, altering, expected):
    cuts = [1 << 30, 300_000, 700_000]

    def cut(request, status, body, headers):
        return request.reply(status, body, headers | length, cut=cuts.pop())

    altering(BIG, cut, without=["Range"])
    assert pull(front)["id"] == expected and not cuts


def test_a_download_without_progress_ends(front, altering, monkeypatch):
    monkeypatch.setenv("SNAPFS_RETRY_DEADLINE", "0.3s")
    altering(BIG, lambda request, *reply: request.reply(*reply, cut=1000), without=["Range"])
    with pytest.raises(SnapfsError, match=r"registry is unavailable.*broke off"):
        pull(front)


def test_a_rate_limit_is_waited_out(front, expected):
    times = []

    def limit(request):
        times.append(time.monotonic())
        if len(times) == 1:
            return request.reply(429, headers={"Retry-After": "1"})
        return len(times) == 3 and request.reply(503)

    front.answer.fault = limit
    assert pull(front)["id"] == expected and times[1] - times[0] >= 1


@pytest.mark.parametrize("wait", ["21600", "date"])
def test_a_long_rate_limit_fails_at_once(wait, front):
    wait = formatdate(time.time() + 21600, usegmt=True) if wait == "date" else wait
    front.answer.fault = lambda request: request.reply(429, headers={"Retry-After": wait})
    with pytest.raises(SnapfsError, match=r"limits the rate.* wait of 21\d\d\d s.*A login may"):
        pull(front)
    assert len(front.seen) == 1


def edited(change):
    """Answer with a changed body. The length follows it, and the digest in the header is gone."""

    def answer(request, status, body, headers):
        return request.reply(status, change(body), {"Content-Type": headers["Content-Type"]})

    return answer


def with_fields(**fields):
    return edited(lambda body: json.loads(body) | fields)


def replying(*reply, **options):
    return lambda request, *_: request.reply(*reply, **options)


def enlarged(body):
    manifest = json.loads(body)
    manifest["layers"][0]["size"] = 1 << 60
    return manifest


def described(kind, size):
    return {"mediaType": OCI + kind, "digest": BIG, "size": size}


BAD = {
    "its digest should be": ("latest", lambda it, s, b, h: it.reply(s, b.replace(b"7", b"8"), h)),
    "layer 1 .* its digest should be": (BIG, edited(lambda body: body[:4] + b"x" + body[5:])),
    "should have 1,5.* bytes, but has 10": (BIG, edited(lambda body: body[:10])),
    "bytes, but has more": (BIG, replying(200, bytes(2 << 20), {"Content-Length": None})),
    "another range": (BIG, replying(206, b"x", {"Content-Range": "bytes 5-5/6"})),
    f"{SMALL[1][:19]} is missing": (SMALL[1], replying(404)),
    "manifest is over the limit": ("latest", edited(lambda body: body + b" " * (5 << 20))),
    "configuration is over": ("latest", with_fields(config=described("config.v1+json", 1 << 30))),
    "lacks a field": ("latest", with_fields(layers=[described("layer.v1.tar", "big")])),
    "need .* TiB of disk": ("latest", edited(enlarged)),
    "media type .*helm": ("latest", with_fields(config=described("helm", 2))),
    "schema 1": ("latest", with_fields(schemaVersion=1)),
    "other than a manifest": ("latest", replying(200, b"<p>", {"Content-Type": "text/html"})),
    "redirects in a loop": (BIG, replying(307, headers={"Location": "#"})),
    "not a valid HTTP URL": (BIG, replying(307, headers={"Location": "file:///x"})),
    "neither basic nor token": ("latest", replying(401, headers={"WWW-Authenticate": "Negotiate"})),
    r"refused the request \(HTTP 405": ("latest", replying(405)),
}  # fmt: skip


@pytest.mark.parametrize("message", BAD)
def test_a_bad_answer_names_its_cause_and_publishes_nothing(message, front, altering, home):
    altering(*BAD[message])
    with pytest.raises(SnapfsError, match=message):
        pull(front)
    assert not list(home.glob("store/refs/*/*"))


def test_a_manifest_must_have_the_digest_that_was_asked_for(front, altering, image):
    altering(wanted := image.tagged[0]["digest"], with_fields(extra=1))
    with pytest.raises(SnapfsError, match=f"its digest should be {wanted}"):
        pull(front, f"team/app@{wanted}")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_stalled_pull_can_be_ended_and_leaves_no_file(number, front, altering, cli, home):
    stalled, over = threading.Event(), threading.Event()

    def stall(request, *reply):
        request.reply(*reply, cut=1_200_000)
        stalled.set()
        return over.wait(120)

    altering(BIG, stall)
    command = [*cli.command, "publish", "a", f"--rootfs=docker://{front.host}/team/app"]
    with subprocess.Popen(command) as process:
        try:
            assert stalled.wait(60)
            fds = [f"/proc/{process.pid}/fd/{fd}" for fd in range(64)]
            assert any(os.path.realpath(fd).startswith(f"{home}/cache/#") for fd in fds)
            process.send_signal(number)
            assert process.wait(15) in (-number, 128 + number)
        finally:
            process.kill()
            over.set()
    assert sum(path.stat().st_size for path in home.rglob("*") if path.is_file()) < 100_000
