import shutil

import pytest

from tests.farm.kit import Toolkit


@pytest.fixture
def toolkit(tmp_path, monkeypatch):
    kit = Toolkit(tmp_path / "toolkit")
    monkeypatch.setenv("CUDA_HOME", str(kit.home))
    return kit


@pytest.fixture(scope="session")
def answers(tmp_path_factory):
    return tmp_path_factory.mktemp("answers")


@pytest.fixture(autouse=True)
def shared_answers(cache, answers):
    """Asking each compiler what it is, once for every test's cache, would double the run."""
    shutil.copytree(answers, cache / "units" / "compilers")
    yield
    if (cache / "units" / "compilers").is_dir() and not any(answers.iterdir()):
        shutil.copytree(cache / "units" / "compilers", answers, dirs_exist_ok=True)
