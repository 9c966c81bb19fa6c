import os

import pytest

from kernelpkg.adapters.caches import ADAPTERS


@pytest.fixture(autouse=True)
def bare_machine(tmp_path, monkeypatch):
    """An empty home and temp folder, and no tool pointed anywhere."""
    for name in (*(adapter.variable for adapter in ADAPTERS), "XDG_CACHE_HOME", "TRITON_HOME"):
        monkeypatch.delenv(name, raising=False)
    for name in ("HOME", "TMPDIR"):
        (tmp_path / name.lower()).mkdir()
        monkeypatch.setenv(name, os.fspath(tmp_path / name.lower()))
    monkeypatch.setenv("KERNELPKG_GPU", "NVIDIA H200")
    monkeypatch.chdir(tmp_path)
