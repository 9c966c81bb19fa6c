from pathlib import Path

import pytest

import kernelpkg
from kernelpkg.runtime.gate import gates
from kernelpkg.runtime.switch import builtin_switches


@pytest.fixture(scope="session")
def shared_cache(tmp_path_factory):
    return tmp_path_factory.mktemp("shared-cache")


@pytest.fixture
def probes(shared_cache, monkeypatch):
    """A ready `cubin` module, which is built once."""
    with monkeypatch.context() as patch:
        patch.setenv("KERNELPKG_CACHE", str(shared_cache))
        module = kernelpkg.get(Path(__file__).with_name("probes"))
        assert module.wait(300)
    return module


@pytest.fixture(autouse=True)
def own_switches(monkeypatch):
    """`agree()` sees only the test's own switches, and not the built-in ops' or other tests'."""
    monkeypatch.delenv("WORLD_SIZE", raising=False)
    others = gates[:], builtin_switches[:]
    gates[:] = builtin_switches[:] = []
    yield
    gates[:], builtin_switches[:] = others
