"""Requests through 50 cycles of sleeping, crashing and replacing."""

import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from http.client import IncompleteRead

import pytest

CYCLES = 50
FLAGS = "--name=web", "--idle=0.15", "--restart=on-failure"


@contextmanager
def traffic(web, connections, until):
    """Send requests while the block runs. Yield the answers, and when each lost one was sent."""
    answers, lost, is_over = [], [], threading.Event()

    def send(connection):
        while not is_over.wait(0.002):
            began = time.monotonic()
            try:
                status, answer = web.request("who", connection)
            except IncompleteRead:  # The replica was killed between the headers and the body.
                status = 502
                if connection:
                    connection.close()
            assert status in (200, 502)
            answers.append(answer) if status == 200 else lost.append(began)

    with ThreadPoolExecutor(len(connections)) as pool:
        senders = [pool.submit(send, connection) for connection in connections]
        try:
            yield answers, lost
            enough = len(answers) + 2 * len(connections)
            until(lambda: len(answers) > enough or any(sender.done() for sender in senders))
        finally:
            is_over.set()
    for sender in senders:
        sender.result()


@pytest.mark.timeout(600)
def test_only_a_crashed_replica_loses_requests(served, until):
    served.start(*FLAGS)
    replicas = set()

    def cycle(number, clients):
        # Every other wake-up comes while the workload is still ending.
        until(lambda: not served.row()["pid"] if number % 2 else not served.row()["replicas"])
        with traffic(served, clients, until) as (answers, lost):
            served.start(*FLAGS)
        assert lost == []
        replicas.update(answer["replica"] for answer in answers)

        with traffic(served, clients, until) as (answers, lost):
            until(lambda: answers)
            os.kill(served.row()["pid"], signal.SIGKILL)
            killed = time.monotonic()
            until(lambda: served.row()["restarts"])
        assert all(began < killed for began in lost) and len(lost) <= len(clients)
        replicas.update(answer["replica"] for answer in answers)

    # Two clients keep their connections, and two open one for each request.
    with closing(served.connect()) as first, closing(served.connect()) as second:
        for number in range(CYCLES):
            cycle(number, [first, second, None, None])
    assert len(replicas) >= 3 * CYCLES
