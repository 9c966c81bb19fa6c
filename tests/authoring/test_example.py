"""The example package's CI job runs, step by step, and so do its tests."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests.farm.kit import SLIM, build_one, real
from tests.support.program import REPO, environment

EXAMPLE = REPO / "examples/tilecopy"
WORKFLOW = ".github/workflows/wheel.yml"


def shell(script, folder, env=None):
    env = environment(env)
    env["PATH"] = f"{Path(sys.executable).parent}:{env['PATH']}"
    done = subprocess.run(
        ["bash", "-ec", script], cwd=folder, env=env, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def project(tmp_path):
    return shutil.copytree(EXAMPLE, tmp_path / "project")


@pytest.mark.slow
def test_the_job_makes_a_wheel_that_needs_no_build(project):
    steps = yaml.safe_load((project / WORKFLOW).read_text())["jobs"]["wheel"]["steps"]
    _install_tools, *scripts = (step for step in steps if "run" in step)
    said = [shell(step["run"], project, step.get("env")) for step in scripts]
    assert " passed" in said[-1]
    assert len([*project.glob("installed/tilecopy/transpose/module.bundles/*/*.cubin")]) == 2


@pytest.mark.slow
def test_it_builds_where_there_is_only_nvrtc(project):
    real("nvrtc")
    build_one(project / "tilecopy/transpose", "--arch=9.0", env=SLIM)


@pytest.mark.gpu
def test_its_kernels_transpose(project):
    said = shell("python -m pytest -q tests", project, {"KERNELPKG_ON_MISS": "wait"})
    assert " passed" in said and "skipped" not in said


@pytest.mark.skipif(not shutil.which("actionlint"), reason="needs actionlint on PATH")
def test_actionlint_accepts_the_job():
    assert shell(f"actionlint {WORKFLOW}", EXAMPLE) == ""
