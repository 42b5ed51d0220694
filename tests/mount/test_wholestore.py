"""Mounts of the whole store, in which each snapshot appears as name/tag/."""

import functools
import http.server
import os
import signal
import threading

from tests.waiting import until


def test_names_and_tags_come_and_go(cli, publish, mountpoint, home):
    first = publish("model", {"folder/a": b"one"})
    cli("mount", mountpoint, "--detach")
    assert os.listdir(mountpoint) == ["model"]
    assert not any((mountpoint / path).exists() for path in ("other", "model/v2", "a:b", ".git"))

    publish("model:v2", {"b": b"two"})
    publish("other", {"c": b"three"})
    assert os.listdir(mountpoint / "model") == ["latest", "v2"]
    until((mountpoint / "other" / "latest" / "c").exists)
    assert (mountpoint / "model/v2/b").read_bytes() == b"two"
    assert (mountpoint / f"model/@{first['id']}/folder/a").read_bytes() == b"one"
    assert not (mountpoint / f"model/@{'0' * 64}").exists()
    # The tag's folder has the mode of the snapshot's root.
    assert os.stat(mountpoint / "model/latest").st_mode & 0o777 == 0o700

    (home / "store/refs/model/v2").unlink()
    until(lambda: not (mountpoint / "model/v2").exists())


def test_a_damaged_ref_hides_no_other_tag(cli, publish, mountpoint, home):
    publish("model", {"a": b"one"})
    (home / "store/refs/model/bad").write_bytes(b"damage")
    cli("mount", mountpoint, "--detach")
    assert os.listdir(mountpoint / "model") == ["latest"]


def test_open_files_keep_their_snapshot_when_a_tag_moves_and_a_server_dies(
    cli, publish, mountpoint
):
    publish("model", {"a": b"old a", "b": b"old b"})
    mounted = cli.json("mount", mountpoint, "--detach")
    folder = os.open(mountpoint / "model/latest", os.O_RDONLY)
    with open(mountpoint / "model/latest/a", "rb") as old:
        publish("model", {"a": b"new a"})
        until(lambda: os.listdir(mountpoint / "model/latest") == ["a"])
        os.kill(mounted["server_pid"], signal.SIGKILL)
        assert (mountpoint / "model/latest/a").read_bytes() == b"new a"
        assert old.read() == b"old a"
    with open(os.open("b", os.O_RDONLY, dir_fd=folder), "rb") as sibling:
        assert sibling.read() == b"old b"
    os.close(folder)


def test_a_known_tag_outlasts_an_outage(cli, link, publish, mountpoint):
    publish("model", {"a": b"one"})
    cli("mount", mountpoint, "--detach")
    path = mountpoint / "model/latest/a"
    assert path.read_bytes() == b"one"
    link.inject("reset", None)
    until(lambda: path.read_bytes() == b"one" and link.counters().faults)


def test_paths_work_on_a_store_that_cannot_be_listed(cli, publish, mountpoint, home):
    publish("model", {"a": b"one"})
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=home / "store")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            cli(
                "mount", mountpoint, "--detach", "--store", f"http://127.0.0.1:{server.server_port}"
            )
            assert os.listdir(mountpoint) == []
            assert (mountpoint / "model/latest/a").read_bytes() == b"one"
            assert not (mountpoint / "model/other").exists()
        finally:
            server.shutdown()


def test_a_missing_bucket_fails_at_once(cli, bucket, mountpoint):
    assert "bucket" in cli.fails("mount", mountpoint, "--detach", "--store", "s3://no-such-bucket")
    assert not os.path.ismount(mountpoint)
