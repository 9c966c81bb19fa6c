"""The CuTe objects of QuACK, FlashAttention 4 and SGLang. The slow tests run the real tools."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from kernelpkg.adapters.cute import whole_object
from kernelpkg.host import facts
from tests.caches.kit import install, manifest, new_pod, record, run, tool
from tests.caches.test_sglang_jit import NEEDS
from tests.flashinfer import installs
from tests.support.packages import installed
from tests.support.program import finish, kernelpkg, start

PROGRAM = Path(__file__).with_name("cute_program.py")
SOFTMAX = "QUACK_CACHE_DIR:fingerprint/softmax.o"

# After nvidia-cutlass-dsl 4.8.0.
DSL = """
import pathlib
class Compiled:
    def export_to_c(self, object_file_path, function_name):
        pathlib.Path(object_file_path).write_text("code")
class CompileCallable:
    def __call__(self, function):
        return Compiled()
compile = CompileCallable()
"""


def stand_in(source):
    Path("site/cutlass").mkdir(parents=True)
    Path("site/cutlass/cute.py").write_text(source)
    return install("nvidia_cutlass_dsl", "4.8.0")


def test_an_object_is_bound_to_what_its_key_leaves_out():
    record(SOFTMAX, env=install("quack_kernels", "0.6.5"))
    requires = manifest("quack")["requires"]
    assert (requires["capability"], requires["gpu"]) == ("9.0", "NVIDIA H200")
    assert requires["cpu-features"] == facts.lookup("cpu-features")
    env = install("other", "1") | {"CUTE_DSL_ARCH": "sm_80"}
    report, printed = run("recorded", *tool(SOFTMAX), env=env)
    assert "CUTE_DSL_ARCH unset, and this host has sm_80" in report["unused"]["caches/quack"]
    assert "made now" in printed


def test_a_compile_is_covered_only_if_a_cache_gets_its_result():
    script = """
