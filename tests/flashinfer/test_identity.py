"""One module has one name and key, wherever and however it is asked for."""

import json

import pytest

from kernelpkg.adapters.flashinfer import names
from kernelpkg.jit.commands import read_command
from kernelpkg.model.arch import Arch
from kernelpkg.model.names import check_name
from tests.flashinfer.installs import APP, NEW, OLD, install, using
from tests.support.program import finish, python, start


def ask(*questions, env):
    return json.loads(finish(start(APP / "keys.py", *questions, env=env)).stdout)


@pytest.mark.slow
@pytest.mark.parametrize("version", [OLD, NEW])
def test_a_farm_and_a_pod_agree(version, pod, tmp_path):
    shorts = [name for name in names.SHORT_NAMES if (name, version) != ("sparse_metadata", OLD)]
    others = [f"{name} {target}" for name in shorts for target in ("10.0 12.8", "9.0 12.6")]
    wanted = [f"{name} 9.0 13.0" for name in shorts]
    others.append("sparse_metadata 8.0 13.0")
    farm = using(install(version), tmp_path / "farm") | {"KERNELPKG_ARCH": None}
    by_name = ask(*others, *wanted, env=farm)

    script = """
        import json, keys, random
        from flashinfer import jit
        from flashinfer.jit import dsv3_optimizations, fused_moe, topk
        from kernelpkg.adapters.flashinfer.hook import ADAPTER
        from kernelpkg.jit.serve import Request

        generators = [
            topk.gen_topk_module,
            getattr(jit, "gen_prims_ts_q_token_kv_block_sparse_metadata_module", None),
            dsv3_optimizations.gen_dsv3_fused_routing_module,
            fused_moe.gen_cutlass_fused_moe_sm90_module,
        ]
        specs = [generate() for generate in generators if generate]
        for spec in specs:
            random.shuffle(spec.sources)
        print(json.dumps([keys.summary(Request(ADAPTER, spec).sources) for spec in specs]))
    """
    noise = {"FLASHINFER_NVCC_THREADS": "8", "CC": "gcc-99", "KERNELPKG_CUDA": "13.0"}
    live = json.loads(python(script, env=pod(install(version), **noise)).stdout)
    assert live == [by_name[question] for question in wanted]
    assert [(name, arch) for name, _, arch in live] == [
        (f"flashinfer/{n}", "sm_90a") for n in shorts
    ]
    assert by_name["fused_moe 9.0 12.6"][1] != by_name["fused_moe 9.0 13.0"][1]
    lacking = f"FlashInfer {OLD} has no flashinfer/sparse_metadata"
    assert (lacking in by_name["sparse_metadata 8.0 13.0"]) == (version == OLD)


def test_names_and_targets(farm):
    archs = {
        "8.9 13.0": "sm_89",
        "9.0 12.8": "sm_90a",
        "10.0f 13.0": "sm_100f",
        "10.7 13.0": "sm_100f",
        "12.0 12.8": "sm_120a",
        "12.0 13.0": "sm_120f",
        "12.0a 13.0": "sm_120a",
        "12.1 13.0": "sm_121a",
    }
    spellings = ["norm", "jit.norm.gen_norm_module", "flashinfer.jit.norm:gen_norm_module"]
    refusals = {
        "top_k 9.0": "did you mean 'topk'?",
        "jit.nowhere.gen_module 9.0": "unknown module",
        "jit.gen_act_and_mul_module 9.0": "takes arguments: act_func_name",
        "jit.core.get_tmpdir 9.0": "does not generate a module",
        "fused_moe 8.0": "no fused MoE for sm_80",
        "jit.fused_moe.gen_cutlass_fused_moe_sm100_module 9.0": "No supported CUDA architectures",
        "jit.fused_moe.gen_cutlass_fused_moe_sm89_module 9.0": "for sm_89, not sm_90a",
    }
    answers = ask(
        *(f"sparse_metadata {target}" for target in archs),
        *(f"{name} 9.0 13.0" for name in spellings),
        *(f"{question} 13.0" for question in refusals),
        env=farm,
    )
    assert {target: answers[f"sparse_metadata {target}"][2] for target in archs} == archs
    assert len({tuple(answers[f"{name} 9.0 13.0"]) for name in spellings}) == 1
    assert answers["norm 9.0 13.0"][0] == "flashinfer/norm"
    for question, message in refusals.items():
        assert message in answers[f"{question} 13.0"]


