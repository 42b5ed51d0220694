"""Services: replicas of `run` or `serve` that sleep, wake, restart and are replaced behind a port.

A service is one process, which keeps the listening sockets for as long as it exists. Its `proxy`
passes each `connection` on to a replica from its `pool`. The pool decides when replicas run, and
holds each of them as a `member`, through a `starter` process.

The service's process has one thread and stays small, so that it can fork. A start therefore pays
neither for Python's start nor for imports.
"""
