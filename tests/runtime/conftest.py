from pathlib import Path

import pytest

import kernelpkg
from kernelpkg.runtime import native
from kernelpkg.runtime.gate import gates
from kernelpkg.runtime.switch import builtin_switches
from kernelpkg.settings import load_settings


@pytest.fixture(scope="session")
def shared_cache(tmp_path_factory):
    return tmp_path_factory.mktemp("shared-cache")


def built_once(folder, shared_cache):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KERNELPKG_CACHE", str(shared_cache))
        module = kernelpkg.get(Path(__file__).parent / folder)
        assert module.wait(300)
    return module


@pytest.fixture
def probes(shared_cache):
    """A ready `cubin` module of plain kernels."""
    return built_once("probes", shared_cache)


@pytest.fixture
def typed(shared_cache):
    """The kernels that take small numbers, typed pointers, structs and tensor maps."""
    return built_once("typed", shared_cache).kernels


@pytest.fixture
def together(shared_cache):
    """The kernels whose blocks work together, in clusters or as a grid."""
    return built_once("together", shared_cache).kernels


@pytest.fixture
def native_launcher(shared_cache):
    """The native launcher, loaded."""
    built_once(native.MANIFEST, shared_cache)
    launcher = native.NativeLauncher()
    launcher.review(load_settings()._replace(cache=shared_cache), 0, is_busy=False)
    assert launcher.is_loaded
    return launcher


@pytest.fixture(params=["python", "native"])
def either_path(request, monkeypatch):
    """Runs a test with its launches queued by Python, and again by the native launcher."""
    if request.param == "native":
        monkeypatch.setattr(native, "launcher", request.getfixturevalue("native_launcher"))
    else:
        monkeypatch.setattr(native, "launcher", native.NativeLauncher(is_wanted=False))


@pytest.fixture(autouse=True)
def own_switches(monkeypatch):
    """`agree()` sees only the test's own switches, and not the built-in ops' or other tests'."""
    monkeypatch.delenv("WORLD_SIZE", raising=False)
    others = gates[:], builtin_switches[:]
    gates[:] = builtin_switches[:] = []
    yield
    gates[:], builtin_switches[:] = others
