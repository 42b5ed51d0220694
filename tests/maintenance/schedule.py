"""A store in memory that stops each command at a chosen call, so that a test sets the order."""

import io
import threading
from concurrent.futures import Executor, Future
from contextlib import nullcontext

from snapfs.errors import NotFoundError
from snapfs.store.base import Listed, Store

_local = threading.local()


class Crash(BaseException):
    """Stands for SIGKILL: no later call of that command reaches the store."""


class Inline(Executor):
    """An executor that runs each call at once on the caller's thread, so the order is fixed."""

    def __init__(self, *_):
        pass

    def submit(self, work, *arguments):
        future = Future()
        try:
            future.set_result(work(*arguments))
        except Exception as error:
            future.set_exception(error)
        return future


class Command:
    """A command whose thread runs only during `advance`, so that only one thread runs at a time."""

    def __init__(self, work, started):
        self.started, self.done = started, False
        self._go, self._stopped = threading.Semaphore(0), threading.Semaphore(0)
        self._writes = self._reads = 0
        self._crashed, self._error = False, None
        threading.Thread(target=self._run, args=(work,), daemon=True).start()

    def advance(self, writes=1 << 30, reads=1 << 30):
        """Allow `writes` writes and then `reads` reads, and pause before the next store call."""
        self._writes, self._reads = writes, reads
        self._go.release()
        self._stopped.acquire()
        if self._error:
            raise self._error

    def crash(self):
        self._crashed = True
        self.advance()

    def before_call(self, writing):
        while not (self._crashed or self._writes or (self._reads and not writing)):
            self._stopped.release()
            self._go.acquire()
        if self._crashed:
            raise Crash
        if self._writes:
            self._writes -= writing
        else:
            self._reads -= 1

    def _run(self, work):
        _local.command = self
        self._go.acquire()
        try:
            work()
        except Crash:
            pass
        except Exception as error:
            self._error = error
        self.done = True
        self._stopped.release()


class MemoryStore(Store):
    def __init__(self, url, after_write=lambda: None):
        self.url, self._after_write = url, after_write
        self.objects = {}
        self.clock = 0

    def get(self, key, *, limit, deadline=None):
        self._call(writing=False)
        if key not in self.objects:
            raise NotFoundError(f"there is no {key}.")
        return self.objects[key][0]

    def stream(self, key, offset, length, deadline=None):
        return nullcontext(io.BytesIO(self.get(key, limit=0)[offset : offset + length]))

    def tail(self, key, length):
        data = self.get(key, limit=0)
        return data[-length:], len(data)

    def list(self, prefix):
        # This imitates a paged listing: half of the keys are read at its start and half at its end,
        # and other commands may run in between.
        for page in (lambda key: sum(key.encode()) % 2, lambda key: not sum(key.encode()) % 2):
            self._call(writing=False)
            yield from [
                Listed(key, len(data), modified)
                for key, (data, modified) in self.objects.items()
                if key.startswith(prefix) and page(key)
            ]

    def put(self, key, parts, *, mutable=False):
        self._call(writing=True)
        self.objects[key] = b"".join(parts), self.clock
        self._check()

    def delete(self, key):
        self._call(writing=True)
        self.objects.pop(key, None)
        self._check()

    def clear_unfinished(self, before, *, dry_run=False):
        return 0

    def close(self):
        pass

    def _call(self, writing):
        if command := getattr(_local, "command", None):
            command.before_call(writing)

    def _check(self):
        command, _local.command = getattr(_local, "command", None), None
        try:
            self._after_write()
        finally:
            _local.command = command
