"""FlashInfer with `flashinfer-jit-cache` installed beside it."""

import functools
import json
import os
import shutil
import subprocess
import sys
import time

import pytest

from tests.flashinfer.installs import (
    CURRENT,
    HEADER,
    NEW,
    OLD,
    VERSIONS,
    copy_of,
    install,
    rewrite,
    using,
)
from tests.flashinfer.jit_cache import MODULE, compile_modules, lay_out, runtime_folder
from tests.support.program import kernelpkg, python

pytestmark = pytest.mark.slow

NAME = f"flashinfer/{MODULE}"
BINDING = "data/csrc/flashinfer_quantization_binding.cu"
START = """
import kernelpkg, os, pathlib
from flashinfer import jit
from flashinfer.jit.quantization import gen_quantization_module as generate
def origin(spec):
    try:
        assert spec.build_and_load().packbits
    except kernelpkg.KernelpkgError:
        assert not spec.is_aot and not spec.is_compiled
        return "miss"
    path = str(spec.get_library_path())
    assert spec.is_aot and path in pathlib.Path("/proc/self/maps").read_text()
    return "wheel" if "flashinfer_jit_cache" in path else "bundle"
"""
LOAD = START + "print(origin(generate()))"
COMMAND = "--", sys.executable, "-c", LOAD


@pytest.fixture(scope="session")
def compiled(tmp_path_factory):
    folder = tmp_path_factory.mktemp("jit-cache")
    return functools.cache(lambda v, archs: compile_modules(v, archs, folder / f"{v}-{archs}"))


@pytest.fixture
def beside(compiled, tmp_path):
    """Gives the variables of a pod that has the wheel, where a miss is an error."""

    def variables(version=CURRENT, site=None, modules=None, **labels):
        modules = modules or {"sm90a": compiled(version, "9.0a")}
        wheel = lay_out(tmp_path / "wheel", version, modules, **labels)
        return using(site or install(version), tmp_path / "workspace", wheel) | {
            "KERNELPKG_FLASHINFER": "1",
            "KERNELPKG_ON_MISS": "error",
            "LD_LIBRARY_PATH": runtime_folder(),
        }

    return variables


@pytest.fixture
def site(tmp_path):
    """An untouched install of the current FlashInfer, to patch."""
    folder = copy_of(CURRENT, tmp_path / "site")
    (info,) = install(CURRENT).glob("*.dist-info")
    shutil.copytree(info, folder / info.name)
    (csrc := folder / "flashinfer/data/csrc").unlink()
    csrc.mkdir()
    for path in (install(CURRENT) / "flashinfer/data/csrc").iterdir():
        (csrc / path.name).symlink_to(path) if path.is_dir() else shutil.copy(path, csrc)
    return folder


def assert_refused(env, reason):
    result = python(LOAD, env=env)
    assert result.stdout == "miss\n"
    assert f"flashinfer-jit-cache is not used: {reason}" in result.stderr


@pytest.mark.parametrize("version", VERSIONS)
def test_an_unpatched_flashinfer_takes_the_wheel_by_every_way_in(version, beside, cache):
    script = """
print(origin(generate()))
jit.build_jit_specs([generate()])
(spec := generate()).build(verbose=False)
assert spec.load(spec.jit_library_path).packbits and not spec.jit_library_path.exists()
"""
    env = beside(version) | {"KERNELPKG_ON_MISS": None, "FLASHINFER_DISABLE_JIT": "1"}
    result = python(START + script, env=env)
    assert result.stdout == "wheel\n" and "kernelpkg" not in result.stderr
    assert not list(cache.glob("bundles/*"))


def test_run_and_record_say_what_came_from_the_wheel(beside, tmp_path, cache):
    env, recorded = beside() | {"KERNELPKG_ON_MISS": None}, tmp_path / "recorded"
    result = kernelpkg("run", "--require-warm", *COMMAND, env=env)
    assert "1 module served from flashinfer-jit-cache\n" in result.stderr
    assert json.loads(kernelpkg("run", "--json", *COMMAND, env=env).stdout)["modules"] == [
        {"name": NAME, "outcome": "served", "reason": "from flashinfer-jit-cache", "seconds": 0}
    ]
    result = kernelpkg("record", "-o", recorded, *COMMAND, env=env)
    assert "leaves out what came from flashinfer-jit-cache (modules: 1)" in result.stderr
    assert not list(recorded.iterdir()) and not list(cache.glob("bundles/*"))

    registry, lock = tmp_path / "registry", tmp_path / "kernelpkg.lock"
    kernelpkg("record", "-o", recorded, *COMMAND, env=env | {"KERNELPKG_FLASHINFER_WHEEL": "0"})
    kernelpkg("build", recorded, "--publish", registry, env=env)
    kernelpkg("lock", recorded, "--registry", registry, "-o", lock, env=env)
    assert python(LOAD, env=env | {"KERNELPKG_LOCK": lock}).stdout == "bundle\n"
    asking = f"{START}kernelpkg.get({NAME!r}); print(origin(generate()))"
    assert python(asking, env=env).stdout == "bundle\n"