def test_what_a_module_is_made_of(farm):
    script = """
        import os, pathlib, tiny
        from unittest import mock
        from flashinfer.jit import env, gen_act_and_mul_module
        from flashinfer.jit.cubin_loader import ensure_symlink
        from kernelpkg.adapters.flashinfer.hook import ADAPTER
        from kernelpkg.jit.serve import Request

        def own_files(spec):
            root = pathlib.Path(Request(ADAPTER, spec).sources.roots["."])
            return sorted(str(p.relative_to(root)) for p in root.rglob("*") if p.is_file())

        def key(**variables):
            with mock.patch.dict(os.environ, variables):
                return Request(ADAPTER, tiny.gen_tiny_module()).sources.key

        # These share one folder with every other module.
        gen_act_and_mul_module("gelu"), tiny.gen_tiny_module()
        assert own_files(gen_act_and_mul_module("silu")) == ["generated/silu_and_mul.cu"]

        # Downloaded headers are reached through a link, among thousands of cubins.
        cubins = env.FLASHINFER_CUBIN_DIR
        for name in ("abc/export/Enums.h", "abc/kernel.cubin", "abc/other.h"):
            tiny.write_if_different(cubins / name, name)
        ensure_symlink(cubins / "flashinfer/x", cubins / "abc/export")
        linked = tiny.generate("linked", "//", extra_include_paths=[cubins])
        assert own_files(linked) == [
            "cubins/flashinfer/x/Enums.h", "generated/linked/config.inc", "generated/linked/tiny.cu"
        ]

        # A user's folder may shadow any of FlashInfer's headers.
        overlay = env.FLASHINFER_BASE_DIR / "overlay"
        tiny.write_if_different(overlay / "flashinfer/math.cuh", "//")
        assert "outside/flashinfer/math.cuh" in own_files(
            tiny.generate("shadowed", "//", extra_cuda_cflags=[f"-I{overlay}"])
        )

        tiny.write_if_different(forced := env.FLASHINFER_BASE_DIR / "forced/first.h", "//")
        spec = tiny.generate("forcing", "//", extra_cuda_cflags=["-include", str(forced)])
        assert Request(ADAPTER, spec).sources.manifest.flags[-1] == "${.}/outside/first.h"

        assert key() == key(FLASHINFER_CUDA_ARCH_LIST="8.0 9.0a")
        assert len({
            key(),
            key(FLASHINFER_EXTRA_CUDAFLAGS="-DX"),
            key(FLASHINFER_EXTRA_LDFLAGS="-lm"),
            key(FLASHINFER_JIT_VERBOSE="1"),
        }) == 4
    """
    python(script, env=farm | {"KERNELPKG_FLASHINFER": "1"})


def test_a_command_is_read_as_the_shell_would_read_it():
    command = read_command(
        [
            *("-ccbin", "gcc-12", "$common_cflags", "--threads=4", "", r"-DPATH=\"a/b\""),
            *("-gencode=arch=compute_90a,code=sm_90a", "-gencode arch=compute_80,code=sm_80"),
            "-I/c -Xcompiler -O2",
        ],
        ["-DX", "-I/a folder/cub", "-isystem /b"],
    )
    assert command.flags == ("-DX", '-DPATH="a/b"', "-Xcompiler", "-O2")
    assert command.include_dirs == ("/a folder/cub", "/c")
    assert command.system_include_dirs == ("/b",)
    assert command.archs == (Arch(9, 0, "a"), Arch(8, 0))


def test_any_spec_name_gives_a_valid_name_of_its_own():
    awkward = ["a b", "a_b", "a/b", ".a", "x" * 300, "x" * 301]
    assert len({check_name(names.module_name(name)) for name in awkward}) == len(awkward)
