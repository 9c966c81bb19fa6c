import json
import os

import pytest

from tests.farm.kit import NO_RUNTIME_HEADER, Toolkit
from tests.support.program import edit


@pytest.fixture
def toolkit(tmp_path, monkeypatch):
    kit = Toolkit(tmp_path / "toolkit")
    monkeypatch.setenv("CUDA_HOME", str(kit.home))
    return kit


@pytest.fixture
def quick_scale(scale):
    """The `scale` module, compiled without cuda_runtime.h."""
    edit(scale / "module.toml", '["-DOFFSET=0"]', json.dumps(["-DOFFSET=0", *NO_RUNTIME_HEADER]))
    return scale


@pytest.fixture(scope="session")
def new_cache(tmp_path_factory):
    """A function that makes an empty cache, in which the compilers are already inspected.

    All tests and xdist workers share those answers, as each is filed by its program and PATH.
    """
    top = tmp_path_factory.getbasetemp()
    answers = (top.parent if "PYTEST_XDIST_WORKER" in os.environ else top) / "compilers"
    answers.mkdir(exist_ok=True)

    def make(folder):
        (folder / "units").mkdir(parents=True)
        (folder / "units" / "compilers").symlink_to(answers)
        return folder

    return make


@pytest.fixture(autouse=True)
def inspected_compilers(cache, new_cache):
    new_cache(cache)
