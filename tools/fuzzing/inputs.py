"""What people and workloads write: settings, arguments and an image's accounts."""

import os

from snapfs import quantities, settings
from snapfs.errors import UsageError
from snapfs.format.ref import Ref
from snapfs.restore import ready
from snapfs.restore.errors import RestoreError
from snapfs.restore.linux import syscalls
from snapfs.restore.runtimes.container import spec, volumes
from snapfs.restore.steps.hooks import workload
from snapfs.services import options
from snapfs.services.exchanges import Exchanges
from snapfs.store import open_store
from tools.fuzzing import Target
from tools.fuzzing.stored import CUT


def settings_file(data):
    with open(syscalls.memfd_create("settings"), "wb", buffering=0) as file:
        file.write(data)
        settings.load(config=f"/proc/self/fd/{file.fileno()}")


def ref(text):
    parsed = Ref.parse(text)
    assert Ref.from_key(parsed.key) == parsed._replace(id=None)


def store_url(text):
    """Opening a store only parses its URL: it touches neither disk nor network."""
    open_store(text).close()


def accounts(data):
    user, _, table = data.partition(CUT)
    spec._user(user.decode(errors="replace"), lambda path: table)


def conversation(data):
    """The parts are sent by a service's client and by its replica in turn."""
    exchanges = Exchanges()
    for index, part in enumerate(data.split(CUT)):
        if part:
            (exchanges.from_server if index % 2 else exchanges.from_client)(part)
        assert not (exchanges.is_at_rest and exchanges.awaits_response)


def argument(parse, refusal, *seeds):
    """A parser of one command-line argument, which can hold any byte but zero."""
    return Target(
        lambda data: parse(os.fsdecode(data.replace(b"\0", b""))),
        (refusal,),
        [seed.encode() for seed in seeds],
    )


TARGETS = {
    "settings": Target(
        settings_file,
        (UsageError,),
        [
            b'store = "s3://a/b"\ncache = "~/c"\ncache_size = "1G"\nmetrics = 9100\n'
            b'gpu_fillers = 2\nlog_level = "info"\n'
            b'[hooks]\ndeadline = 5\npost-stop = [["a", "b"]]\n'
        ],
    ),
    "size": argument(quantities.parse_size, UsageError, "1.5 GiB", "1_000"),
    "duration": argument(quantities.parse_duration, UsageError, "1h 30min", ".5"),
    "ref-name": argument(ref, UsageError, "a:b", "a@" + "0" * 64),
    "store-url": argument(
        store_url, UsageError, "s3://bucket/a", "https://u:p@[::1]:1/a?b=c", "file:///a%20b"
    ),
    "ready": argument(ready.parse, RestoreError, "http://localhost:1/a?b", "tcp:80", "exec:true"),
    "volume": argument(volumes.parse, ValueError, "/tmp:/data:ro"),
    "publish": argument(options.parse_publish, UsageError, "8080:80", "[::1]:1:2/tcp"),
    "conversation": Target(
        conversation,
        (),
        [
            b"HEAD / HTTP/1.1\r\n\r\n" + CUT + b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\n",
            b"POST / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n1\r\na\r\n0\r\n\r\n"
            + CUT
            + b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 204 No Content\r\n\r\n",
        ],
    ),
    "accounts": Target(accounts, (RestoreError,), [b"a" + CUT + b"a:x:1:2:c:/home:/bin/sh\n"]),
    "hook-message": Target(workload._parse, (), [b'{"event": "a", "error": null}']),
}
