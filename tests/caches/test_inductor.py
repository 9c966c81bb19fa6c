"""A real `torch.compile` program, from a recording, in another home."""

import sys
from pathlib import Path

import pytest

from tests.caches.kit import new_pod, run
from tests.support.program import kernelpkg

pytest.importorskip("torch")

PROGRAM = """
import sys, torch

@torch.compile
def scaled(x):
    return torch.softmax(x.sin() * 2, dim=1).sum(0) + x[0]

x = torch.linspace(0, 9, 512 * 4096, device=sys.argv[1]).reshape(512, -1)
torch.testing.assert_close(scaled(x), scaled.__wrapped__(x))
print("correct", dict(torch._dynamo.utils.counters["inductor"]))
"""
# This spares Inductor the libraries that it builds only to test the CPU.
QUICK = {"TORCHINDUCTOR_VEC_ISA_OK": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1"}


def program(device):
    Path("program.py").write_text(PROGRAM)
    return "--", sys.executable, Path("program.py").absolute(), device


@pytest.mark.parametrize(
    "device",
    [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)],
)
def test_a_recording_is_published_and_starts_another_home_with_no_compile(device):
    env = QUICK if device == "cpu" else {}
    kernelpkg("record", "-o", "recorded", "--version", "1", *program(device), env=env)
    kernelpkg("build", "recorded", "--publish", "registry")
    labels = [f"{path.name.replace('~', '/')}==1" for path in Path("recorded").iterdir()]
    assert "caches/inductor==1" in labels

    flags = "--registry", "registry", "--require-warm"
    report, printed = run(*labels, *flags, *program(device), env=env | new_pod("pod"))
    assert "'fxgraph_cache_hit': 1" in printed and "fxgraph_cache_miss" not in printed
    assert {cache["name"]: cache["hits"] for cache in report["caches"]}["inductor"] == 1
    assert not list(Path("pod").rglob("*.gch"))
    assert not list(Path("tmpdir").glob("kernelpkg-*"))  # the folder that its pickles name


@pytest.mark.slow
def test_its_cold_start_is_not_warm_and_its_restart_is():
    env = QUICK | {"TORCHINDUCTOR_CPP_CACHE_PRECOMPILE_HEADERS": "0"}
    report, _ = run("--require-warm", *program("cpu"), env=env, code=1)
    assert {work["tool"] for work in report["work"]} == {"inductor", "inductor-cpu"}
    assert all(work["covered"] and work["seconds"] > 0 for work in report["work"])
    assert len(report["unseen"]) == 1  # every hook fits this torch
    assert run(*program("cpu"), env=env)[0]["warm"]


@pytest.mark.slow
def test_a_kernel_that_is_tuned_before_it_has_a_name_is_reported_in_words():
    """Tuning needs a GPU, so each call fails here, once it has been noted."""
    script = """
import contextlib, types
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch._inductor.utils import Placeholder

for name in "triton_poi_fused_2", str(Placeholder.DESCRIPTIVE_NAME):
    with contextlib.suppress(TypeError):
        CachingAutotuner.bench(types.SimpleNamespace(inductor_meta={"kernel_name": name}))
"""
    report, _ = run("--", sys.executable, "-c", script)
    tuned = {work["what"] for work in report["work"] if work["verb"] == "tuned"}
    assert tuned == {"triton_poi_fused_2", "an unnamed kernel"}
