"""Real Triton, which compiles for a named target with no GPU."""

import importlib.util
import shutil
import sys
from pathlib import Path

import pytest

from tests.caches.kit import run
from tests.support.program import finish, kernelpkg, start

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


def test_tritons_own_cache_is_still_a_hit_and_a_compile_is_timed():
    Path("work.py").write_text(WORKLOAD)
    assert finish(start("work.py")).stdout == "compiled\n" * 2
    Path("work.py").write_text(WORKLOAD.replace("(32, 64)", "(32, 64, 128)"))
    report, printed = run("--", sys.executable, "work.py")
    assert printed == "hit\nhit\ncompiled\n"
    (work,), (cache,) = report["work"], report["caches"]
    assert (work["tool"], work["what"], cache["hits"]) == ("triton", "fill", 2)
    assert work["seconds"] > 0


def test_each_ranks_own_folder_is_seeded_whatever_the_job_is_called():
    own_folder = "import os, sys; os.environ['TRITON_CACHE_DIR'] = '/'.join(sys.argv[1:])"
    Path("rank.py").write_text(own_folder + WORKLOAD)
    engine = "--", "sh", "-c", "$1 rank.py $0 0 && $1 rank.py $0 1"
    kernelpkg("record", "-o", "recorded", *engine, "first", sys.executable)
    again = kernelpkg("run", "recorded", "--require-warm", *engine, "second", sys.executable)
    assert again.stdout == "hit\n" * 4


def test_a_compile_for_blackwell_is_seen_though_it_has_another_ptxas():
    Path("work.py").write_text(WORKLOAD.replace('"cuda", 90', '"cuda", 100'))
    (work,) = run("--", sys.executable, "work.py")[0]["work"]
    assert work["tool"] == "triton"