def test_what_the_wheel_has_is_built_ahead_only_for_a_patched_flashinfer(beside, site, tmp_path):
    env, recorded = beside(site=site) | {"KERNELPKG_ON_MISS": None}, tmp_path / "recorded"
    kernelpkg("record", "-o", recorded, *COMMAND, env=env | {"KERNELPKG_FLASHINFER_WHEEL": "0"})
    env |= {"KERNELPKG_CACHE": tmp_path / "pod"}
    said = kernelpkg("run", recorded, *COMMAND, env=env).stderr
    assert "1 module served from flashinfer-jit-cache" in said and "building" not in said
    assert not (tmp_path / "pod/jobs").exists()
    rewrite(site, HEADER, lambda text: f"{text}\n")
    assert f"building {NAME}" in kernelpkg("run", recorded, *COMMAND, env=env).stderr


def test_a_patch_is_compiled_and_reported(beside, site):
    env = beside(site=site) | {"KERNELPKG_ON_MISS": None}
    patch = "int patched() { return 7; }\nTVM_FFI_DLL_EXPORT_TYPED_FUNC(patched, patched);\n"
    rewrite(site, BINDING, lambda text: text + patch)
    script = START + "print(getattr(generate().build_and_load(), 'patched', lambda: 'stale')())"
    alone = {"KERNELPKG_FLASHINFER": "0", "FLASHINFER_CUDA_ARCH_LIST": "9.0a"}
    assert python(script, env=env | alone).stdout == "stale\n"
    result = kernelpkg("run", *COMMAND[:-1], script, env=env)
    assert result.stdout == "7\n" and f"{BINDING} has changed" in result.stderr
    assert f"{NAME}: compiled" in result.stderr and "served" not in result.stderr


def test_any_change_to_the_data_shows_even_in_a_running_process(beside, site):
    script = f"""
os.chdir({str(site / "flashinfer")!r})
print(origin(generate()))
for name in ({HEADER!r}, {BINDING!r}, "data/csrc/batch_decode_customize_config.jinja"):
    was, times = (path := pathlib.Path(name)).read_bytes(), path.stat()
    path.write_bytes(was.replace(b" ", b"\\t", 1))  # the same size and time
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
    print(origin(generate()))
    path.write_bytes(was)
(added := pathlib.Path("data/include/cuda_fp16.h")).touch()
print(origin(generate()))
added.rename("data/include/cuda_fp16.h.orig")
print(origin(generate()))
os.unlink({HEADER!r})
print(origin(generate()))
"""
    env = beside(site=site)
    time.sleep(2)  # so that the first answer is kept
    result = python(START + script, env=env)
    assert result.stdout.split() == ["wheel", "miss", "miss", "miss", "miss", "wheel", "miss"]
    assert "cuda_fp16.h is new" in result.stderr and f"{HEADER} is missing" in result.stderr


def test_an_edited_generator_or_an_install_from_source_is_not_served(beside, site):
    env = beside(site=site)
    rewrite(site, "jit/core.py", lambda text: text.replace('"-O3"', '"-O2"'))
    assert_refused(env, "FlashInfer's jit/core.py has changed")
    (info,) = site.glob("*.dist-info")
    (info / "direct_url.json").write_text('{"dir_info": {}, "url": "file:///src/flashinfer"}')
    assert_refused(env, "FlashInfer was installed from a path or URL")
    shutil.rmtree(info)
    assert_refused(env, "FlashInfer is an editable install")


