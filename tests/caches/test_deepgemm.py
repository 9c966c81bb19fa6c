"""A stand-in for the cache of sgl-deep-gemm 0.2.5, after its `deep_jit/cache/disk.hpp`."""

import os
import sys
from pathlib import Path

import pytest

from tests.caches.kit import install, manifest, new_pod, run
from tests.support.program import finish, kernelpkg, start

PROGRAM = """
import os, pathlib
folders = os.environ.get("DG_JIT_CACHE_DIR", os.path.expanduser("~/.dj")).split(":")
markers = [pathlib.Path(folder, "cache/gemm.01ab/.committed") for folder in folders]
marker = next(filter(pathlib.Path.exists, markers), markers[0])
print("hit" if marker.exists() else "compiled")
if not marker.exists():
    marker.parent.mkdir(parents=True, exist_ok=True)
    marker.with_name("kernel.cubin").write_text("code")
marker.touch()
"""
COMMAND = "--", sys.executable, "-c", PROGRAM


@pytest.fixture
def env():
    Path("site/deep_gemm/include/deep_jit").mkdir(parents=True)
    Path("site/deep_gemm/__init__.py").touch()
    return install("sgl_deep_gemm", "0.2.5")


@pytest.mark.parametrize("folders", [None, "mine:shared"])
def test_an_entry_keeps_its_marker_and_a_hit_that_touches_it_is_warm(env, folders):
    kernelpkg("record", "-o", "recorded", *COMMAND, env=env)
    assert manifest("deepgemm")["requires"]["package:sgl-deep-gemm"] == "0.2.5"
    pod = env | new_pod("pod") | {"DG_JIT_CACHE_DIR": folders}
    for _ in range(2):
        report, printed = run("recorded", *COMMAND, env=pod)
        assert "hit\n" in printed and report["warm"] and report["caches"][0]["seeded"] == 1
    assert not any(":" in name for name in os.listdir())


def test_its_own_folder_is_still_a_hit(env):
    assert finish(start(*COMMAND[2:], env=env)).stdout == "compiled\n"
    assert kernelpkg("run", "--require-warm", *COMMAND, env=env).stdout == "hit\n"
