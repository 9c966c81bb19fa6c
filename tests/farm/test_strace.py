"""strace, which shares nothing with the observer, finds no file that a bundle leaves out."""

import ast
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from kernelpkg.model import refs
from tests.farm.kit import bundle_of, module, real
from tests.flashinfer.installs import CURRENT, install, using
from tests.support.program import REPO, environment, python

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("strace"), reason="needs strace"),
]

STRING = r'("(?:[^"\\]|\\.)*")'
# strace -y follows each descriptor with its real path, and AT_FDCWD with the current folder.
CALL = re.compile(rf"^(\w+)\((?:\w+<(.*?)>, )?{STRING}(.*)\) += (-?\d+)(?:<(.*)>)?", re.M)
PROGRAMS = re.compile(r"cc1\w*|collect2|g\+\+|as|ld.*|cicc|cudafe\+\+|ptxas|fatbinary|nvlink")
SYSTEM = (
    "/usr/include/",
    "/usr/lib/",
    "/usr/share/zoneinfo/",
    "/lib/",
    "/etc/",
    "/proc/",
    "/sys/",
    "/dev/",
)
ROOTS = """
import json, sys
import kernelpkg
from kernelpkg.model.arch import parse_arch, parse_cuda
from kernelpkg.sources.find import find
wanted = find(sys.argv[1])[0].at(parse_arch("9.0a"), parse_cuda(sys.argv[2]))
print(json.dumps(wanted.sources.roots))
"""


def opened_by_tools(traces):
    """The real paths of the files that were read, and the paths that were tried in vain."""
    read, missed = set(), set()
    for trace in traces.iterdir():
        is_tool = False
        for call, folder, quoted, rest, result, file in CALL.findall(trace.read_text()):
            path = ast.literal_eval(quoted)
            if call == "execve" and result == "0":
                is_tool = bool(PROGRAMS.fullmatch(os.path.basename(path)))
            elif is_tool and call != "execve" and "O_RDONLY" in rest:
                (read if file else missed).add(file or os.path.join(folder, path))
    return read, missed


def check(name, tmp_path, cache, env=None):
    roots = json.loads(python(ROOTS, name, real().cuda, env=env).stdout)
    (traces := tmp_path / "traces").mkdir()
    strace = ["strace", "-ff", "--seccomp-bpf", "-qy", "-s4096", "-etrace=execve,open,openat"]
    command = [sys.executable, "-m", "kernelpkg", "build", name, "--arch=9.0a", "--json"]
    output = subprocess.check_output([*strace, f"-o{traces}/t", *command], env=environment(env))
    inputs = bundle_of(json.loads(output)["cells"][0]).inputs
    read, missed = opened_by_tools(traces)

    tools = real()
    folders = (*tools.headers.values(), *tools.library_dirs, *tools.program_dirs)
    not_inputs = (*SYSTEM, f"{cache}/tmp/", *(f"{os.path.realpath(f)}/" for f in folders))
    built_on = {str(REPO / "build_farm/toolchains/observer.c")}
    outside = {
        path for path in read - built_on if not path.startswith(not_inputs) and os.path.isfile(path)
    }
    assert outside == {os.path.realpath(refs.locate(ref, roots)) for ref in inputs.files}

    absent = {
        os.path.realpath(refs.locate(refs.join(folder, file), roots))
        for folders, files in inputs.absent
        for folder in folders
        for file in files
    }
    looked_for = set()
    for path in missed:
        if link := re.fullmatch(rf"{cache}/tmp/.*?/(?:src|roots/(\w+))/(.*)", path):
            looked_for.add(os.path.realpath(f"{roots[link[1] or '.']}/{link[2]}"))
        elif path.startswith(tuple(f"{root}/" for root in roots.values())):
            looked_for.add(os.path.realpath(path))
    assert not looked_for - absent
    print(f"{name}: {len(outside)} files read, {len(looked_for)} looked for")
    return outside, looked_for


@pytest.mark.parametrize(
    "folder",
    [
        "examples/scale",
        "examples/saxpy",
        "manifests/topk",
        "manifests/moe",
        "manifests/sparse_metadata",
    ],
)
def test_a_sample(folder, tmp_path, cache):
    check(str(REPO / folder), tmp_path, cache)


@pytest.mark.parametrize("name", ["sparse_metadata", "norm", "quantization", "page"])
def test_a_flashinfer_module(name, tmp_path, cache):
    if name == "norm" and "cublas" not in real().components:
        pytest.skip("needs cuBLAS's headers")
    env = using(install(CURRENT), tmp_path / "workspace")
    _, looked_for = check(f"flashinfer/{name}", tmp_path, cache, env)
    assert looked_for


def test_files_that_no_preprocessor_reads(tmp_path, cache):
    files = {
        "k.cu": f'asm(".incbin \\"{tmp_path}/m/data\\""); __global__ void k() {{}}',
        "data": "1",
        "ptxas.txt": "-O1",
        "extra.cc": '#include "extra.h"',
        "extra.h": "",
        "map": "{ global: *; };",
    }
    flags = {
        "flags": [f"-Xptxas=--options-file={tmp_path}/ptxas.txt"],
        "link_flags": ["extra.cc", "-Wl,--version-script=map", "-L."],
    }
    folder = module(tmp_path / "m", files, kind="library", **flags)
    (folder / "ptxas.txt").rename(tmp_path / "ptxas.txt")
    outside, _ = check(str(folder), tmp_path, cache)
    assert {Path(path).name for path in outside} == set(files)