@pytest.mark.parametrize("version", [OLD, NEW])
def test_other_flags_or_sources_under_the_same_name_are_not_served(version, beside):
    script = """
for name in "EXTRA_CFLAGS EXTRA_CUDAFLAGS EXTRA_LDFLAGS JIT_DEBUG JIT_VERBOSE JIT_LINEINFO".split():
    os.environ[f"FLASHINFER_{name}"] = "-DX" if "EXTRA" in name else "1"
    assert origin(generate()) == "miss", name
    del os.environ[f"FLASHINFER_{name}"]
assert (spec := generate()).is_aot
spec.extra_cuda_cflags.append("-DX")
assert origin(spec) == "miss"
assert origin(jit.gen_jit_spec(spec.name, spec.sources[:1])) == "miss"
import torch
types = (*[torch.float16] * 3, torch.int32, 64, 64)
variant = ([], [], [], [], "Mine", "struct Mine;")
assert origin(jit.gen_customize_batch_decode_module(spec.name, *types, *variant)) == "miss"
import flashinfer
workspace, own = torch.zeros(8, dtype=torch.uint8), [spec.name, *types, *variant]
for wrapper in ("Decode", "Prefill"):
    try:
        getattr(flashinfer, f"Batch{wrapper}WithPagedKVCacheWrapper")(
            workspace, backend="fa2", jit_args=own
        )
        print("the wheel's module stands for a variant")
    except kernelpkg.KernelpkgError:
        pass
print(origin(generate()))
jit.env.FLASHINFER_INCLUDE_DIR = jit.env.FLASHINFER_GEN_SRC_DIR
print(origin(generate()))
"""
    assert python(START + script, env=beside(version)).stdout == "wheel\nmiss\n"


@pytest.mark.parametrize(
    ("version", "wheel", "host", "reason"),
    [
        (OLD, {"label": "0.6.15.post10+cu130"}, {}, "it is 0.6.15.post10+cu130"),
        (
            CURRENT,
            {"label": "0.7.1+cu130"},
            {"FLASHINFER_DISABLE_VERSION_CHECK": "1"},
            "it is 0.7.1",
        ),
        (CURRENT, {"commit": "a" * 40}, {}, "it is from commit aaaaaaaaaaaa"),
        (CURRENT, {"label": f"{CURRENT}+cu129"}, {}, "it is for CUDA 12.9, and this is CUDA 13.0"),
        (OLD, {}, {"KERNELPKG_ARCH": "10.0"}, "it has no code for sm_100"),
        (CURRENT, {}, {"KERNELPKG_ARCH": "9.0,10.0"}, "it has no code for sm_100"),
    ],
)
def test_a_wheel_for_another_release_cuda_or_arch_is_not_served(
    version, wheel, host, reason, beside
):
    assert_refused(beside(version, **wheel) | host, reason)


def test_a_wheel_of_a_later_minor_cuda_is_served_if_the_runtime_has_what_it_calls(beside, tmp_path):
    env = beside(label=f"{CURRENT}+cu134")
    assert python(LOAD, env=env).stdout == "wheel\n"
    (library,) = (tmp_path / "wheel").rglob("*.so")
    runtime, soname = tmp_path / "later.so", "-Wl,-soname,libcudart.so.13,--default-symver"
    for source, *flags in (
        (b"void cudaLater() {}", soname, "-o", runtime),
        (b"void cudaLater(); void f() { cudaLater(); }", "-xnone", runtime, "-o", library),
    ):
        subprocess.run(["gcc", "-shared", "-fPIC", "-xc", "-", *flags], input=source, check=True)
    result = python(LOAD, env=env)
    assert result.stdout == "miss\n" and "libcudart.so.13 has no cudaLater" in result.stderr


def test_a_library_that_is_damaged_or_does_not_load_is_a_miss(beside, tmp_path):
    env = beside()
    (library,) = (tmp_path / "wheel").rglob("*.so")
    source = b"extern int absent; int* address = &absent;"
    subprocess.run(["gcc", "-shared", "-xc", "-", "-o", library], input=source, check=True)
    assert_refused(env, f"its library of {MODULE} cannot be loaded")
    os.truncate(library, 1000)
    assert_refused(env, f"its library of {MODULE} cannot be read")


def test_each_kind_of_gpu_gets_its_providers_library(beside, compiled):
    modules = {"sm80": compiled(CURRENT, "8.0"), "sm90a": compiled(CURRENT, "9.0a")}
    script = """
print(type((spec := generate()).build_and_load()).__name__)
print(*(path.parents[2].name for path in spec.get_library_paths()))
"""
    env = beside(modules=modules)
    both = python(START + script, env=env | {"KERNELPKG_ARCH": "8.6,9.0"})
    assert both.stdout == "_HeterogeneousAOTModule\nsm80 sm90a\n"
    one = python(START + script, env=env | {"FLASHINFER_CUDA_ARCH_LIST": "8.0 9.0a"})
    assert one.stdout == "Module\nsm90a\n"


@pytest.mark.parametrize("version", [OLD, CURRENT])
def test_every_default_module_would_be_taken_from_a_whole_wheel(version, beside):
    script = """
from kernelpkg.adapters.flashinfer import defaults, wheel
specs = [spec for spec in defaults.default_specs() if not isinstance(spec, defaults.Failure)]
print(len(specs) > 600, [s.name for s in specs if vars(s).get(wheel._AS_GENERATED) != repr(s)])
print(origin(generate()))
"""
    assert python(START + script, env=beside(version)).stdout == "True []\nwheel\n"
