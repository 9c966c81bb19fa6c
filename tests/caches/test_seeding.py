"""Seeding adds to a tool's folder, and takes away none of the hits that it had."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest

from kernelpkg.adapters.inductor import check_library
from tests.caches.kit import GEMM, OTHER_GEMM, TUNED, install, new_pod, record, run, tool
from tests.support.bundles import snapshot
from tests.support.program import eventually, finish, kernelpkg, start

META = "DG_JIT_CACHE_DIR:cache/kernel.gemm.1/meta.json"


def put(path, text="the tool's own"):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)


def test_what_a_tool_has_in_its_usual_folder_is_still_a_hit():
    record(OTHER_GEMM)
    own = {
        GEMM: "home/.deep_gemm/cache/kernel.gemm.1/kernel.cubin",
        TUNED: "home/.cache/flashinfer/autotune/v2/e/entries/op.json",
        "VLLM_CACHE_ROOT:modelinfos/a.json": "home/.cache/vllm/modelinfos/a.json",
        "VLLM_FLASHINFER_AUTOTUNE_CACHE_DIR:ab/t.json": (
            "home/.cache/vllm/flashinfer_autotune_cache/0.7.2/90a/ab/t.json"
        ),
        "TORCHINDUCTOR_CACHE_DIR:ab/c.py": "tmpdir/torchinductor_ann/ab/c.py",
    }
    for path in own.values():
        put(path)
    env = {"LOGNAME": "ann"} | install("flashinfer_python", "0.7.2")
    result = kernelpkg("run", "recorded", "--require-warm", *tool(*own, OTHER_GEMM), env=env)
    assert result.stdout == "the tool's own\n" * len(own) + "recorded\n"


def test_a_restart_finds_what_the_first_start_compiled():
    assert [run(*tool(GEMM))[0]["warm"] for _ in range(2)] == [False, True]


def test_a_command_that_uses_no_cache_leaves_no_folder():
    kernelpkg("run", "--", "true")
    assert os.listdir("home") == os.listdir("tmpdir") == []


def test_a_home_that_cannot_be_written_gets_private_folders():
    record(GEMM)
    put("a file", "nothing can be made below a file, even by root")
    env = {"HOME": os.path.abspath("a file")}
    assert kernelpkg("run", "recorded", *tool(GEMM, OTHER_GEMM), env=env).stdout == (
        "recorded\nmade now\n"
    )


def test_an_engine_chooses_a_folder_as_it_would_alone_and_that_one_is_seeded():
    record(GEMM)
    put("site/vllm/__init__.py", "import os; os.environ.setdefault('DG_JIT_CACHE_DIR', 'engine')")
    put("engine/cache/kernel.gemm.2/kernel.cubin")
    *python, script, first, second = tool(GEMM, OTHER_GEMM)
    command = *python, f"import vllm\n{script}", first, second
    result = kernelpkg("run", "recorded", "--require-warm", *command, env={"PYTHONPATH": "site"})
    assert result.stdout == "recorded\nthe tool's own\n"


@pytest.mark.parametrize("damage", [b"", b'{"a"', b"\0" * 8, b"{]", None])
def test_a_damaged_entry_is_replaced(damage):
    record(GEMM, META, env={"CONTENT": '{"a": 1}'})
    env = {"DG_JIT_CACHE_DIR": "kept"}
    shutil.copytree("recorded/caches~deepgemm/files", "kept")
    whole, victim = snapshot(Path("kept")), Path("kept", META.partition(":")[2])
    victim.unlink() if damage is None else victim.write_bytes(damage)
    result = kernelpkg("run", "recorded", "--require-warm", *tool(GEMM, META), env=env)
    assert snapshot(Path("kept")) == whole
    assert ("kernel.gemm.1" in result.stderr) == (damage is not None)


def test_an_entry_that_differs_is_left_alone_and_is_named_if_the_command_fails():
    record(GEMM)
    put("home/.deep_gemm/cache/kernel.gemm.1/kernel.cubin", "rec0rded")
    assert "kernel.gemm.1" not in kernelpkg("run", "recorded", "--", "true").stderr
    assert (
        "kernel.gemm.1" in kernelpkg("run", "recorded", "--", "sh", "-c", "exit 3", code=3).stderr
    )
    assert kernelpkg("run", "recorded", *tool(GEMM)).stdout == "rec0rded\n"


def test_one_runs_seeding_is_not_blamed_on_anothers_command():
    record(GEMM)
    script = "touch started; until [ -e seeded ]; do sleep 0.02; done"
    first = start("-m", "kernelpkg", "run", "--json", "--", "sh", "-c", script)
    eventually(Path("started").exists)
    assert run("recorded", "--", "touch", "seeded")[0]["caches"][0]["seeded"] == 1
    assert json.loads(finish(first).stdout)["warm"]


def test_tuning_results_that_are_written_back_unchanged_are_not_new():
    record(TUNED)
    again = 'f="$FLASHINFER_AUTOTUNE_CACHE_DIR/v2/e/entries/op.json"; cp "$f" x; mv x "$f"'
    assert run("recorded", "--shipped-tuning", "--", "sh", "-c", again)[0]["warm"]
    more = again.replace("; mv", "; echo more >> x; mv")
    assert not run("recorded", "--shipped-tuning", "--", "sh", "-c", more)[0]["warm"]


def test_a_folder_that_a_tool_needs_to_be_empty_is_not_seeded():
    record("TORCHINDUCTOR_CACHE_DIR:fxgraph/ab/fabc/graph")
    script = """
