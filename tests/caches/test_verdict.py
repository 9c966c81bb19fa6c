"""A start is called warm only on evidence. The compilers here are real."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from kernelpkg.startup._kernelpkg.compilers import compile_in
from tests.caches.kit import GEMM, OTHER_GEMM, TUNED, new_pod, record, run, tool
from tests.support.program import environment, finish, kernelpkg, start


@pytest.fixture(autouse=True)
def _sources(bare_machine):
    Path("slow.cc").write_text("#include <regex>\n")
    Path("quick.c").write_text("int answer;\n")


def test_a_compiler_that_python_starts_is_named_with_its_caller_and_its_seconds():
    Path("plugin.py").write_text(
        "import subprocess\ndef build(name):\n    subprocess.run(['g++', '-c', name], check=True)"
    )
    script = "import plugin; plugin.build('quick.c'); plugin.build('slow.cc')"
    report, printed = run("--require-warm", "--", sys.executable, "-c", script, code=1)
    assert [(w["tool"], w["what"], w["caller"], w["covered"]) for w in report["work"]] == [
        ("g++", "slow.cc", "plugin.build", False),
        ("g++", "quick.c", "plugin.build", False),
    ]
    assert report["work"][0]["seconds"] > 0
    assert "a recording cannot spare the work of g++" in printed


@pytest.mark.parametrize(
    ("script", "caller"),
    [
        ("g++ -c slow.cc; true", "sh"),
        ("exec env -i PATH=$PATH g++ -c slow.cc", "the command line"),
        ("make -s slow.o; true", "make"),
        ("$PYTHON -c \"import subprocess; subprocess.run(['make', 'slow.o'])\"", "<string>:1"),
        (
            "(setsid sh -c 'sleep .1; g++ -c slow.cc; touch end' &); until [ -e end ]; do :; done",
            "sh",
        ),
    ],
)
def test_a_compiler_is_seen_once_whatever_started_it(script, caller):
    (work,) = run("--", "sh", "-c", script, env={"PYTHON": sys.executable})[0]["work"]
    assert (work["tool"], work["what"], work["caller"]) == ("g++", "slow.cc", caller)


def test_a_compiler_that_is_only_asked_questions_or_is_somebody_elses_is_not_work():
    script = """
