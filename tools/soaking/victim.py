"""One call of the API that is killed part-way, in a fork of a process that has loaded it all."""

import gc
import os
import signal
import threading

import snapfs.chunker.floats
import snapfs.maintenance.collect
import snapfs.maintenance.copy
import snapfs.store.boto
import snapfs.store.session
from snapfs import Client
from snapfs.telemetry import trace

# Reading boto3's description of S3 takes longer than all the rest of a call, so it is done once.
# Not through a client, which would look for credentials before the soak has set its own.
for kind in ("service-2", "endpoint-rule-set-1"):
    snapfs.store.session._LOADER.load_service_model("s3", kind)
snapfs.store.session._LOADER.load_data_with_path("endpoints")
gc.freeze()


def run(settings, verb, arguments, options, requests, seconds):
    """Die `seconds` after the end of that many requests, unless the call is over by then."""
    snapfs.maintenance.collect.SAFE_GRACE = 0  # Nothing else uses this store meanwhile.
    left = iter(range(requests, -1, -1))

    def listen(span):
        if span.category == "request" and next(left, None) == 0:
            timer = threading.Timer(seconds, os.kill, (os.getpid(), signal.SIGKILL))
            timer.daemon = True
            timer.start()

    trace.listeners.append(listen)
    getattr(Client(**settings), verb)(*arguments, **options)
