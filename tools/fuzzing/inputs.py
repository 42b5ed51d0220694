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
    "accounts": Target(accounts, (RestoreError,), [b"a" + CUT + b"a:x:1:2:c:/home:/bin/sh\n"]),
    "hook-message": Target(workload._parse, (), [b'{"event": "a", "error": null}']),
}