import ctypes.util, subprocess, sys
subprocess.run("g++ --version; g++ -E slow.cc -o /dev/null", shell=True, stdout=subprocess.DEVNULL)
ctypes.util.find_library("absent")
print(flush=True)
sys.stdin.read()
"""
    command = "-m", "kernelpkg", "run", "--require-warm", "--", sys.executable, "-c", script
    process = start(*command, stdin=subprocess.PIPE)
    process.stdout.readline()
    subprocess.run(["g++", "-c", "slow.cc"], check=True)
    assert finish(process).stderr.startswith("warm: ")


@pytest.mark.parametrize(
    ("line", "source"),
    [
        ("/usr/local/cuda/bin/nvcc -c a.cu -o a.o", "a.cu"),
        ("ptxas -lineinfo --gpu-name=sm_90a /tmp/t.ptx -o /tmp/t.ptx.o", "/tmp/t.ptx"),
        ("x86_64-linux-gnu-g++-12 -x c++ -", ""),
        ("nvcc --options-file flags", ""),
        ("ptxas-blackwell a.ptx", "a.ptx"),
        ("nvcc --version", None),
        ("gcc -Wl,-t -o /tmp/x -lcuda", None),
        ("cc1plus -E a.cc", None),
        ("cat a.c", None),
    ],
)
def test_which_command_lines_compile(line, source):
    found = compile_in(line.split())
    assert (found and found.source) == source


@pytest.mark.parametrize(
    "file",
    [
        "TORCH_EXTENSIONS_DIR:.cache/torch_extensions/k/k.o",
        "TVM_FFI_CACHE_DIR:.cache/tvm-ffi/a.so",
    ],
)
def test_a_cache_that_is_not_covered_still_counts(file):
    (work,) = run(*tool(file))[0]["work"]
    assert not work["covered"]
    assert run(*tool(file))[0]["warm"]
    assert "does not cover it" in record(file, env=new_pod("pod")).stderr


def test_a_command_that_failed_is_not_warm():
    report, _ = run("--", "sh", "-c", "exit 3", code=3)
    assert not report["warm"]
    result = kernelpkg("run", "--require-warm", "--", "sh", "-c", "kill -SEGV $$", code=-11)
    assert result.stderr.startswith("not warm: the command failed with status 139\n")


@pytest.mark.parametrize("to_the_server", [False, True])
def test_a_server_that_was_asked_to_stop_has_not_failed(to_the_server):
    process = start("-m", "kernelpkg", "run", "--json", "--", "sh", "-c", "echo $$; exec sleep 600")
    server = int(process.stderr.readline())
    os.kill(server if to_the_server else process.pid, signal.SIGTERM)
    assert json.loads(finish(process, -signal.SIGTERM).stdout)["warm"]


def test_the_report_leads_with_the_verdict_and_fits_100_columns():
    files = [f"DG_JIT_CACHE_DIR:cache/{'long' * 40}\x1b[2J{n}/k.cubin" for n in range(20)]
    lines = kernelpkg("run", "--require-warm", *tool(*files), code=1).stderr.splitlines()
    assert lines[0] == "not warm: deepgemm"
    assert max(map(len, lines)) <= 100 and all(map(str.isprintable, lines))
    assert any("and 12 more" in line for line in lines)
    assert any("not seen: " in line for line in lines)


def shell(script, env):
    path = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    done = subprocess.run(
        ["sh", "-ec", script], env=environment(env | path), capture_output=True, check=False
    )
    assert done.returncode == 0, done.stderr
    return done.stderr.decode()


def test_the_hint_for_a_cold_start_makes_the_next_one_warm():
    *python, _, script = tool()
    Path("my tool.py").write_text(script)
    command = *python, "my tool.py", GEMM, OTHER_GEMM, TUNED
    strict = {"KERNELPKG_ON_MISS": "error", "KERNELPKG_ARCH": None}
    result = kernelpkg("run", "--arch", "9.0", "--require-warm", *command, env=strict, code=1)
    commands = result.stderr.partition("\nhint: ")[2].partition("\n")[2]
    assert max(map(len, commands.splitlines())) <= 100
    assert "\nwarm: " in shell(commands, new_pod("pod") | strict)


def test_the_hint_for_declined_tuning_makes_the_next_start_warm():
    record(TUNED)
    hint = kernelpkg("run", "recorded", "--require-warm", *tool(TUNED), code=1).stderr
    flag = hint.partition("hint: add ")[2].partition(",")[0]
    kernelpkg("run", "recorded", flag, "--require-warm", *tool(TUNED), env=new_pod("pod"))


def test_the_hint_for_a_missing_module_gets_it(scale, registry):
    kernelpkg("build", scale, "--publish", registry)
    strict = {"KERNELPKG_ON_MISS": "error"}
    script = "import kernelpkg\ntry: kernelpkg.get('scale')\nexcept Exception as e: print(e.hint)"
    hint = finish(start("-c", script, env=strict)).stdout
    shell(hint.split("`")[1], strict | {"KERNELPKG_CACHE": "first"})
    assert not finish(start("-c", script, env=strict | {"KERNELPKG_CACHE": "first"})).stdout

    command = "run", "scale==1.0.0", "--registry", registry, "--", "true"
    shell(kernelpkg(*command, env=strict, code=1).stderr.split("`")[1], strict)
    kernelpkg(*command, env=strict)


@pytest.mark.parametrize(("number", "then"), [("HUP", "exit 3"), ("TERM", "kill -ABRT $$")])
def test_a_signal_does_not_excuse_a_crash_or_a_later_failure(number, then):
    script = f"trap '{then}' {number}; kill -{number} $PPID; while :; do sleep 0.01; done"
    assert not run("--", "sh", "-c", script, code=None)[0]["warm"]


def test_a_recording_that_ends_during_a_compile_says_so():
    script = "mkfifo stuck.c; gcc -c stuck.c >/dev/null 2>&1 & sleep 0.5"
    try:
        result = kernelpkg("record", "-o", "recorded", "--", "sh", "-c", script)
    finally:
        Path("stuck.c").write_text("")
    assert "ended during a compile" in result.stderr


def test_a_cache_folder_that_the_command_removes_is_named():
    script = """
import os, tempfile
with tempfile.TemporaryDirectory(prefix="fleeting") as os.environ["TRITON_CACHE_DIR"]:
    pass
"""
    assert "fleeting" in run("--", sys.executable, "-c", script)[0]["unseen"][-1]
    assert "fleeting" in kernelpkg("record", "-o", "o", "--", sys.executable, "-c", script).stderr


def test_sglangs_cute_objects_are_told_from_its_other_files():
    files = "UNSET:.cache/sglang/cute_aot/key/kernel.o", "UNSET:.cache/sglang/jit/key/kernel.so"
    work = run(*tool(*files))[0]["work"]
    assert sorted((item["tool"], item["what"]) for item in work) == [
        ("sglang-cute", "key/kernel.o"),
        ("sglang-jit", "key/kernel.so"),
    ]
