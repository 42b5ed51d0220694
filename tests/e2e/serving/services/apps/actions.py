"""What both test servers do. They find each other's signs in their working directory."""

import os
import time
import uuid

BORN = uuid.uuid4().hex
VERSION = os.environ.get("VERSION", "1")
state = {"calls": 0, "replica": None}


def who():
    state["calls"] += 1
    state["replica"] = state["replica"] or uuid.uuid4().hex
    return {"born": BORN, "version": VERSION, **state}


def wait(name):
    """Show that the call has begun, and return once the test lets it."""
    open(f"{name}.begun", "w").close()
    while not os.path.exists(f"{name}.go"):
        time.sleep(0.005)
    return who()


def leave(status):
    print("leaving", flush=True)
    os._exit(status)
