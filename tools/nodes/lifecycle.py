import time
from contextlib import contextmanager


@contextmanager
def step(title: str):
    print(f"== {title}", flush=True)
    start = time.monotonic()
    yield
    print(f"   done in {time.monotonic() - start:.0f} s", flush=True)
