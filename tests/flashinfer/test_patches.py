"""A FlashInfer that is patched, bumped, broken or unknown."""

import shutil
import sys

import pytest

from tests.flashinfer.installs import CURRENT, HEADER, OLD, copy_of, rewrite, using
from tests.support.program import kernelpkg, python, report

BOTH = "import tiny; print(tiny.answer(), tiny.answer(tiny.gen_bystander_module))"
HOOK = {"KERNELPKG_FLASHINFER": "1"}


def patched(version, folder):
    site = copy_of(version, folder)
    rewrite(site, HEADER, lambda text: text + "\n#define PATCH 100\n")
    return site


def jit_cache_wheel(folder, version, library):
    """As the real package presents itself to FlashInfer 0.6 and to 0.7, holding one module."""
    (home := folder / "flashinfer_jit_cache" / "jit_cache" / "tiny").mkdir(parents=True)
    shutil.copy(library, home / "tiny.so")
    (folder / "flashinfer_jit_cache" / "__init__.py").write_text(f"""
from types import SimpleNamespace
__version__ = "{version}+cu130"
def get_jit_cache_dir():
    return "{home.parent}"
def get_jit_cache_providers():
    return [SimpleNamespace(provider_id="sm90a", distribution="provider", version=__version__,
        jit_cache_dir=get_jit_cache_dir(), cuda_architectures=["sm90a"], modules=["tiny"])]
""")
    return folder


def bundles(cache, name):
    return list(cache.glob(f"bundles/flashinfer~{name}/*/*/module.so"))


def test_a_patch_rebuilds_just_the_modules_that_read_it(tiny_cached, tmp_path, cache):
    env = using(patched(CURRENT, tmp_path / "site"), tmp_path / "workspace")
    explained = kernelpkg("explain", "flashinfer/tiny.gen_tiny_module", env=env)
    assert f"${{flashinfer}}/{HEADER} differs" in explained.stdout

    assert python(BOTH, env=env | HOOK).stdout == "142 7\n"
    assert (len(bundles(cache, "tiny")), len(bundles(cache, "bystander"))) == (2, 1)


@pytest.mark.parametrize("version", [pytest.param(OLD, marks=pytest.mark.slow), CURRENT])
def test_a_jit_cache_wheel_never_stands_in_for_patched_sources(
    version, tiny_cached, tmp_path, cache
):
    wheel = jit_cache_wheel(tmp_path / "wheel", version, *bundles(cache, "tiny"))
    env = using(patched(version, tmp_path / "site"), tmp_path / "workspace", wheel)
    script = """
        import kernelpkg, tiny
        kernelpkg.get("flashinfer/tiny==0.7.2").load()  # brings the CUDA runtime
        print(tiny.answer())
        kernelpkg.serve_flashinfer()
        print(tiny.gen_tiny_module().is_aot, tiny.answer())
    """
    result = python(script, env=env | {"FLASHINFER_CUDA_ARCH_LIST": "9.0a"})
    assert result.stdout == "42\nFalse 142\n"  # by itself, FlashInfer ignores the patch
    assert "flashinfer-jit-cache is not used" in result.stderr


def test_a_version_bump_reuses_what_it_leaves_alone(tiny_registry, tmp_path):
    site = patched(CURRENT, tmp_path / "site")
    rewrite(site, "_build_meta.py", lambda text: text.replace(f'"{CURRENT}"', '"0.7.3"'))
    modules = ("flashinfer/tiny.gen_tiny_module", "flashinfer/tiny.gen_bystander_module")
    outcome = report(
        "prewarm", *modules, "--registry", tiny_registry, env=using(site, tmp_path / "workspace")
    )
    assert [(m["name"], m["version"], m["origin"]) for m in outcome["modules"]] == [
        ("flashinfer/tiny", "0.7.3", "build"),
        ("flashinfer/bystander", "0.7.3", "registry"),
    ]


def stand_in(folder, source):
    (folder / "flashinfer").mkdir(parents=True)
    (folder / "flashinfer" / "__init__.py").write_text(source)
    return using(folder, folder / "workspace")


def test_an_unknown_flashinfer_is_left_alone_unless_misses_are_errors(tmp_path):
    env = stand_in(tmp_path / "site", "__version__ = '9.0'") | HOOK
    warned = python("import flashinfer; print('runs')", env=env)
    assert warned.stdout == "runs\n"
    assert "cannot attach to FlashInfer 9.0" in warned.stderr

    script = """
        import kernelpkg
        try:
            import flashinfer
        except kernelpkg.KernelpkgError as error:
            print(error)
    """
    strict = python(script, env=env | {"KERNELPKG_ON_MISS": "error"})
    assert "cannot attach to FlashInfer 9.0" in strict.stdout


def test_an_unknown_flashinfer_is_named_once_for_all_ranks(tmp_path):
    env = stand_in(tmp_path / "site", "__version__ = '9.0'")
    rank = f"{sys.executable} -c 'import flashinfer'"
    printed = kernelpkg("run", "--", "sh", "-ec", f"{rank}; {rank}", env=env).stderr
    assert printed.count("FlashInfer compiles it by itself") == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("file", "old", "new"),
    [
        ("core", "def build_and_load(self)", "def build_and_load(self, lazily=False)"),
        ("core", "so_path", "library"),
        ("core", "@property\n    def aot_path", "@functools.cached_property\n    def aot_path"),
        ("env", "get_aot_artifacts(module_name: str", "get_aot_artifacts(module_name, arch=None"),
        ("env", "    provider_id: str\n", "    provider_id: str\n    priority: int\n"),
    ],
)
def test_a_loader_that_has_changed_is_left_as_it_is(tmp_path, file, old, new):
    site = copy_of(CURRENT, tmp_path / "site")
    rewrite(site, f"jit/{file}.py", lambda text: text.replace(old, new))
    script = """
        from flashinfer.jit import core, cpp_ext
        print(core.JitSpecNvcc.build.__code__.co_filename, cpp_ext.get_cuda_version())
    """
    env = using(site, tmp_path / "workspace") | {"KERNELPKG_CUDA": "12.9"}
    env |= {"CUDA_HOME": f"{pytest.importorskip('nvidia').__path__[0]}/cu13"}
    hooked = python(script, env=env | HOOK)
    assert hooked.stdout == python(script, env=env).stdout
    assert hooked.stderr.count("cannot attach to FlashInfer") == 1


def test_a_broken_flashinfer_stops_only_what_needs_it(tmp_path, scale):
    env = stand_in(tmp_path / "site", "raise OSError('libfoo.so is gone')") | HOOK
    refused = kernelpkg("status", "flashinfer/topk", env=env, code=1)
    assert "cannot be imported: OSError: libfoo.so is gone" in refused.stderr
    kernelpkg("explain", scale, env=env)
    kernelpkg("explain", "flashinfer/topk==0.7.2", env=env)

    script = """
        import kernelpkg
        top_k = kernelpkg.switch("flashinfer/topk", fast=lambda: "fast", fallback=lambda: "slow")
        print(top_k(), top_k.reason)
    """
    assert python(script, env=env).stdout.startswith("slow flashinfer/topk needs FlashInfer")
