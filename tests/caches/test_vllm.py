"""vLLM: its real compile cache on the CPU, in the slow tests, and otherwise a stand-in."""

import ast
import json
import shutil
import sys
from pathlib import Path

import pytest

from kernelpkg.adapters.vllm import relocate_index
from tests.caches.kit import new_pod, record, run
from tests.support.packages import install_vllm
from tests.support.program import eventually, finish, kernelpkg, start
from tests.support.server import honest, serving

GRAPHS = "torch_compile_cache/d8793fd135/rank_0_0/backbone"
MODEL = """
import torch
from vllm.compilation.counter import compilation_counter as counter
from vllm.compilation.decorators import support_torch_compile
from vllm.config import CompilationConfig, DeviceConfig, VllmConfig, set_current_vllm_config
from vllm.forward_context import set_forward_context

torch.library.define("_C::rotary_embedding", "(Tensor x) -> Tensor")  # a pass looks it up

@support_torch_compile
class Tiny(torch.nn.Module):
    def __init__(self, *, vllm_config, prefix=""):
        super().__init__()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x.sin() * 2

compiling = CompilationConfig(mode=3, backend="inductor", cudagraph_mode="NONE", compile_sizes=[])
config = VllmConfig(device_config=DeviceConfig("cpu"), compilation_config=compiling)
with set_current_vllm_config(config):
    model = Tiny(vllm_config=config)
with set_forward_context(None, config), torch.inference_mode():
    torch.testing.assert_close(model(torch.ones(8)), torch.ones(8).sin() * 2)
print("MODEL", "compiled" if counter.num_inductor_compiles else "loaded")
"""


@pytest.mark.slow
@pytest.mark.parametrize("version", ["0.25.1", "0.35.0"])
def test_the_real_compile_cache_moves_between_pods(version):
    Path("model.py").write_text(MODEL)
    env = {
        "PYTHONPATH": ":".join(map(str, install_vllm(version))),
        "VLLM_API_KEY": "sk-first-secret",
        **dict.fromkeys(("VLLM_NO_USAGE_STATS", "HF_HUB_OFFLINE", "TORCHINDUCTOR_VEC_ISA_OK"), "1"),
    }
    command = "--", sys.executable, Path("model.py").absolute()
    assert "MODEL compiled" in kernelpkg("record", "-o", "recorded", *command, env=env).stdout
    files = filter(Path.is_file, Path("recorded").rglob("*"))
    assert not any(b"sk-first-secret" in file.read_bytes() for file in files)

    report, printed = run("recorded", "--require-warm", *command, env=env | new_pod("second"))
    assert "MODEL loaded" in printed and report["caches"][0]["hits"] == 1
    assert len(report["unseen"]) == 1  # every hook fits this release

    other = env | new_pod("third") | {"VLLM_DEEP_GEMM_WARMUP": "skip", "VLLM_API_KEY": "sk-another"}
    report, printed = run("recorded", *command, env=other)
    names = ["VLLM_API_KEY"] * (version == "0.25.1") + ["VLLM_DEEP_GEMM_WARMUP"]
    assert sorted(report["caches"][0]["differences"]) == [
        f"{name} differs from the recording" for name in names
    ]
    assert "MODEL compiled" in printed and not report["warm"]

    alone = env | new_pod("fourth")
    assert "MODEL compiled" in finish(start(command[-1], env=alone)).stdout
    assert "MODEL loaded" in kernelpkg("run", "--require-warm", *command, env=alone).stdout


def index(root):
    """As vLLM 0.25.1 writes it."""
    handle = "artifact_0", f"{root}/{GRAPHS}/artifact_0"
    return {((1, 2048), 0, "inductor_standalone"): {"cache_key": "a", "graph_handle": handle}}


def test_the_index_of_graphs_is_rewritten_for_its_new_folder():
    path = f"/it's new/{GRAPHS}/vllm_compile_cache.py"
    content = repr(index("/old")).encode()
    assert ast.literal_eval(relocate_index(content, path).decode()) == index("/it's new")
    with pytest.raises(ValueError, match="cut short"):
        relocate_index(content[:-9], path)


@pytest.mark.parametrize("program", ["-m vllm.entrypoints.server", "script.py"])
def test_vllm_starts_to_import_while_its_caches_are_downloaded(registry, program):
    Path("site/vllm/engine").mkdir(parents=True)
    Path("site/vllm/entrypoints").mkdir()
    Path("site/vllm/__init__.py").write_text("open('importing', 'w').close()")
    Path("site/vllm/engine/arg_utils.py").touch()
    Path("site/torch.py").touch()
    read = "print(open(os.environ['VLLM_CACHE_ROOT'] + '/modelinfos/a.json').read())"
    Path("site/vllm/entrypoints/server.py").write_text(f"import os, vllm.engine.arg_utils; {read}")
    Path("script.py").write_text(f"import os, vllm, torch; {read}")
    record("VLLM_CACHE_ROOT:modelinfos/a.json")
    kernelpkg("build", "recorded", "--label", "1", "--publish", registry)
    shutil.rmtree("recorded")

    env = {"PYTHONPATH": Path("site").absolute(), "KERNELPKG_ALLOW_UNSIGNED": "1"}
    command = "--", sys.executable, *program.split()
    with serving(registry) as server:
        server.inject(lambda request: eventually(Path("importing").exists) and honest(request))
        flags = "--registry", server.url, "--json"
        result = kernelpkg("run", "caches/vllm==1", *flags, *command, env=env)
    assert "recorded\n" in result.stderr and json.loads(result.stdout)["warm"]
