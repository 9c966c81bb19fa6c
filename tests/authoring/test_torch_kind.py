"""Modules of the kind `torch`: really built against this torch, loaded and compiled."""

import os
import shutil
import sys
import tomllib

import pytest

from build_farm.build import BuildOptions
from build_farm.build import build as build_matrix
from build_farm.plan.matrix import Matrix, Shard, make_plan
from build_farm.to_cache import ToCache
from build_farm.toolchains.torch_builds import find_torch
from kernelpkg.cache.layers import Cache
from kernelpkg.errors import BuildError, InputError
from kernelpkg.host import facts
from kernelpkg.model.arch import Arch, Cuda
from kernelpkg.model.manifest import parse_manifest
from kernelpkg.settings import load_settings
from kernelpkg.sources.find import find_all
from kernelpkg.sources.local import load_sources
from tests.farm.kit import SLIM, build, build_one, bundle_of, module, real, write
from tests.support.program import edit, kernelpkg, python

TORCH = facts.package_folder("torch") or pytest.skip("needs torch", allow_module_level=True)
VERSION = facts.lookup("torch")
# These headers take a second to compile, where torch/library.h takes ten.
STABLE = """
#include <torch/csrc/stable/library.h>
void answer(StableIValue* stack, uint64_t, uint64_t) { stack[0] = 42; }
STABLE_TORCH_LIBRARY(quick, m) { m.def("answer() -> int"); }
STABLE_TORCH_LIBRARY_IMPL(quick, CompositeExplicitAutograd, m) { m.impl("answer", answer); }
"""
TWICE = """
#include <ATen/core/Tensor.h>
#include <torch/library.h>
at::Tensor twice(const at::Tensor& x) { return x.add(x); }
TORCH_LIBRARY(mylib, m) { m.def("twice(Tensor x) -> Tensor"); }
TORCH_LIBRARY_IMPL(mylib, CPU, m) { m.impl("twice", twice); }
"""
CUDA = """
#include <ATen/core/Tensor.h>
#include <c10/cuda/CUDAStream.h>
#include <torch/library.h>
__global__ void scale(float* x) { x[threadIdx.x] *= 2; }
at::Tensor twice(const at::Tensor& x) {
  at::Tensor y = x.clone();
  scale<<<1, y.numel(), 0, c10::cuda::getCurrentCUDAStream()>>>(y.data_ptr<float>());
  return y;
}
TORCH_LIBRARY(mylib, m) { m.def("twice(Tensor x) -> Tensor"); }
TORCH_LIBRARY_IMPL(mylib, CUDA, m) { m.impl("twice", twice); }
"""
COMPILE = """
import sys, kernelpkg, torch
module = kernelpkg.get(sys.argv[1])
module.wait()
module.load()
torch.library.register_fake("mylib::twice")(lambda x: torch.empty_like(x))
unloaded = kernelpkg.get(sys.argv[1])

@torch.compile(fullgraph=True, dynamic=True)
def step(x):
    return unloaded.load().mylib.twice(torch.ops.mylib.twice(x) + 1)

print([step(torch.ones(n, device=sys.argv[2])).sum().item() for n in (3, 5)])
"""
LOAD = """
import sys, kernelpkg
for name in sys.argv[1:]:
    try:
        print(kernelpkg.get(name).load().quick.answer())
    except kernelpkg.KernelpkgError as error:
        print(error.message)
"""


def extension(folder, source=STABLE, file="a.cpp", **manifest):
    return module(folder, {file: source}, kind="torch", sources=[file], **manifest)


def other_torch(site, version, cuda=None, c10=None):
    """A stand-in for another build: this torch's files, under another version.py."""
    text = f"__version__ = '{version}'\ncuda: Optional[str] = {cuda!r}\n"
    folder = write(site / "torch", {"version.py": text, "__init__.py": ""})
    for name in ("include", "utils", *([] if c10 else ["lib"])):
        (folder / name).symlink_to(f"{TORCH}/{name}")
    write(folder, {"lib/libc10.so": c10} if c10 else {})
    return site


