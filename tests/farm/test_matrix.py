"""Planning a matrix, and compiling nothing twice."""

import os
import pty
import shutil
import subprocess
import sys
from contextlib import suppress

import pytest

from tests.farm.kit import (
    KERNEL,
    build,
    build_one,
    bundle_of,
    module,
    quick_module,
    real,
    slices,
    write,
)
from tests.support.program import edit, finish, kernelpkg, start


def states(cells):
    return [(cell["name"], cell["target"].get("arch"), cell["state"]) for cell in cells]


def test_archs_come_from_flags_then_the_manifest_then_the_machine(scale, tmp_path, toolkit):
    def planned(*arguments):
        return [cell["target"]["arch"] for cell in build(*arguments, "--dry-run")]

    assert planned(scale, "--sm", "8.6;SM_90a", "--arch", "compute_86") == ["sm_86", "sm_90a"]
    assert planned(scale) == ["sm_80", "sm_90"]
    assert planned(module(tmp_path / "m")) == ["sm_90"]
    assert toolkit.compiles == 0
    assert (
        "no GPU" in kernelpkg("build", tmp_path / "m", env={"KERNELPKG_ARCH": None}, code=1).stderr
    )


def test_a_published_cell_is_not_built_and_a_new_label_is_only_added(
    quick_scale, tmp_path, toolkit, cache, new_cache
):
    publish = quick_scale, "--publish", tmp_path / "r"
    build(*publish, "--arch", "9.0")
    assert not (cache / "bundles").exists()
    shutil.rmtree(cache)
    new_cache(cache)
    plan = build(*publish, "--dry-run")
    assert states(plan) == [("scale", "sm_80", "planned"), ("scale", "sm_90", "published")]
    assert "only the label 2.0 is new" in build_one(*publish, "--arch=9.0", "--label=2.0")["reason"]
    kernelpkg("download-kernels", "scale==2.0", "--registry", tmp_path / "r")
    edit(quick_scale / "include/factor.cuh", "2.0f", "3.0f")
    assert "+patched" in build_one(*publish, "--arch", "9.0", code=1)["hint"]
    assert toolkit.compiles == 1


def test_a_release_that_cannot_build_an_arch_is_skipped_if_another_can(tmp_path):
    folder, cuda = module(tmp_path / "m"), str(real().cuda)
    skipped, planned = build(folder, "--arch=9.0a", "--cuda", f"11.8,{cuda}", "--dry-run")
    assert (skipped["state"], planned["state"]) == ("skipped", "planned")
    assert "needs CUDA 12.0 or newer" in skipped["reason"]
    cell = build_one(folder, "--arch=8.0", "--cuda=11.8", code=1)
    assert "toolchain install 11.8" in cell["hint"]


def test_shards_cover_the_matrix_once_and_publish_together(tmp_path, new_cache):
    for name in "ab":
        quick_module(tmp_path / "all" / name, name=name, archs=["8.0", "9.0"])
    arguments = "build", tmp_path / "all", "--publish", tmp_path / "r"
    shards = [
        start(
            "-m",
            "kernelpkg",
            *arguments,
            f"--shard={n}/3",
            env={"KERNELPKG_CACHE": new_cache(tmp_path / n)},
        )
        for n in "123"
    ]
    assert sorted(finish(shard).stdout.count(" built ") for shard in shards) == [1, 1, 2]
    assert [cell["state"] for cell in build(*arguments[1:])] == ["published"] * 4
    assert "not a shard" in kernelpkg(*arguments, "--shard=0/3", code=2).stderr


