"""Sharing work among a few threads, and limiting how many of them do one thing at once."""

import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import TypeVar

T = TypeVar("T")


class Turns:
    """A semaphore for hot paths. Unlike `threading.Semaphore`, it runs no Python under a lock.

    A waiting thread takes its turn only once it has the GIL. A `threading.Lock` would be held by a
    thread that still waits for the GIL, and all others would queue up behind it.
    """

    def __init__(self, count: int) -> None:
        self._free: SimpleQueue[None] = SimpleQueue()
        for _ in range(count):
            self._free.put(None)

    def __enter__(self) -> None:
        self._free.get()

    def __exit__(self, *_: object) -> None:
        self._free.put(None)


def background(name: str, work: Callable[[], T]) -> "Future[T]":
    """Do some work on a thread that doesn't keep the process from ending."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, name=name, daemon=True).start()
    return future


def each(
    name: str, threads: int, items: Iterable[T], work: Callable[[T], None], *, joins: bool = False
) -> None:
    """Call `work` on every item. A thread takes the next item only when it is free.

    After a failure no new item starts. It is raised at once, or with `joins`, once the items that
    have started are done.
    """
    remaining, taking = iter(items), threading.Lock()
    done = threading.Semaphore(0)
    failures: list[Exception] = []

    def run() -> None:
        try:
            while not failures:
                with taking:
                    item = next(remaining, None)
                if item is None:
                    break
                work(item)
        except Exception as error:
            failures.append(error)
        done.release()

    for _ in range(threads):
        threading.Thread(target=run, name=name, daemon=True).start()
    for _ in range(threads):
        done.acquire()
        if failures and not joins:
            break
    if failures:
        raise failures[0]
