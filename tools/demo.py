"""A checkpoint and a restore through the command line. `tools/demo` sets up and runs this."""

import http.client
import json
import os
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from snapfs.text import size

REF = "gpt2-demo"
SERVER = Path(__file__).with_name("workloads") / "gpt2_server.py"
TIMEOUT = 600


def say(message):
    print(f"demo: {message}", file=sys.stderr, flush=True)


def snapfs(*arguments):
    say(f"snapfs {shlex.join(map(str, arguments))}")
    command = [sys.executable, "-m", "snapfs", *map(str, arguments), "--json"]
    done = subprocess.run(command, stdout=subprocess.PIPE)
    if done.returncode:
        sys.exit(1)  # snapfs has already printed the cause.
    return json.loads(done.stdout)


def ask(port):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=TIMEOUT)
    try:
        connection.request("GET", "/answer")
        reply = connection.getresponse()
        if reply.status != 200:
            sys.exit(f"demo: the server answered with status {reply.status}.")
        return reply.read().decode()
    finally:
        connection.close()


def start_cold(port, stack):
    """Return the server's process and its first answer."""
    errors = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115 - the stack closes it
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": errors}
    command = [sys.executable, SERVER, str(port)]
    server = stack.enter_context(subprocess.Popen(command, start_new_session=True, **streams))
    stack.callback(server.kill)
    if server.stdout.readline() != b"ready\n":
        errors.seek(0)
        cause = errors.read().decode(errors="replace").strip()[-2000:]
        sys.exit(f"demo: GPT-2 didn't start. Its weights come from huggingface.co.\n{cause}")
    return server, ask(port)


def main(stack):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    caches = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/var/tmp")))
    os.environ["SNAPFS_CACHE"] = str(caches / "used")

    say("starting GPT-2 once untimed, which downloads its weights (550 MB) the first time")
    with ExitStack() as first:
        start_cold(port, first)
    say("starting GPT-2 cold")
    began = time.monotonic()
    server, expected = start_cold(port, stack)
    cold = time.monotonic() - began

    stored = snapfs("checkpoint", REF, "--pid", server.pid)
    check = f"http://127.0.0.1:{port}/answer"
    snapfs("stop", snapfs("restore", REF, "--detach", "--record", "--ready", check)["replica"])

    say("restoring with an empty cache")
    os.environ["SNAPFS_CACHE"] = str(caches / "empty")
    began = time.monotonic()
    stack.callback(snapfs, "stop", snapfs("restore", REF, "--detach")["replica"])
    answer = ask(port)
    restored = time.monotonic() - began
    if answer != expected:
        sys.exit(f"demo: the replica answered {answer!r}, and the original {expected!r}.")

    return (
        f"the same answer from both: {answer!r}\n"
        f"cold start to first answer: {cold:6.2f} s\n"
        f"restore to first answer:    {restored:6.2f} s\n"
        f"stored as {REF}: {size(stored['uploaded_bytes'])} new, "
        f"for a snapshot of {size(stored['bytes'])}"
    )


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        with ExitStack() as cleanup:
            summary = main(cleanup)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    print(summary)
