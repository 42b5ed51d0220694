"""Unpack a bundle in place, as a virtual environment on top of the Python that runs this.

That way every process that snapfs starts finds both the bundle's packages and the host's, such as
torch and cuda-bindings, and no PYTHONPATH leaks into workloads.
"""

import compileall
import os
import shutil
import sys
import tarfile
import tempfile
import venv
from pathlib import Path

HERE = Path(__file__).resolve().parent


def unpack(draft: Path, version: str) -> None:
    venv.create(draft, symlinks=True)
    for path in (HERE / "payload.tar.gz", *HERE.glob("bench.tar.xz")):
        with tarfile.open(path) as archive:
            archive.extraction_filter = lambda member, _: member
            archive.extractall(draft)
    # The host's folders are added as plain paths, because running the host's own .pth files can add
    # 60 ms to every restore.
    paths = "\n".join(["../../../site", *sys.path[1:], "../../../fallback", ""])
    (draft / f"lib/python{version}/site-packages/bundle.pth").write_text(paths)
    compileall.compile_dir(draft / "site", quiet=2, workers=0)


def main() -> None:
    wanted, version = (
        (HERE / "python-version").read_text().strip(),
        "{}.{}".format(*sys.version_info),
    )
    if version != wanted:
        sys.exit(
            f"snapfs: this bundle is for Python {wanted}, and {sys.executable} is {version}. "
            f"Name the right one in PYTHON, or build again: tools/bundle --python {version} DIR"
        )
    target = HERE / "unpacked"
    try:
        with tempfile.TemporaryDirectory(dir=HERE) as scratch:
            unpack(Path(scratch, "draft"), version)
            # A concurrent first run may have finished first.
            if not (target / "bin/python").exists():
                shutil.rmtree(target, ignore_errors=True)
                os.rename(Path(scratch, "draft"), target)
    except (OSError, EOFError, tarfile.TarError) as error:
        if not (target / "bin/python").exists():
            sys.exit(f"snapfs: can't unpack {HERE}: {error}. Copy it whole, to a writable place.")


if __name__ == "__main__":
    main()
