from pathlib import Path

from tools.benchmarks import clients


def test_the_comparison_of_clients_runs(monkeypatch):
    monkeypatch.chdir(Path(__file__).parents[2])
    # A measured process fails unless every byte that it asked for has arrived.
    runs = clients.compare(["snapfs", "http.client"], rounds=1)
    (ours,), (standard,) = runs.values()
    assert ours.keys() == standard.keys() and "CPU s/GiB" in ours