def test_an_extension_is_bound_to_its_torch(tmp_path):
    folder = write(tmp_path / "quick", {"quick.cpp": STABLE})
    kernelpkg("init", folder / "quick.cpp")
    bundle = bundle_of(build_one(folder))
    assert (bundle.kind, bundle.requires["torch"]) == ("torch", VERSION)
    assert not {"tvm-ffi", "python"} & bundle.requires.keys()
    assert list(bundle.inputs.files) == ["quick.cpp"]

    env = {"KERNELPKG_ON_MISS": "error"}
    hit = "import sys, kernelpkg; print(kernelpkg.get(sys.argv[1]).state, 'torch' in sys.modules)"
    assert python(hit, folder, env=env).stdout == "ready False\n"
    for site, said in {
        other_torch(tmp_path / "newer", "9.1.0"): f"needs torch {VERSION}, and this host has 9.1.0",
        other_torch(tmp_path / "abi", VERSION, c10="old"): "needs torch-abi cxx11",
        other_torch(tmp_path / "rebuilt", VERSION): "needs torch-build",
    }.items():
        assert said in python(LOAD, folder, env=env | {"PYTHONPATH": site}).stdout

    assert python(LOAD, folder, folder, env=env).stdout == "42\n42\n"


@pytest.mark.slow
def test_a_second_build_is_refused_where_torch_would_abort(tmp_path):
    folder = extension(tmp_path / "quick")
    renamed = shutil.copytree(folder, tmp_path / "renamed")
    edit(renamed / "module.toml", 'name = "m"', 'name = "renamed"')
    edited = shutil.copytree(folder, tmp_path / "edited")
    edit(edited / "a.cpp", "42", "43")
    build(folder, renamed, edited)
    lines = python(LOAD, folder, folder, edited, renamed).stdout.splitlines()
    assert lines[:2] == ["42", "42"] and "has loaded another build of it" in lines[2]
    assert "another library has defined torch.ops.quick" in lines[3]


@pytest.mark.slow
def test_one_label_has_a_bundle_for_each_torch(tmp_path, cache, registry):
    newer = other_torch(cache / "torch/any", "9.1.0")
    folder = extension(tmp_path / "m", torch=[VERSION, "9.1"])
    matrix = Matrix(find_all([str(folder)]), [Arch(9, 0)], [], list, Shard(1, 1), None, None)
    options = BuildOptions(str(registry), (), None, None, None, False)
    for state in ("built", "published"):
        cells = build_matrix(matrix._replace(layers=[cache]), options, load_settings())
        assert [(c.torch, c.state) for c in cells] == [(VERSION, state), ("9.1.0", state)]
    download = "download-kernels", "m==1", "--registry", registry
    kernelpkg(*download, env={"PYTHONPATH": newer})
    assert "needs torch 9.1.0" in python(LOAD, "m==1", env={"KERNELPKG_ON_MISS": "error"}).stdout
    kernelpkg(*download)
    assert python(LOAD, "m==1").stdout == "42\n"

    too_late = """
    import sys, kernelpkg
    module = kernelpkg.get("m==1")
    sys.path.insert(0, sys.argv[1])
    try:
        module.load()
    except kernelpkg.KernelpkgError as error:
        print(error.message)
    """
    assert "this process has 9.1.0" in python(too_late, newer).stdout


def test_the_matrix_pairs_each_torch_with_its_cuda(tmp_path, cache):
    cuda, older = real().cuda, Cuda(real().cuda.major - 1, 8)
    other_torch(cache / "torch/a", "9.1.0+old", str(older))
    other_torch(cache / "torch/b", "9.1.0+new", str(cuda))
    specs = find_all([str(extension(tmp_path / "m", torch="9.1"))])

    def plan(cudas, *torch):
        matrix = Matrix(specs, [Arch(9, 0)], cudas, list, Shard(1, 1), None, None)
        matrix = matrix._replace(torch=torch, layers=[cache])
        cells = make_plan(matrix, [real()], ToCache(Cache(load_settings())))
        return [cell.torch.version if hasattr(cell, "sources") else cell.state for cell in cells]

    assert plan([cuda]) == ["9.1.0+new"]
    assert plan([cuda, older], "9.1+new") == ["9.1.0+new", "skipped"]
    assert plan([cuda], "9.1+new", "9.1+old", "9.10") == ["9.1.0+new", "failed", "failed"]
    assert plan([], "9.1+old", str(cache / "torch/b")) == ["failed", "9.1.0+new"]


