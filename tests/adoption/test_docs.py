"""The manual's `sh` blocks run, in order, as a newcomer would type them."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from kernelpkg.settings import Settings
from tests.support.program import REPO, environment

PAGES = sorted((REPO / "docs").glob("*.md"))


def commands(page):
    return "".join(re.findall(r"^```sh\n(.*?)^```", page.read_text(), re.S | re.M))


@pytest.mark.parametrize(
    "page", [p for p in (REPO / "README.md", *PAGES) if commands(p)], ids=lambda p: p.name
)
def test_commands(page, tmp_path):
    shutil.copytree(REPO / "examples", tmp_path / "examples")
    script = re.sub(r"^! (.*)", r"if \1; then exit 1; fi", commands(page), flags=re.M)
    env = environment()
    env["PATH"] = f"{Path(sys.executable).parent}:{env['PATH']}"
    result = subprocess.run(
        ["bash", "-exo", "pipefail", "-c", script],
        cwd=tmp_path,
        env=env,
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize(
    "page", [REPO / "README.md", REPO / "cache/README.md", *PAGES], ids=lambda p: p.name
)
def test_links(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.S)
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.name)
def test_no_heading_is_repeated(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.S)
    headings = re.findall(r"^#+ .*", prose, re.M)
    assert len(headings) == len(set(headings))


def test_the_readme_lists_every_page():
    assert [p.name for p in PAGES if f"docs/{p.name}" not in (REPO / "README.md").read_text()] == []


def test_every_setting_is_documented():
    documented = re.findall(r"^\| `KERNELPKG_(\w+)`", (REPO / "docs/settings.md").read_text(), re.M)
    assert set(map(str.lower, documented)) == set(Settings._fields) - {"journal", "tuning_folder"}
