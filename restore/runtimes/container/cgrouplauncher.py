"""A program that stands between runc and CRIU in a restore, and imports nothing of snapfs.

    cgrouplauncher.py [OPTION]... -- CRIU... swrk FD

runc starts CRIU, moves it into the container's new cgroups, and then sends its request on FD. So a
process that waits for that request knows those cgroups, however runc or systemd has named them.

--namespace
    Make a cgroup namespace there, which the restored processes inherit from CRIU.
--own KEY CONTROLLERS ROOT FOLDER
    Give CRIU the container's cgroup as the source of the external mount KEY. The hierarchy has the
    mount options CONTROLLERS, which are empty in version 2, and its cgroup ROOT is at FOLDER.
--fixed KEY FOLDER
    Give CRIU that very folder as the source.
"""

import ctypes
import os
import select
import sys

CLONE_NEWCGROUP = 0x02000000
# Python ignores SIGPIPE and SIGXFSZ, and CRIU would inherit that. Importing `signal` to undo it
# would add 5 ms to every restore.
IGNORED_SIGNALS = (13, 25)


def main(arguments: list[str]) -> None:
    libc = ctypes.CDLL(None, use_errno=True)
    select.select([int(arguments[-1])], [], [])
    with open("/proc/self/cgroup", "rb") as file:
        rows = [os.fsdecode(line[:-1]).split(":", 2) for line in file]
    flags = []
    while (option := arguments.pop(0)) != "--":
        if option == "--own":
            (key, controllers, root, folder), arguments = arguments[:4], arguments[4:]
            path = next(row[2] for row in rows if row[1].split(",")[0] in controllers.split(","))
            flags.append(f"--external=mnt[{key}]:{folder}/{path.removeprefix(root).lstrip('/')}")
        elif option == "--fixed":
            flags.append(f"--external=mnt[{arguments.pop(0)}]:{arguments.pop(0)}")
        elif libc.unshare(CLONE_NEWCGROUP):
            sys.exit(f"snapfs: can't make a cgroup namespace: {os.strerror(ctypes.get_errno())}")
    for number in IGNORED_SIGNALS:
        libc.signal(number, None)
    os.execv(arguments[0], [arguments[0], *flags, *arguments[1:]])


if __name__ == "__main__":
    main(sys.argv[1:])
