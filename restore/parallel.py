"""Processing a sequence on a few threads. Each takes the next item only when it is free."""

import threading
from collections.abc import Callable, Iterable
from typing import TypeVar

T = TypeVar("T")


def each(name: str, threads: int, items: Iterable[T], work: Callable[[T], None]) -> None:
    """Call `work` on every item. The first failure is raised at once, and no new item starts."""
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
        if failures:
            raise failures[0]
