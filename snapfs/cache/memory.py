"""A bounded map that forgets what was used least recently."""

import threading
from collections import OrderedDict
from contextlib import suppress
from typing import Generic, TypeVar

T = TypeVar("T")


class MemoryCache(Generic[T]):
    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._used = 0
        self._values: OrderedDict[bytes, tuple[T, int]] = OrderedDict()
        self._lock = threading.Lock()

    def __contains__(self, key: bytes) -> bool:
        return key in self._values

    def get(self, key: bytes) -> T | None:
        # This takes no lock, since dozens of threads would queue for it once for each chunk.
        if (found := self._values.get(key)) is None:
            return None
        with suppress(KeyError):
            self._values.move_to_end(key)
        return found[0]

    def put(self, key: bytes, value: T, size: int) -> None:
        with self._lock:
            if key not in self._values:
                self._values[key] = value, size
                self._used += size
            while self._used > self._limit:
                self._used -= self._values.popitem(last=False)[1][1]

    def clear(self) -> None:
        with self._lock:
            self._values.clear()
            self._used = 0