import os
def temporary_cache_dir(folder):
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = folder
temporary_cache_dir("artifact")
os.environ["TORCHINDUCTOR_CACHE_DIR"] = "rank"
"""
    kernelpkg("run", "recorded", "--", sys.executable, "-c", script, env=new_pod("pod"))
    assert Path("rank/fxgraph").is_dir() and not Path("artifact").exists()


def test_a_library_that_was_still_being_linked_is_not_recorded():
    whole = Path(sys.executable).read_bytes()
    assert check_library(whole, "") == whole
    for size in (0, 10, len(whole) - 1):
        with pytest.raises(ValueError, match=r"empty|cut short"):
            check_library(whole[:size], "")
    result = record("TORCHINDUCTOR_CACHE_DIR:ab/c.so", env={"CONTENT": "\x7fELF"})
    assert "ab/c.so is unfinished" in result.stderr
    assert not os.listdir("recorded")


@pytest.mark.parametrize(
    ("wrapper", "prelude"),
    [
        (("env", "HOME=other"), ""),
        ((), "import os; os.environ.setdefault('DG_JIT_CACHE_DIR', 'other/.deep_gemm')"),
    ],
)
def test_a_command_that_moves_a_default_keeps_its_hits_there_and_is_seeded(wrapper, prelude):
    record(GEMM)
    put("other/.deep_gemm/cache/kernel.gemm.2/kernel.cubin")
    _, *python, script, first, second = tool(GEMM, OTHER_GEMM)
    command = "--", *wrapper, *python, prelude + script, first, second
    result = kernelpkg("run", "recorded", "--require-warm", *command)
    assert result.stdout == "recorded\nthe tool's own\n"


def test_a_folder_that_python_gives_to_another_program_is_seeded():
    record(GEMM)
    show = f"cat rank/{GEMM.partition(':')[2]}"
    env = {"DG_JIT_CACHE_DIR": "rank"}
    script = f"import subprocess; subprocess.run({show!r}, shell=True, env={env})"
    assert kernelpkg("run", "recorded", "--", sys.executable, "-c", script).stdout == "recorded"


def test_a_folder_that_cannot_be_seeded_does_not_stop_the_command():
    os.symlink("loop", "loop")
    assert kernelpkg("run", *tool("TRITON_CACHE_DIR=loop", GEMM)).stdout == "made now\n"


def test_tritons_tuning_cache_is_turned_on_where_tuning_is_seeded():
    record("TRITON_CACHE_DIR:KEY/add.autotune.json")
    command = "--shipped-tuning", "--", "sh", "-c", "echo $TRITON_CACHE_AUTOTUNING"
    assert kernelpkg("run", "recorded", *command, env={"TRITON_CACHE_DIR": "own"}).stdout == "1\n"
