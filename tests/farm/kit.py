"""Small modules, and a real toolkit whose ptxas can be counted and made to misbehave."""

import functools
import json
import os
import shutil
from pathlib import Path

import pytest
import tomli_w

from build_farm.toolchains.find import find_toolchains
from kernelpkg.cache.entry import open_entry
from kernelpkg.cache.layers import Cache
from kernelpkg.settings import load_settings
from kernelpkg.sources.local import load_sources
from tests.support.program import report

KERNEL = 'extern "C" __global__ void k(int* out) { *out = VALUE; }\n'
SLIM = {"PATH": "/nonexistent", "CUDA_HOME": None}  # no g++, so only NVRTC can be used
# nvcc includes cuda_runtime.h in every unit, which is three quarters of a small unit's cost.
NO_RUNTIME_HEADER = ["-D__CUDA_RUNTIME_H__", "-include", "device_launch_parameters.h"]


@functools.cache
def toolchains():
    return [t for t in find_toolchains(Cache(load_settings())) if not t.problem]


def real(compiler="nvcc"):
    found = next((t for t in toolchains() if t.compiler == compiler), None)
    return found or pytest.skip(f"needs {compiler}")


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def module(folder, files=None, **manifest):
    """A cubin module with the kernel `k`, unless told otherwise."""
    table = {"name": "m", "version": "1", "sources": ["k.cu"]}
    if manifest.get("kind", "cubin") == "cubin":
        table["kernels"] = {"k": {"params": ["out: ptr"]}}
    files = {"k.cu": KERNEL.replace("VALUE", "1")} if files is None else files
    return write(folder, files | {"module.toml": tomli_w.dumps(table | manifest)})


def quick_module(folder, files=None, flags=(), **manifest):
    """A `module` without cuda_runtime.h, for tests that are not about headers."""
    return module(folder, files, flags=[*NO_RUNTIME_HEADER, *flags], **manifest)


def build(*arguments, code=0, **options):
    """The cells that `kernelpkg build` reports."""
    return report("build", *arguments, code=code, **options)["cells"]


def build_one(*arguments, **options):
    (cell,) = build(*arguments, **options)
    return cell


def bundle_of(cell):
    return open_entry(Path(cell["path"])).bundle


def differences(folder, cell):
    """What a client with the sources in `folder` holds against the cell's bundle."""
    return load_sources(folder / "module.toml").differences(bundle_of(cell).inputs)


def slices(trace, stage):
    events = json.loads(trace.read_text())["traceEvents"]
    return [event for event in events if event.get("cat") == stage]


def wrapped_gxx(folder, script):
    """A script to use as CXX, in which $GXX is the real one."""
    write(folder, {"bin/g++": f"#!/bin/sh\nGXX={real().cxx.path}\n{script}\n"})
    os.chmod(folder / "bin/g++", 0o755)
    return folder / "bin/g++"


class Toolkit:
    """The machine's toolkit, laid out again with links, and with a script in front of ptxas."""

    def __init__(self, home):
        self.home = home
        self._log = home / "log"
        ptxas = Path(shutil.which("ptxas", path=real().environment["PATH"]))
        self.original = ptxas.parent.resolve().parent
        (home / "bin").mkdir(parents=True)
        for item in (*self.original.iterdir(), *(self.original / "bin").iterdir()):
            link = home / item.relative_to(self.original)
            if not link.exists() and item.name != "ptxas":
                link.symlink_to(item)
        self._ptxas = ptxas
        self.before_ptxas("")
        self.program(
            "bin/ptxas",
            f'[ "$1" = --version ] || {{ echo "$*" >>{self._log}; . {home}/hook; }}\n'
            f'exec {ptxas} "$@"',
        )

    @property
    def compiles(self):
        return len(self._log.read_text().splitlines()) if self._log.exists() else 0

    def before_ptxas(self, script):
        (self.home / "hook").write_text(script)

    def pretend_to_be(self, release):
        """Make nvcc, ptxas and the headers give another minor release."""
        major, minor = map(int, release.split("."))
        header = f"#define CUDART_VERSION {major * 1000 + minor * 10}\n"
        write(self.home, {"later/cuda_runtime_api.h": header})
        rename = (
            rf"s/MINOR__=[0-9]*/MINOR__={minor}/g; s/\([ V]{major}\)\.[0-9]*/\1.{minor}/g; "
            rf"s|^\#\$ INCLUDES=|&-I{self.home}/later |; s|^\(.. PATH=\)|\1{self.home}/bin:|"
        )
        for name in ("nvcc", "ptxas"):
            self.program(f"bin/{name}", f"{self.original}/bin/{name} \"$@\" 2>&1 | sed '{rename}'")

    def program(self, name, script):
        (self.home / name).unlink(missing_ok=True)
        (self.home / name).write_text(f"#!/bin/sh\n{script}\n")
        os.chmod(self.home / name, 0o755)
