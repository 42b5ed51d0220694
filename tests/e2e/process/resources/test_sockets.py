"""Unix and UDP sockets that lead out of a workload, or whose addresses belong to one worker."""

import os
import shutil
import socket

import pytest

import snapfs
from snapfs.restore.criu import program as criu
from tests.e2e.process.resources.puppets import EVERY_WAY


def bound(path, kind=socket.SOCK_STREAM):
    ours = socket.socket(socket.AF_UNIX, kind)
    ours.bind(str(path))
    if kind != socket.SOCK_DGRAM:
        ours.listen()
    return ours


@EVERY_WAY
@pytest.mark.parametrize("kind", [socket.SOCK_STREAM, socket.SOCK_SEQPACKET], ids=lambda k: k.name)
def test_a_connection_to_the_outside_is_closed_only_in_the_replica(puppets, kind):
    setup = f"""
        client, waiting, server = (socket(AF_UNIX, {kind}) for _ in range(3))
        client.connect("db"), waiting.connect("db")
        server.bind(folder + "/own"), server.listen()
        left, right = socketpair()
        left.send(b"inside")
        """
    with bound(puppets.folder / "db", kind) as db, socket.socket(socket.AF_UNIX, kind) as caller:
        pid = puppets.start(setup)
        with db.accept()[0] as served:
            caller.connect(str(puppets.folder / "own"))
            puppets.ask(pid, "bool(accepted := server.accept()[0])")
            served.send(b"row"), caller.send(b"request")
            puppets.snapshot(pid)
            assert puppets.ask(pid, "client.recv(9), accepted.recv(9)") == (b"row", b"request")
            puppets.ask(pid, "client.send(b'query')")
            assert served.recv(9) == b"query"
        puppets.end(pid)

        pid = puppets.restore()
        for name in ("client", "waiting", "accepted"):
            assert puppets.ask(pid, f"{name}.recv(9)") == b""
            assert puppets.ask(pid, f"{name}.send(b'?')") == "BrokenPipeError"
        assert puppets.ask(pid, "right.recv(9)") == b"inside"
        for name in ("db", "own"):
            with socket.socket(socket.AF_UNIX, kind) as again:
                again.connect(str(puppets.folder / name))


@pytest.mark.parametrize("way", ["pid", "runc"])
def test_a_connection_that_is_made_just_before_the_freeze_is_closed_too(puppets, monkeypatch):
    def holding(*arguments, holding=criu.holding):
        if not accepted:
            puppets.ask(pid, "(late := socket(AF_UNIX)).connect('db')")
            accepted.append(db.accept()[0])
        return holding(*arguments)

    pid, accepted = puppets.start(""), []
    monkeypatch.setattr(criu, "holding", holding)
    with bound(puppets.folder / "db") as db:
        snapfs.Client().checkpoint("it", pid=pid, leave_running=True)
    with accepted[0]:
        assert puppets.ask(puppets.restore(), "late.recv(9)") == b""


@EVERY_WAY
def test_a_datagram_client_reaches_its_peer_only_where_that_exists(puppets):
    with bound(path := puppets.folder / "log", socket.SOCK_DGRAM):
        puppets.stored("log = socket(AF_UNIX, SOCK_DGRAM); log.connect(folder + '/log')")
    path.unlink()
    assert puppets.ask(puppets.restore(), "log.send(b'line')") == "OSError"
    with bound(path, socket.SOCK_DGRAM) as log:
        assert puppets.ask(puppets.restore(), "log.send(b'line')") == 4
        assert log.recv(9) == b"line"


@EVERY_WAY
def test_a_socket_keeps_its_present_name(puppets):
    puppets.stored(f"""
        os.mkdir("private"), os.mkdir("{"d" * 100}")
        sockets = {{name: socket(AF_UNIX) for name in ("a", "b", "private/c", "d")}}
        for name, server in sockets.items():
            server.bind(f"{{folder}}/{{name}}"), server.listen()
        os.rename("a", "renamed"), os.rename("d", "{"d" * 100}/deep")
        os.link("b", "linked"), os.unlink("b")
        os.link("private/c", "public"), os.unlink("private/c"), os.rmdir("private")
        """)
    names = {"renamed": "a", "linked": "b", "public": "private/c", "d" * 100 + "/deep": "d"}
    for name in names:
        (puppets.folder / name).unlink()
    pid = puppets.restore()
    for name, first in names.items():
        assert not (puppets.folder / first).exists()
        code = f"socket(AF_UNIX).connect({name!r}), bool(sockets[{first!r}].accept())"
        assert puppets.ask(pid, code) == (None, True)


@pytest.mark.parametrize("way", ["run", "runc"])
def test_a_udp_client_takes_the_new_workers_address(puppets, network):
    def worker(host):  # These addresses are for documentation, and nothing leaves the namespace.
        return "--netns=" + network(
            f"ip address add 192.0.2.{host}/32 dev lo;"
            f"ip address add 2001:db8::{host} dev lo nodad;"
            f"ip address add fe80::{host} dev lo nodad; ip route add fe80::100 dev lo;"
            f"ip route add 192.0.2.100 dev lo src 192.0.2.{host}; ip route add 2001:db8::100 dev lo"
        )

    setup = """
        clients = [socket(family, SOCK_DGRAM) for family in (AF_INET, AF_INET6, AF_INET6)]
        for client, host in zip(clients, ("192.0.2.100", "2001:db8::100", "::ffff:192.0.2.100")):
            client.connect((host, 8125))
        clients.append(socket(AF_INET6, SOCK_DGRAM))
        clients[-1].connect(("fe80::100", 8125, 0, if_nametoindex("lo")))
        """
    puppets.stored(setup, worker(1))
    code = "[(c.getsockname()[0], *c.getpeername()[:2]) for c in clients]"
    assert puppets.ask(puppets.restore(worker(2)), code) == [
        ("192.0.2.2", "192.0.2.100", 8125),
        ("2001:db8::2", "2001:db8::100", 8125),
        ("::ffff:192.0.2.2", "::ffff:192.0.2.100", 8125),
        ("fe80::2", "fe80::100", 8125),
    ]
    done = puppets.cli("restore", "it", "--detach", "--netns", network())
    assert "no route to 192.0.2.100" in done.stderr