def test_only_the_units_that_read_a_changed_file_are_compiled_again(tmp_path, toolkit, cache):
    files = {
        "k.cu": '#include "v.h"\n' + KERNEL,
        "other.cu": "__device__ int other;\n",
        "v.h": "#define VALUE 1 // one\n",
    }
    folder = quick_module(tmp_path / "m", files, sources=["k.cu", "other.cu"])
    first = build_one(folder)
    edit(folder / "v.h", "1 //", "2 //")
    assert (build_one(folder)["compiled"], toolkit.compiles) == (1, 3)

    edit(folder / "v.h", "one", "two")  # the preprocessed text is the same
    assert build_one(folder)["compiled"] == 0

    write(folder, files)
    shutil.rmtree(cache / "bundles")
    again = build_one(folder, "--trace", tmp_path / "trace")
    assert again["digest"] == first["digest"]
    assert slices(tmp_path / "trace", "preprocess") == []

    shutil.rmtree(cache / "bundles")
    for code in (cache / "units").glob("*.code"):
        code.write_bytes(code.read_bytes()[:-1] + b"!")
    (cache / "times.json").write_text('{"format": 1, "units": {"m k.cu": {"x": ["a"]}}}')
    repaired = build_one(folder)
    assert (repaired["digest"], repaired["compiled"]) == (first["digest"], 2)


def test_two_modules_with_the_same_unit_compile_it_once(tmp_path, toolkit):
    cells = build(*(quick_module(tmp_path / name, name=name) for name in "ab"))
    assert [cell["state"] for cell in cells] == ["built", "built"]
    assert toolkit.compiles == 1


def test_gc_may_empty_the_store_in_the_middle_of_a_build(quick_scale, toolkit, cache):
    toolkit.before_ptxas(f"rm -rf {cache}/units {cache}/logs {cache}/failures {cache}/times.json")
    assert [cell["state"] for cell in build(quick_scale)] == ["built", "built"]


def test_all_is_preprocessed_first_and_then_the_longest_goes_first(tmp_path, toolkit):
    def rebuild(value):
        for name in "abc":
            source = {f"{name}.cu": KERNEL.replace("VALUE", value)}
            quick_module(tmp_path / "all" / name, source, name=name, sources=list(source))
        build(tmp_path / "all", "--jobs=1", "--trace", tmp_path / "trace")
        return slices(tmp_path / "trace", "preprocess"), slices(tmp_path / "trace", "compile")

    toolkit.before_ptxas(
        'case "$*" in *c.ptx*) i=0; while [ $((i+=1)) -lt 300000 ]; do :; done; esac'
    )
    rebuild("1")
    toolkit.before_ptxas("")
    preprocessed, compiled = rebuild("2")
    assert compiled[0]["args"]["source"] == "c.cu"
    assert max(event["ts"] + event["dur"] for event in preprocessed) <= compiled[0]["ts"]


def test_a_files_module_needs_no_compiler(tmp_path):
    files = {"data/a.json": "{}", "data/deep/b": "b"}
    options = {"sources": ["data"], "archs": ["9.0"], "requires": {"python": "2.7"}}
    cell = build_one(module(tmp_path / "m", files, kind="files", **options), "--cuda", "11.0")
    bundle = bundle_of(cell)
    assert (set(bundle.files), bundle.requires) == ({"a.json", "deep/b"}, {"python": "2.7"})
    assert (cell["target"], cell["compiler"]) == ({"arch": "sm_90"}, None)
    assert build_one(tmp_path / "m")["state"] == "cached"


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["scale==1.0"], "no sources to build"),
        (["topk", "--arch", "hopper"], "unknown GPU arch"),
        (["topk", "--arch", "9.9"], "cannot build for sm_99"),
        (["topk", "--label", "a b"], "not a version label"),
        (["topk", "--trace", "/nonexistent/trace"], "cannot write"),
    ],
)
def test_bad_input_is_named(arguments, said):
    assert said in kernelpkg("build", *arguments, code=1).stderr


def test_a_terminal_shows_the_time_left(quick_scale, toolkit):
    toolkit.before_ptxas("sleep 0.6")
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "kernelpkg", "build", quick_scale, "--arch=9.0"]
    env = os.environ | {"TERM": "xterm"}
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=theirs, env=env) as process:
        os.close(theirs)
        shown = b""
        with open(ours, "rb", buffering=0) as terminal, suppress(OSError):
            while chunk := terminal.read(4096):
                shown += chunk
    assert process.returncode == 0
    assert b"1 running" in shown and b" left" in shown and b"scale sm_90" in shown
