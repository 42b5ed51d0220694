"""Jobs for the tests of the pool. Workers import them by this module's name."""

import os
import signal

from snapfs.errors import UnavailableError
from snapfs.telemetry import trace


def who(context):
    return os.getpid()


def fill(context, offset, size, byte):
    context.memory[offset : offset + size] = byte * size
    context.report("filled")
    trace.count("filled_bytes", size)


def write(context, data):
    return os.write(context.fds[0], data)


def signal_worker(context, number):
    if context.number:
        os.kill(os.getpid(), number)
        signal.pause()
    return "repeated"


def fail(context, is_outage):
    raise (UnavailableError if is_outage else KeyError)(f"in number {context.number}")
