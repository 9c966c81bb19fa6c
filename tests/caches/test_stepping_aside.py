"""A hook that meets a release which it does not understand leaves the program as it is alone."""

import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from kernelpkg.adapters.caches import ADAPTERS
from kernelpkg.startup._kernelpkg.calls import Patch
from tests.caches.kit import run

EXTENSION = "tvm_ffi.cpp.extension"
CHANGED = """
def _find_cuda_home(): ...
def load(): ...
def build_ninja(folder, **options): print("built", folder, options)
def load_inline(option): build_ninja("here", **{option: 1})
"""


def release(modules):
    """The variables of a machine that has these modules, given by their sources."""
    for name, source in modules.items():
        (folder := Path("site", *name.split("."))).mkdir(parents=True, exist_ok=True)
        for package in folder.parents[:-2]:
            (package / "__init__.py").touch()
        (folder / "__init__.py").write_text(source)
    return {"PYTHONPATH": os.path.abspath("site")}


def test_a_changed_signature_is_named_once_for_all_processes():
    env = release({EXTENSION: CHANGED})
    rank = f"import sys, {EXTENSION} as e; e.load_inline(sys.argv[1]); e.load_inline('again')"
    ranks = "sh", "-ec", '"$0" -c "$1" jobs; "$0" -c "$1" verbose', sys.executable, rank
    alone = subprocess.check_output(ranks, env=os.environ | env, text=True)
    report, printed = run("--", *ranks, env=env)
    assert [line for line in printed.splitlines() if "built" in line] == alone.splitlines()
    assert printed.count("this release of tvm_ffi is not understood") == 1
    assert report["ok"] and any(EXTENSION in text for text in report["unseen"])


def test_every_hook_survives_a_module_whose_functions_are_all_renamed():
    modules = sorted({module for adapter in ADAPTERS for module in adapter.hooks})
    script = f"import {', '.join(modules)}; print('started')"
    report, printed = run(
        "--", sys.executable, "-c", script, env=release(dict.fromkeys(modules, ""))
    )
    assert "started\n" in printed and report["ok"]
    for module in ("flashinfer.autotuner", EXTENSION, "cutlass.cute", "quack.autotuner"):
        assert printed.count(f"so {module} runs as it would alone") == 1


@pytest.fixture
def failures():
    return []


@pytest.fixture
def patch(failures):
    return Patch(failures.append)


def test_one_failure_turns_off_every_wrapper_of_the_hook(patch, failures):
    tool = SimpleNamespace(find=lambda: "own", build=lambda folder, jobs: jobs)
    patch.wrap(tool, "find", lambda original: "ours")
    patch.wrap(tool, "build", lambda original, folder: None)
    assert (tool.find(), tool.build("here", 4), tool.find()) == ("ours", 4, "own")
    assert len(failures) == 1


def test_a_result_of_another_shape_is_returned_and_not_computed_twice(patch, failures):
    calls = []
    tool = SimpleNamespace(build=lambda: calls.append(1) or "library")
    patch.wrap(tool, "build", lambda original: original().path)
    assert (tool.build(), len(calls), len(failures)) == ("library", 1, 1)


def test_an_argument_that_has_become_a_keyword_is_passed_as_one(patch, failures):
    tool = SimpleNamespace(build=lambda *, folder: folder)
    patch.wrap(tool, "build", lambda original, folder: original(folder))
    assert (tool.build(folder="here"), len(failures)) == ("here", 1)


@pytest.mark.parametrize(("argument", "error"), [("x", ValueError), (None, TypeError)])
def test_the_tools_own_error_reaches_its_caller(patch, failures, argument, error):
    tool = SimpleNamespace(build=int)
    patch.wrap(tool, "build", lambda original, text: original(text))
    with pytest.raises(error):
        tool.build(argument)
    assert not failures


def test_a_method_keeps_its_kind(patch, failures):
    class Base:
        static = staticmethod(lambda number: number)
        of_class = classmethod(lambda cls, number: (cls, number))
        value = property(lambda self: 3)

    class Tool(Base): ...

    class Variant(Tool): ...

    for name in ("static", "of_class"):
        patch.wrap(Tool, name, lambda original, *args: original(*args))
    with pytest.raises(TypeError, match="value is not a function"):
        patch.wrap(Tool, "value", print)
    tool = Variant()
    assert (tool.static(1), tool.of_class(2), tool.value, failures) == (1, (Variant, 2), 3, [])
