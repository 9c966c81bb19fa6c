"""A `flashinfer-jit-cache`, laid out as FlashInfer packages it. The real one is not on PyPI.

Its libraries are real: FlashInfer compiles them, and its own function puts them in place.
"""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.flashinfer.installs import OLD, install, using
from tests.support.program import python

MODULE = "quantization"

_COMPILE = """
    import pathlib, sys
    from flashinfer import aot
    specs = [aot.gen_quantization_module()]
    aot.build_jit_specs(specs, skip_prebuilt=False)
    aot.copy_built_kernels(specs, pathlib.Path(sys.argv[1]))
"""
_PACKAGE = """
import importlib.metadata, pathlib, types
from ._build_meta import __git_version__, __version__

def get_jit_cache_dir():
    return str(pathlib.Path(__file__).with_name("jit_cache"))

def get_jit_cache_providers():
    points = importlib.metadata.entry_points(group="flashinfer.jit_cache.providers")
    return [types.SimpleNamespace(**point.load()()) for point in points]
"""
_PROVIDER = """
import json, pathlib
from ._build_meta import __git_version__, __version__

def get_provider():
    beside = pathlib.Path(__file__).with_name
    return json.loads(beside("manifest.json").read_text()) | {"jit_cache_dir": beside("jit_cache")}
"""


def runtime_folder():
    """Has the CUDA runtime, which a CPU-only torch does not load for the wheel's libraries."""
    return Path(pytest.importorskip("nvidia").__path__[0], "cu13/lib")


def compile_modules(version, archs, out):
    """Have FlashInfer, with no hook, compile the wheel's folder of modules."""
    (work := out.with_name(f"{out.name}-work")).mkdir()
    # It links with -lcuda and -lcudart, which a toolkit from pip cannot satisfy by those names.
    subprocess.run(["gcc", "-shared", "-xc", os.devnull, "-o", work / "libcuda.so"], check=True)
    (work / "libcudart.so").symlink_to(runtime_folder() / "libcudart.so.13")
    env = using(install(version), work) | {
        "FLASHINFER_CUDA_ARCH_LIST": archs,
        "CUDA_HOME": runtime_folder().parent,
        "LIBRARY_PATH": work,
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
    }
    python(_COMPILE, out, env=env)
    return out


def lay_out(site, version, modules, label=None, commit=None):
    """Install the wheels in `site`. `modules` has a folder for each arch, as in sm90a."""
    meta = (install(version) / "flashinfer/_build_meta.py").read_text()
    label, commit = label or f"{version}+cu130", commit or re.search("[0-9a-f]{40}", meta)[0]

    def package(folder, source):
        folder.mkdir(parents=True)
        (folder / "__init__.py").write_text(source)
        (folder / "_build_meta.py").write_text(f"__version__={label!r}\n__git_version__={commit!r}")
        return folder

    top = package(site / "flashinfer_jit_cache", _PACKAGE)
    (site / f"flashinfer_jit_cache-{label}.dist-info").mkdir()
    for arch, folder in modules.items():
        if version == OLD:
            shutil.copytree(folder, top / "jit_cache")
            continue
        home, name = package(top / "providers" / arch, _PROVIDER), f"flashinfer-jit-cache-{arch}"
        shutil.copytree(folder, home / "jit_cache")
        manifest = {"provider_id": arch, "distribution": name, "version": label}
        manifest |= {"cuda_architectures": [arch], "modules": os.listdir(folder)}
        (home / "manifest.json").write_text(json.dumps(manifest))
        (info := site / f"{name.replace('-', '_')}-{label}.dist-info").mkdir()
        (info / "METADATA").write_text(f"Name: {name}\nVersion: {label}\n")
        point = f"{arch} = flashinfer_jit_cache.providers.{arch}:get_provider"
        (info / "entry_points.txt").write_text(f"[flashinfer.jit_cache.providers]\n{point}\n")
    return site
