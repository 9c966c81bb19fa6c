import os
import shutil
import signal

import hypothesis
import pytest

from kernelpkg.host import probe
from tests.support.program import REPO
from tests.support.server import serving

_UNTIMED = {"deadline": None, "suppress_health_check": list(hypothesis.HealthCheck)}
hypothesis.settings.register_profile("short", max_examples=60, derandomize=True, **_UNTIMED)
hypothesis.settings.register_profile("long", max_examples=5000, **_UNTIMED)
hypothesis.settings.load_profile("short")


def pytest_configure():
    # A shell's background jobs ignore Ctrl-C, and nohup's a hang-up. Their children inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not probe.visible_gpus():
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(autouse=True)
def cache(request, tmp_path, monkeypatch):
    """Every test, and every process that it starts, has an empty cache and no other settings."""
    for name in list(os.environ):
        if name.startswith("KERNELPKG_") or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("KERNELPKG_CONFIG", os.devnull)
    monkeypatch.setenv("KERNELPKG_CACHE", str(tmp_path / "cache"))
    if not request.node.get_closest_marker("slow"):  # those install with the user's pip settings
        monkeypatch.setenv("HOME", str(tmp_path / "user"))  # `run` seeds folders in the home
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.setenv("KERNELPKG_ARCH", "9.0")
    return tmp_path / "cache"


@pytest.fixture
def scale(tmp_path):
    """A copy of a module that builds in under a second."""
    return shutil.copytree(REPO / "examples" / "scale", tmp_path / "scale")


@pytest.fixture
def registry(tmp_path):
    """Where a folder registry goes."""
    return tmp_path / "registry"


@pytest.fixture
def server(registry, monkeypatch):
    """That folder over HTTP, as the one registry of every client."""
    with serving(registry) as server:
        monkeypatch.setenv("KERNELPKG_REGISTRY", server.url)
        yield server
