"""Installed outside the checkout, the package builds and loads its built-in modules."""

import shutil
import subprocess
import sys

import pytest

from tests.support.program import REPO, python

TOP_LEVEL = ("kernelpkg", "build_farm", "manifests")


def from_wheel(work):
    command = [sys.executable, "-m", "build", "--no-isolation", "--outdir", work, REPO]
    subprocess.run(command, check=True, capture_output=True)  # by way of the sdist
    return next(work.glob("*.whl"))


def from_git(work):
    for name in TOP_LEVEL:
        shutil.copytree(REPO / name, work / name)
    for file in filter(lambda path: path.is_file(), REPO.iterdir()):
        shutil.copy(file, work)
    git = ["git", "-C", work, "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for arguments in (["init"], ["add", "."], ["commit", "-m", "Test"]):
        subprocess.run([*git, *arguments], check=True, capture_output=True)
    return f"git+file://{work}"


@pytest.mark.parametrize("source", [from_wheel, pytest.param(from_git, marks=pytest.mark.slow)])
def test_an_installed_copy_builds_and_loads(source, tmp_path):
    (tmp_path / "source").mkdir()
    pip = ["pip", "install", "--no-deps", "--no-build-isolation", "--no-index", "--target"]
    command = [sys.executable, "-m", *pip, tmp_path / "site", source(tmp_path / "source")]
    subprocess.run(command, check=True, capture_output=True)
    shutil.rmtree(tmp_path / "source")
    script = """
        import build_farm, kernelpkg, os
        from kernelpkg.sources.find import builtin_folder, builtin_names
        for path in (kernelpkg.__file__, build_farm.__file__, str(builtin_folder())):
            assert path.startswith(os.environ["PYTHONPATH"]), path
        print(*builtin_names(), kernelpkg.get("sparse_metadata").wait(300))
    """
    result = python(script, cwd=tmp_path, env={"PYTHONPATH": tmp_path / "site"})
    assert result.stdout.split() == ["moe", "sparse_metadata", "topk", "True"]
    assert list((tmp_path / "site").glob("*.pth"))
