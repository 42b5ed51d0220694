"""Checks of a node as `snapfs-runc` sees it.

The wrapper gets containerd's environment, and not that of whoever runs `doctor`. So the `snapfs`
that lies beside it checks the worker and the store again, in that environment.
"""

import os
import shutil
from collections.abc import Iterator

import msgspec

from snapfs.doctor.finding import Finding, finding
from snapfs.doctor.worker import last_line, run
from snapfs.node.install.daemon import RunningContainerd

# This allows for both trials of the second `doctor`, and for a store that doesn't answer.
TIMEOUT = 300
# The second `doctor` reports these even when they pass. Any other it reports only as a problem.
_SHOWN = "runc", "criu", "cache", "state", "replica", "store"
_SHOWN_IF_USED = "encryption", "signing", "signers"
_PROGRAM = "snapfs-runc"


def check(running: RunningContainerd, name: str) -> Iterator[Finding]:
    """`name` is the program that the handler calls in place of runc."""
    fix = f"Set BinaryName in the handler's options to the path of {_PROGRAM}."
    if not (path := shutil.which(name, path=running.path)):
        yield finding("wrapper", "problem", f"the handler's {name} is not a program", fix)
        return
    names = [one for one in (path, os.path.realpath(path)) if os.path.basename(one) == _PROGRAM]
    if not names:
        detail = f"the handler calls {path}, and not {_PROGRAM}, so no pod is restored"
        yield finding("wrapper", "warning", detail, fix)
        return
    if (done := run(path, "--version", env=running.environ)).returncode:
        fix = "Put runc on containerd's PATH, or set SNAPFS_RUNC in containerd's environment."
        yield finding("wrapper", "problem", f"{path} can't call runc: {last_line(done)}", fix)
        return
    beside = (shutil.which("snapfs", path=os.path.dirname(one)) for one in names)
    if not (snapfs := next(filter(None, beside), None)):
        detail = f"there is no snapfs beside {path}, so its settings were not checked"
        yield finding("wrapper", "warning", detail, "Install both programs in one folder.")
        return
    done = run(snapfs, "doctor", "--json", "--containerd=off", env=running.environ, timeout=TIMEOUT)
    try:
        findings = msgspec.json.decode(done.stdout, type=list[Finding])
    except msgspec.DecodeError:
        detail = f"{snapfs} fails in containerd's environment: {last_line(done)}"
        yield finding("wrapper", "problem", detail, "Until that is fixed, every pod starts cold.")
        return
    yield finding("wrapper", "ok", f"{path} runs in containerd's environment")
    for found in findings:
        is_used = found["check"] in _SHOWN_IF_USED and found["status"] != "absent"
        if found["check"] in _SHOWN or is_used or found["status"] == "problem":
            yield _for_pods(found)


def _for_pods(found: Finding) -> Finding:
    check, detail = f"wrapper-{found['check']}", found["detail"]
    if found["check"] == "store" and found["status"] == "ok" and detail.startswith("/"):
        fix = "Unless all nodes share that folder, set `store` in /etc/snapfs/config.toml."
        return finding(check, "warning", f"{detail}, but is a folder on this node", fix)
    return finding(check, found["status"], detail, found["fix"])
