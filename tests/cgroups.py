"""A real cgroup with a memory limit, for commands that are to run out of memory."""

import copy
import os
from contextlib import contextmanager
from pathlib import Path

from snapfs.restore.linux import cgroups, memory


@contextmanager
def limited(cli, mebibytes):
    """Yield a `cli` whose commands run below a new cgroup with this limit and no swap."""
    version, folders = memory.own_cgroup()
    # In cgroup v2, a cgroup that has processes can't have children with limits. So the new one is
    # created as a sibling of ours.
    outer = Path(folders[0] if version == 1 else folders[:2][-1], f"test-{os.urandom(4).hex()}")
    (inner := outer / "inner").mkdir(parents=True)
    try:
        if version == 1:
            limits = {"limit_in_bytes": mebibytes << 20, "memsw.limit_in_bytes": mebibytes << 20}
        else:
            limits = {"max": mebibytes << 20, "swap.max": 0}
            (outer / "cgroup.subtree_control").write_text("+memory")
        for name, value in limits.items():
            if (outer / f"memory.{name}").exists():  # A kernel may be built without swap.
                (outer / f"memory.{name}").write_text(str(value))
        inside = copy.copy(cli)
        inside.command = "sh", "-c", f'echo $$ > {inner}/cgroup.procs; exec "$@"', "-", *cli.command
        yield inside
    finally:
        for row in cli.json("ps"):
            cli("stop", row["replica"], "--grace=0")
        cgroups.remove([str(outer)])