@EVERY_WAY
def test_each_replicas_udp_client_has_a_port_of_its_own(puppets):
    with socket.socket(type=socket.SOCK_DGRAM) as server:
        server.bind(("127.0.0.1", 0))
        original = puppets.start(f"""
            client, itself = socket(type=SOCK_DGRAM), socket(type=SOCK_DGRAM)
            client.connect({server.getsockname()})
            itself.bind(("127.0.0.1", 0)), itself.connect(itself.getsockname())
            """)
        puppets.snapshot(original)
        for pid in (puppets.restore(), puppets.restore(), original):
            puppets.ask(pid, f"client.send(b'{pid}')")
            server.sendto(*server.recvfrom(9))
            assert puppets.ask(pid, "client.recv(9)") == b"%d" % pid
            assert puppets.ask(pid, "itself.send(b'me'), itself.recv(9)") == (2, b"me")


@pytest.mark.parametrize("way", ["run"])
def test_a_udp_client_keeps_a_port_that_is_taken_only_on_another_address(puppets, network):
    apart = f"--netns={network()}"
    setup = """
        client = socket(type=SOCK_DGRAM)
        client.bind(("127.0.0.2", 40555)), client.connect(("127.0.0.1", 40556))
        """
    puppets.stored(setup, apart)
    other = puppets.restore(apart)
    puppets.ask(other, "client.close(), (it := socket(type=SOCK_DGRAM)).bind(('127.0.0.3', 40555))")
    first, second = (puppets.ask(puppets.restore(apart), "client.getsockname()") for _ in range(2))
    assert first == ("127.0.0.2", 40555) and second[0] == "127.0.0.2" and second != first


def test_a_udp_socket_without_a_peer_never_changes_its_port(puppets):
    puppets.snapshot(puppets.start("it = socket(type=SOCK_DGRAM); it.bind(('127.0.0.1', 0))"))
    said = puppets.cli.fails("restore", "it", "--detach", status=None)
    assert "is taken" in said and "have it `connect` the socket" in said


WATCH = """
    watcher = libc.inotify_init1(os.O_NONBLOCK)
    watches = [libc.inotify_add_watch(watcher, path.encode(), 0x102) for path in {paths}]
    def seen(path):
        with open(path, "a") as file:
            file.write("more")
        return watches.index(struct.unpack_from("i", os.read(watcher, 4096))[0])
    """


@pytest.mark.parametrize("way", ["pid", "run"])
def test_inotify_watches_the_same_paths_when_they_have_other_inodes(puppets):
    (conf := puppets.folder / "conf").mkdir()
    (conf / "folder").mkdir(), (conf / "file").touch()
    puppets.stored(WATCH.format(paths=["conf/folder", "conf/file"]))
    os.rename(conf, puppets.folder / "old")
    said = puppets.cli.fails("restore", "it", "--detach", status=None)
    assert f"{conf}/f" in said and "watches that path" in said
    shutil.copytree(puppets.folder / "old", conf)
    assert puppets.ask(puppets.restore(), "seen('conf/folder/new'), seen('conf/file')") == (0, 1)


@pytest.mark.parametrize("way", ["runc"])
def test_inotify_works_in_a_container(puppets):
    (puppets.root / "app/conf").mkdir(parents=True)
    paths = ["/app/conf", "/made", "/", "/dev/shm", "sub", "file"]
    changed = [path if path.endswith("file") else f"{path}/new" for path in paths]
    make = "os.mkdir('/made'), os.mkdir('sub'), open('file', 'w').close()"
    puppets.stored(f"\n    {make}" + WATCH.format(paths=paths))
    for _ in range(2):  # The second snapshot is that of a replica.
        pid = puppets.restore()
        assert puppets.ask(pid, f"list(map(seen, {changed}))") == list(range(len(paths)))
        puppets.snapshot(pid)


@pytest.mark.parametrize("way", ["runc"])
@pytest.mark.parametrize("path", [b"/etc/file", b"/made"])
def test_a_watch_on_a_single_file_in_a_container_is_refused_at_once(puppets, monkeypatch, path):
    (puppets.root / "etc/file").touch()
    # An image's files have small inode numbers, so one of these folders gets the same.
    pid = puppets.start("open('/made', 'w').close(), [os.mkdir(f'/{n}') for n in range(100)]")
    assert puppets.ask(pid, "os.stat('/etc/file').st_ino") < 2**32
    assert puppets.ask(pid, f"libc.inotify_add_watch(libc.inotify_init(), {path}, 2)") == 1
    monkeypatch.delattr(criu, "holding")
    with pytest.raises(snapfs.SnapfsError, match=r"a single file.*watch the file's folder"):
        snapfs.Client().checkpoint("it", pid=pid)
