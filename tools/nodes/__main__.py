"""Bring up a one-node Kubernetes cluster with an S3 server and a registry, and test snapfs in it.

The test installs the Helm chart on an encrypted, signed store, scales a Deployment, updates it,
replaces the key, pulls the image lazily, restarts the DaemonSet and containerd under it, and
removes snapfs again. The cluster runs in namespaces of its own, and is gone when this command ends.
"""

import argparse
import os
import shlex
import signal
import sys
import tempfile
import traceback
from contextlib import ExitStack, suppress
from pathlib import Path

from tools.nodes import lifecycle
from tools.nodes.site import Site


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="tools/cluster", description=__doc__)
    parser.add_argument(
        "--keep", choices=("bare", "installed", "tested"), nargs="?", const="tested",
        help="stop at this point, or at a failure, and keep the cluster up until Ctrl-C (tested)",
    )  # fmt: skip
    parser.add_argument("--containerd", choices=("2", "1.7"), default="2", help="its version (2)")
    parser.add_argument(
        "--runc", choices=("system", "1.4"), default="system", help="its version (system)"
    )
    parser.add_argument(
        "--image", type=Path, metavar="FILE",
        help="an archive from tools/deploy/build-image, in place of a new build",
    )  # fmt: skip
    parser.add_argument(
        "--plain", action="store_true", help="neither encrypt the store nor sign refs"
    )
    return parser.parse_args()


def stay_up(site: Site) -> None:
    node, enter = site.cluster.node, site.folder / "enter"
    variables = [f"{name}={value}" for name, value in (node.env | site.store_env).items()]
    command = shlex.join(["env", "-i", *variables, *node.command("env")])
    enter.write_text(f'#!/bin/sh\nexec {command} --chdir="$PWD" "${{@:-bash}}"\n')
    enter.chmod(0o700)
    print(f"""
The cluster is up until Ctrl-C, or `kill {os.getpid()}`.
  Run a command on its node:  {enter} kubectl get pods --all-namespaces
  Its daemons' logs:          {node.folder}/root/var/log
  The registry:               {site.registry_host}
  The store:                  {site.store}, at {site.store_env["AWS_ENDPOINT_URL"]}
""", flush=True)  # fmt: skip
    with suppress(KeyboardInterrupt):
        signal.pause()


def main() -> None:
    args = parse()
    if os.geteuid():
        sys.exit("tools/cluster runs containers, which takes root. Run it with sudo.")
    if args.image and not args.image.is_file():
        sys.exit(f"there is no file {args.image}. tools/deploy/build-image writes one.")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    failed = False
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="snapfs-cluster-")))
        if args.keep != "bare":
            image = args.image or lifecycle.build_image(folder / "snapfs.tar")
        with lifecycle.step("Start the cluster, an S3 server and a registry"):
            site = Site(folder, stack, version=args.containerd, runc=args.runc)
        try:
            if args.keep != "bare":
                lifecycle.run(site, image, only_install=args.keep == "installed", plain=args.plain)
        except Exception:
            failed = True
            print(site.diagnosis(), file=sys.stderr)
            traceback.print_exc()
        if args.keep:
            stay_up(site)
    sys.exit("tools/cluster: failed" if failed else 0)


try:
    main()
except KeyboardInterrupt:
    sys.exit(130)
