"""Checks the manual: its commands parse, its links resolve, and its tour runs."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from snapfs.cli import build_parser

ROOT = Path(__file__).resolve().parent.parent
README = ROOT / "README.md"
PAGES = [README, *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, languages):
    return re.findall(rf"^```(?:{languages})\n(.*?)^```", page.read_text(), re.M | re.S)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings}


def test_every_command_parses():
    text = "".join(block for page in PAGES for block in blocks(page, "sh|console"))
    text = text.replace('sudo -EH "$(which snapfs)"', "snapfs")
    text = re.sub(r"\$!|\bPID\b|\$\([^()]*\)", "1", text.replace("\\\n", " "))
    commands = re.findall(r"(?:^|\$ |&& )snapfs (.*?)(?= &| \|| >| #|$)", text, re.M)
    assert len(commands) > 30
    for command in commands:
        words, _, _ = command.partition(" -- ")
        assert build_parser().parse_args(shlex.split(words)).run, command


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_and_path_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), (path, anchor)
    for path in re.findall(r"`((?:snapfs|restore|tests|tools)/[\w./-]+)", page.read_text()):
        assert (ROOT / path).exists(), path


def test_the_readme_names_every_page():
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in README.read_text()] == []


@pytest.mark.parametrize(("page", "name"), [("README.md", "embedder"), ("docs/gpu.md", "llm")])
def test_a_pages_class_is_the_example_that_the_tests_serve(page, name):
    example = (ROOT / f"tools/examples/{name}.py").read_text()
    for line in blocks(ROOT / page, "python")[0].splitlines():
        assert line.partition("  #")[0].rstrip() in example


def test_the_readmes_tour_of_files_runs(tmp_path):
    (tour,) = [block for block in blocks(README, "sh") if "snapfs mount" in block]
    (tmp_path / "docs").symlink_to(ROOT / "docs")
    env = os.environ | {"PATH": f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"}
    try:
        subprocess.run(["bash", "-ec", tour], cwd=tmp_path, env=env, check=True)
    finally:
        subprocess.run(["umount", "--lazy", tmp_path / "mnt"], capture_output=True)
