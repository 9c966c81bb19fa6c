"""A stand-in for any tool that keeps files in a cache, and `record` and `run` around it."""

import json
import os
import sys
import tomllib
from pathlib import Path

from tests.support.program import kernelpkg

# For each VARIABLE:PATH, prints the file's content, after making the file if it is not there.
TOOL = """
import os, pathlib, sys
for argument in sys.argv[1:]:
    variable, _, path = argument.partition(":")
    if "=" in variable:
        os.environ.update([variable.split("=")])
        continue
    file = pathlib.Path(os.environ.get(variable) or os.environ["HOME"], path)
    if not file.exists():
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(os.environ.get("CONTENT", "made now"))
        file.with_name(file.name + ".lock").touch()
    print(file.read_text())
"""
GEMM = "DG_JIT_CACHE_DIR:cache/kernel.gemm.1/kernel.cubin"
OTHER_GEMM = "DG_JIT_CACHE_DIR:cache/kernel.gemm.2/kernel.cubin"
TUNED = "FLASHINFER_AUTOTUNE_CACHE_DIR:v2/e/entries/op.json"
NO_COMPILER = {"PATH": "/nowhere", "CUDA_HOME": None}


def tool(*arguments):
    return "--", sys.executable, "-c", TOOL, *arguments


def record(*files, **options):
    env = {"CONTENT": "recorded"} | options.pop("env", {})
    return kernelpkg("record", "-o", "recorded", *tool(*files), env=env, **options)


def run(*arguments, **options):
    """The report, and what the command printed."""
    result = kernelpkg("run", "--json", *arguments, **options)
    return json.loads(result.stdout), result.stderr


def outcomes(report):
    return [(module["name"], module["outcome"]) for module in report["modules"]]


def manifest(name):
    return tomllib.loads(Path(f"recorded/caches~{name}/module.toml").read_text())


def install(package, version):
    Path(f"site/{package}-{version}.dist-info").mkdir(parents=True)
    return {"PYTHONPATH": os.pathsep.join([os.path.abspath("site"), *sys.path])}


def new_pod(name):
    """The variables of a machine with another home, temporary folder, user and cache."""
    (home := Path(name).absolute()).mkdir()
    (home / "t").mkdir()
    return {"HOME": home, "TMPDIR": home / "t", "LOGNAME": name, "KERNELPKG_CACHE": home / "cache"}
