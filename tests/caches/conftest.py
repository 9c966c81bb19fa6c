import os

import pytest

from kernelpkg.adapters.tools import TOOLS


@pytest.fixture(autouse=True)
def bare_machine(tmp_path, monkeypatch):
    """An empty home and temp folder, and no tool pointed anywhere."""
    for tool in TOOLS:
        monkeypatch.delenv(tool.variable, raising=False)
    for name in ("HOME", "TMPDIR"):
        (tmp_path / name.lower()).mkdir()
        monkeypatch.setenv(name, os.fspath(tmp_path / name.lower()))
    monkeypatch.setenv("KERNELPKG_GPU", "NVIDIA H200")
    monkeypatch.chdir(tmp_path)