def test_a_torch_is_named_by_its_version_or_its_place(tmp_path):
    other_torch(tmp_path / "env/lib/python3.12/site-packages", "9.1.0")
    places = "env", "env/lib/python3.12/site-packages", "env/lib/python3.12/site-packages/torch"
    assert {find_torch(str(tmp_path / place)).version for place in places} == {"9.1.0"}
    assert (
        find_torch(sys.executable).folder == TORCH == find_torch(VERSION.partition("+")[0]).folder
    )
    with pytest.raises(BuildError, match=r"pip install --no-deps .*torch/9.2 'torch==9.2.\*'"):
        find_torch("9.2", [tmp_path])
    for place in (str(tmp_path), os.devnull, "latest"):
        with pytest.raises(BuildError, match="no torch is installed there"):
            find_torch(place)


def test_the_versions_as_people_type_them_are_not_in_the_key(tmp_path):
    path = extension(tmp_path) / "module.toml"
    plain, text = load_sources(path), path.read_text()
    for typed in ("[2.10, 2.9]", '"2.10, 2.9"', '["2.10 2.9", "2.9"]'):
        path.write_text(f"{text}torch = {typed}")
        sources = load_sources(path)
        assert (sources.manifest.torch, sources.key) == (("2.10", "2.9"), plain.key)
    with pytest.raises(InputError, match=r"'>=2\.9' is not a version of torch"):
        parse_manifest(tomllib.loads(text) | {"torch": ">=2.9"})


@pytest.mark.slow
def test_device_code_that_takes_only_a_type_from_torch_stays_a_cubin(tmp_path):
    source = '#include <c10/util/BFloat16.h>\nextern "C" __global__ void k(c10::BFloat16* x) {}'
    assert (
        kernelpkg("init", write(tmp_path, {"k.cu": source}) / "k.cu").stdout == "k(x: ptr[bf16])\n"
    )


@pytest.mark.slow
def test_a_pybind11_module_is_bound_to_python_too(tmp_path):
    source = """
    #include <torch/extension.h>
    PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { m.def("twice", [](at::Tensor x) { return x * 2; }); }
    """
    kernelpkg("init", write(tmp_path, {"my-ops.cpp": source}) / "my-ops.cpp")
    assert bundle_of(build_one(tmp_path)).requires["python"] == facts.lookup("python")
    use = "import kernelpkg, torch; print(kernelpkg.get('module.toml').load().twice(torch.ones(1)))"
    assert python(use, cwd=tmp_path).stdout == "tensor([2.])\n"


@pytest.mark.parametrize(
    ("device", "file", "source"),
    [
        pytest.param("cpu", "a.cpp", TWICE, id="cpu", marks=pytest.mark.slow),
        pytest.param("cuda", "a.cu", CUDA, id="cuda", marks=pytest.mark.gpu),
    ],
)
def test_a_miss_is_built_and_its_op_compiles_in_one_graph(tmp_path, device, file, source):
    folder = extension(tmp_path / "m", source, file)
    assert python(COMPILE, folder, device).stdout == "[18.0, 30.0]\n"


def test_the_flag_replaces_the_manifests_versions(tmp_path, cache):
    other_torch(cache / "torch/any", "9.1.0")
    folder = extension(tmp_path / "m", torch="9.1")
    named = "--torch", other_torch(tmp_path / "site", "9.2.0"), "--torch", f"{VERSION}, 9.1"
    for flags, versions in (((), ["9.1.0"]), (named, ["9.2.0", VERSION, "9.1.0"])):
        assert [cell["torch"] for cell in build(folder, "--dry-run", *flags)] == versions


@pytest.mark.slow
def test_a_vendored_extension_is_a_hit_and_a_switch_loads_it(tmp_path):
    build_one(folder := extension(tmp_path / "m"), "--vendor")
    script = """
    import sys, kernelpkg, torch
    fast = lambda: torch.ops.quick.answer()
    print(kernelpkg.switch(kernelpkg.get(sys.argv[1]), fast=fast, fallback=lambda: 0)())
    """
    env = SLIM | {"KERNELPKG_CACHE": tmp_path / "empty", "KERNELPKG_ON_MISS": "error"}
    assert python(script, folder, env=env).stdout == "42\n"


@pytest.mark.slow
def test_an_undefined_symbol_is_named(tmp_path):
    source = 'extern "C" int elsewhere();' + STABLE.replace("42", "elsewhere()")
    build_one(folder := extension(tmp_path / "m", source))
    assert "undefined symbol: elsewhere" in python(LOAD, folder).stdout
