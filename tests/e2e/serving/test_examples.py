"""The examples under tools/ start cold once, and are restored after that with the right answers."""

import json
import os
import subprocess
import sys
from pathlib import Path

EXAMPLES = Path(__file__).parents[3] / "tools" / "examples"


def test_a_sentence_transformers_class(serve, client):
    answers = []
    for restored in (False, True):
        served = serve(f"{EXAMPLES}/embedder.py:Embedder")
        assert served["restored"] == restored, served.stderr
        near, far = (
            served.call("similarity", first="A cat sleeps.", second=second)
            for second in ("A kitten naps.", "Interest rates rose.")
        )
        assert near > 0.6 and far < 0.2
        answers.append(served.call("embed", texts=["The same bits in every replica."]))
        client.stop(served["replica"], grace=0)
    assert answers[0] == answers[1] and len(answers[0][0]) == 384


def test_a_fastapi_app(serve):
    for restored, greeting in ((False, "hello"), (True, "hej")):
        served = serve(f"{EXAMPLES}/primes.py:api", "--env", f"GREETING={greeting}")
        assert served["restored"] == restored, served.stderr
        replica = {"id": served["replica"], "greeting": greeting}
        assert served.request("primes/100000") == (200, {"prime": 1299709, "replica": replica})
        assert served.request("primes/0")[0] == 404


def test_an_unmodified_redis(client, free_port, tmp_path):
    port = str(free_port())
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}

    def ask(*words):
        return subprocess.check_output(["redis-cli", "-p", port, *words], text=True).strip()

    for restored in (False, True):
        words = [EXAMPLES / "redis.sh", tmp_path / "data", port, "--json"]
        started = json.loads(subprocess.check_output(words, env=env))
        assert started["restored"] == restored
        assert (ask("dbsize"), ask("get", "key:99999")) == ("100000", "value:99999")
        # This deletes the keys from the replica and from the disk, but the snapshot keeps them.
        ask("flushall")
        client.stop(started["replica"])
