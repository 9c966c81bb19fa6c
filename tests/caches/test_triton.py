"""Real Triton, which compiles for a named target with no GPU."""

import importlib.util
import shutil
import sys
from pathlib import Path

import pytest

from tests.support.program import kernelpkg

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")

WORKLOAD = """
import triton, triton.language as tl
from triton.backends.compiler import GPUTarget

@triton.jit
def fill(out, size: tl.constexpr):
    tl.store(out + tl.arange(0, size), 1.0)

triton.knobs.compilation.listener = lambda cache_hit, **_: print("hit" if cache_hit else "compiled")
for size in (32, 64):
    source = triton.compiler.ASTSource(fill, {"out": "*fp32", "size": "constexpr"}, {"size": size})
    assert triton.compile(source, GPUTarget("cuda", 90, 32)).asm["cubin"]
"""


def test_a_recording_serves_under_another_path(tmp_path):
    Path("first").mkdir()
    Path("first/work.py").write_text(WORKLOAD)
    recording = kernelpkg("record", "-o", "first/out", "--", sys.executable, "first/work.py")
    assert recording.stdout == "compiled\n" * 2
    assert "package:triton" in Path("first/out/caches~triton/module.toml").read_text()
    assert all("tmpdir" not in file.read_text() for file in Path().rglob("__grp__*"))
    shutil.move("first", "second")
    command = "second/out", "--require-warm", "--", sys.executable, "second/work.py"
    assert kernelpkg("run", *command).stdout == "hit\n" * 2
