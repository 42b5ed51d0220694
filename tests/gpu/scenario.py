"""What the tests that restore GPU workloads through the command line share."""

import pytest

on_both = pytest.mark.parametrize(
    "worker", ["fake", pytest.param("real", marks=pytest.mark.gpu)], indirect=True
)


@pytest.fixture(autouse=True)
def stop_replicas(cli, home, worker):
    yield
    for replica in cli.json("ps") if (home / "state").exists() else ():
        if replica["state"] != "running":  # `stop` removes all that says why it has ended.
            print(replica, cli("logs", replica["replica"], status=None).stdout)
        cli("stop", replica["replica"], "--grace", "0s")


def restore(cli, *flags, **options):
    return cli.json("restore", "model", "--detach", *flags, **options)


def refused(cli, **options):
    """Run a restore that must fail, check that no replica is left, and return the message."""
    message = cli.fails("restore", "model", "--detach", **options)
    assert cli.json("ps") == []
    return message