import os, cutlass.cute as cute
def kept(): ...
def lost(): ...
cute.compile(kept).export_to_c(object_file_path=os.environ["QUACK_CACHE_DIR"] + "/k.o", function_name="f")
cute.compile(lost)
"""  # noqa: E501
    report, _ = run("--", sys.executable, "-c", script, env=stand_in(DSL))
    assert sorted((w["tool"], w["what"], w["covered"], w["caller"]) for w in report["work"]) == [
        ("cute.compile", "lost", False, "<string>:6"),
        ("quack", "kept", True, ""),
    ]


def test_quack_keeps_the_hits_that_it_has_alone_in_both_of_its_folders():
    own = {"tmpdir/me/quack_cache/fingerprint/softmax.o", "home/.quack/cache/K/gemm.autotune.json"}
    for path in map(Path, own):
        path.parent.mkdir(parents=True)
        path.write_text("its own")
    files = tool(SOFTMAX, "QUACK_CACHE_DIR:K/gemm.autotune.json")
    report, printed = run(*files, env={"LOGNAME": "me"})
    assert report["warm"] and printed.count("its own") == 2


def test_an_object_that_is_cut_short_is_refused():
    subprocess.run(["gcc", "-c", "-xc", os.devnull, "-o", "whole.o"], check=True)
    whole = Path("whole.o").read_bytes()
    assert whole_object(whole, "") == whole
    for length in (0, 2, 40, 64, len(whole) - 1):
        with pytest.raises(ValueError, match="cut short"):
            whole_object(whole[:length], "")


def real(name, dsl="4.8.0"):
    """The variables of a machine with the real DSL and one of the tools that call it."""
    parts = (f"nvidia-cutlass-dsl{part}=={dsl}" for part in DSL_PARTS[dsl])
    top = installed(f"cute-dsl/{dsl}", "--no-deps", *parts)
    (packages,) = top.glob("nvidia_cutlass_dsl/*_packages")
    sites = [top, packages, installed("quack", "--no-deps", "quack-kernels==0.6.5")]
    if name == "flash-attn":
        sites.append(installed("flash-attn", "--no-deps", "flash-attn-4==4.0.0b43"))
    elif name == "vllm":
        version = "0.35.0" if dsl == "4.8.0" else "0.25.1"
        sites.append(installed(f"vllm/{version}", "--no-deps", f"vllm=={version}", "xgrammar"))
    elif name.startswith("sglang"):
        version = "1.0.1" if name == "sglang" else "0.5.17"
        options = "--no-deps", "--only-binary=:all:", "--python-version=3.12"
        sites.append(installed(f"sglang/{version}", *options, f"sglang=={version}"))
        sites.append(installed("sglang/needs", *NEEDS))
    elif name == "flashinfer":
        sites.append(installs.install(installs.CURRENT))
    return {
        "PYTHONPATH": os.pathsep.join(map(str, sites)),
        "CUTE_DSL_ARCH": "sm_90a",
        "TVM_FFI_DISABLE_TORCH_C_DLPACK": "1",
        "FLASHINFER_NO_DOWNLOAD": "1",
        "FLASHINFER_CUBINS_REPOSITORY": os.path.abspath("no-cubins"),
    }


DSL_PARTS = {
    "4.5.2": ("", "-libs-base"),
    "4.8.0": ("", "-libs-base", "-libs-core", "-libs-cu13"),
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "dsl", "cache_name"),
    [
        ("quack", "4.8.0", "quack"),
        ("sglang", "4.8.0", "sglang-cute"),
        ("sglang-attention", "4.8.0", "flash-attention-cute"),
        ("flash-attn", "4.8.0", "flash-attention-cute"),
        ("flashinfer", "4.8.0", "flashinfer-cute-dsl"),
        ("vllm", "4.8.0", "flash-attention-cute"),
        ("vllm", "4.5.2", "flash-attention-cute"),
    ],
)
def test_a_real_object_is_recorded_and_loaded_on_another_machine(name, dsl, cache_name):
    env, command = real(name, dsl), ("--", sys.executable, PROGRAM, name)
    cold = env | new_pod("cold")
    report, printed = run(*command, env=cold)
    assert "compiling" in printed
    assert [(w["tool"], w["covered"]) for w in report["work"]] == [(cache_name, True)]
    report, printed = run(*command, env=cold)
    assert report["warm"] and "compiling" not in printed

    assert "warning:" not in kernelpkg("record", "-o", "recorded", *command, env=env).stderr
    assert os.listdir("recorded") == [f"caches~{cache_name}"]
    report, printed = run("recorded", *command, env=env | new_pod("pod"))
    assert report["warm"] and "compiling" not in printed


@pytest.mark.slow
def test_sglangs_objects_are_seeded_wherever_it_is_told_to_keep_them():
    env, command = real("sglang"), ("--", sys.executable, PROGRAM, "sglang")
    kernelpkg("record", "-o", "recorded", *command, env=env)
    for variable, folder in (("SGLANG_CACHE_DIR", "root"), ("SGLANG_CUTE_AOT_CACHE_DIR", "own")):
        moved = "--", "env", f"{variable}={os.path.abspath(folder)}", *command[1:]
        report, printed = run("recorded", *moved, env=env | new_pod(variable))
        assert report["warm"] and "compiling" not in printed and list(Path(folder).rglob("*.o"))
    run("recorded", *command, env=env | {"SGLANG_CUTE_AOT_CACHE_DIR": ""})
    assert not list(Path("home").rglob("*.o"))


@pytest.mark.slow
def test_the_report_of_a_real_compile_that_nothing_keeps_names_its_caller():
    (work,) = run("--", sys.executable, PROGRAM, "direct", env=real("direct"))[0]["work"]
    assert (work["tool"], work["what"], work["covered"]) == ("cute.compile", "launch", False)
    assert work["caller"].startswith("cute_program.py:") and work["seconds"] > 0


@pytest.mark.slow
def test_a_recorded_object_is_the_one_that_quack_compiles_alone():
    env = real("quack")
    finish(start(PROGRAM, "quack", env=env))
    kernelpkg("record", "-o", "recorded", "--", sys.executable, PROGRAM, "quack", env=env)
    (alone,), (recorded,) = (list(Path(top).rglob("*.o")) for top in ("tmpdir", "recorded"))
    assert (alone.name, alone.read_bytes()) == (recorded.name, recorded.read_bytes())
