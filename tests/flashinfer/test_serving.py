"""FlashInfer, unmodified, loading from kernelpkg."""

import shutil
import sys

import pytest

from kernelpkg.runtime import journal
from tests.flashinfer.installs import CURRENT, NEW, OLD, install, using
from tests.support.program import finish, kernelpkg, python, report, start
from tests.support.server import serving

ANSWER = "import tiny; print(tiny.answer())"
# From here on, a process that starts a program or opens a connection fails.
SEALED = """
import sys, torch
def refuse(event, arguments):
    assert event not in ("subprocess.Popen", "os.posix_spawn", "socket.connect"), arguments
sys.addaudithook(refuse)
"""


@pytest.mark.slow
def test_the_real_sparse_metadata_goes_from_a_farm_to_a_pod_with_no_compiler(farm, pod, tmp_path):
    registry, key = tmp_path / "registry", tmp_path / "key"
    public = kernelpkg("keygen", key).stdout.strip()
    kernelpkg(
        *("build", "flashinfer/sparse_metadata", "--arch", "9.0a"),
        *("--publish", registry, "--key", key),
        env=farm | {"KERNELPKG_CACHE": tmp_path / "farm", "KERNELPKG_ARCH": None},
    )
    with serving(registry) as server:
        label = f"flashinfer/sparse_metadata=={CURRENT}"
        trusting = {"KERNELPKG_TRUSTED_KEYS": public}
        (module,) = report("download-kernels", label, "--registry", server.url, env=trusting)[
            "modules"
        ]

    script = """
from flashinfer.jit import gen_prims_ts_q_token_kv_block_sparse_metadata_module as generate
module = generate().build_and_load()
assert module.implements_function("run_fixed") and module.implements_function("run_packed")
print(generate().get_library_path())
"""
    loaded = python(SEALED + script, env=pod(KERNELPKG_ON_MISS="error"))
    assert loaded.stdout.strip() == f"{module['path']}/module.so"
    assert "kernelpkg" not in loaded.stderr


@pytest.mark.parametrize("version", [pytest.param(OLD, marks=pytest.mark.slow), CURRENT, NEW])
def test_every_way_into_flashinfers_loader_is_served(version, tmp_path, cache):
    script = """
        import ctypes, flashinfer.jit, tiny, tvm_ffi
        from flashinfer.jit import env

        spec = tiny.gen_tiny_module()
        assert not spec.is_aot and not spec.is_compiled and not spec.aot_path.exists()
        flashinfer.jit.build_jit_specs([spec])

        spec = tiny.gen_tiny_module()
        assert spec.is_aot and spec.is_compiled and spec.aot_path == spec.get_library_path()
        spec.build(verbose=False)
        assert spec.load(spec.jit_library_path).answer() == tiny.answer() == 42
        assert type(spec.build_and_load()) is tvm_ffi.Module  # so no call passes through kernelpkg
        assert ctypes.CDLL(spec.get_library_path()).__tvm_ffi_answer
        assert not list(env.FLASHINFER_WORKSPACE_DIR.rglob("*.ninja"))

        if hasattr(spec, "aot_artifacts"):
            assert spec.get_library_paths() == (spec.aot_path,)
            assert spec.try_load().answer() == spec.load().answer() == 42
            assert env.get_aot_artifacts("fused_moe_90")
            assert not env.get_aot_artifacts("fused_moe_90_h100_prebuilt_d")
            spec.post_load_adapter = lambda module: ("adapted", module.answer())
            assert spec.build_and_load() == ("adapted", 42)
        print(spec.get_library_path())
    """
    hooked = using(install(version), tmp_path / "workspace") | {"KERNELPKG_FLASHINFER": "1"}
    result = python(script, env=hooked)
    assert result.stdout.startswith(f"{cache}/bundles/flashinfer~tiny/")
    assert result.stderr.count("waiting for flashinfer/tiny") == 1


@pytest.mark.slow
def test_spawned_ranks_share_one_download(pod, tiny_registry, tmp_path):
    (engine := tmp_path / "engine.py").write_text("""
import multiprocessing, os, sys

def rank(workspace):
    assert "flashinfer" not in sys.modules
    os.environ["FLASHINFER_WORKSPACE_BASE"] = workspace
    import tiny
    assert tiny.answer() == 42

if __name__ == "__main__":
    import kernelpkg
    kernelpkg.serve_flashinfer()
    spawn = multiprocessing.get_context("spawn")
    ranks = [spawn.Process(target=rank, args=sys.argv[1:]) for _ in range(2)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    sys.exit(any(process.exitcode for process in ranks))
""")
    with serving(tiny_registry) as server:
        env = pod(
            KERNELPKG_FLASHINFER=None, KERNELPKG_REGISTRY=server.url, KERNELPKG_ALLOW_UNSIGNED="1"
        )
        finish(start(engine, tmp_path / "chosen", env=env))
    blobs = [request.path for request in server.requests if "blobs/" in request.path]
    assert blobs and len(blobs) == len(set(blobs))
    assert list((tmp_path / "chosen").rglob("tiny.cu"))


def test_get_starts_at_once_and_then_serves_that_module_alone(pod, tiny_registry):
    script = """
        import kernelpkg, tiny
        module = kernelpkg.get("flashinfer/tiny.gen_tiny_module")
        assert module.state == "pending"
        answer = kernelpkg.switch(module, fast=tiny.answer, fallback=lambda: 0)
        assert module.wait(60) and answer() == module.load().answer() == 42
        assert tiny.gen_tiny_module().get_library_path().parent == module.path

        other = tiny.gen_bystander_module()
        assert other.aot_path == tiny.env.FLASHINFER_AOT_DIR / "bystander" / "bystander.so"
    """
    env = pod(
        KERNELPKG_FLASHINFER=None,
        KERNELPKG_REGISTRY=tiny_registry,
        FLASHINFER_CUDA_ARCH_LIST="9.0a",
    )
    python(script, env=env)


def test_a_miss_never_compiles_where_that_is_forbidden(farm, tiny_registry, tmp_path, cache):
    lock = tmp_path / "kernelpkg.lock"
    kernelpkg("lock", f"flashinfer/tiny=={CURRENT}", "--registry", tiny_registry, "-o", lock)
    script = """
        import os, pickle, sys
        import flashinfer.jit, kernelpkg, tiny
        kernelpkg.serve_flashinfer()

        def refusal(spec, **variables):
            os.environ.update(variables)
            messages = set()
            in_bulk = lambda: flashinfer.jit.build_jit_specs([spec])
            for way in (spec.build_and_load, spec.build, in_bulk):
                try:
                    sys.exit(f"{way} gave {way()}")
                except flashinfer.jit.MissingJITCacheError as error:
                    assert isinstance(pickle.loads(pickle.dumps(error)), kernelpkg.KernelpkgError)
                    messages.add(error.message)
            for name in variables:
                del os.environ[name]
            print(*messages)

        lock, registry = sys.argv[1:]
        bystander = tiny.gen_bystander_module()
        refusal(bystander, KERNELPKG_ON_MISS="error")
        refusal(bystander, FLASHINFER_DISABLE_JIT="1")
        refusal(bystander, KERNELPKG_LOCK=lock)
        embedding = tiny.generate("embedding", "", embedded_cubin_factory=lambda _: 1 / 0)
        refusal(embedding, KERNELPKG_LOCK=lock)
        os.environ.update(KERNELPKG_LOCK=lock, KERNELPKG_REGISTRY=registry)
        assert tiny.answer() == 42
    """
    env = farm | {"FLASHINFER_CUDA_ARCH_LIST": "9.0a", "KERNELPKG_ARCH": None}
    strict, disabled, locked, uncovered = python(
        script, lock, tiny_registry, env=env
    ).stdout.splitlines()
    assert "no bundle for sm_90a" in strict
    assert "FLASHINFER_DISABLE_JIT is set" in disabled
    assert "the lock file does not cover flashinfer/bystander" in locked
    assert "flashinfer/embedding is not covered: the cubins that it embeds" in uncovered
    assert not list(tmp_path.rglob("*.ninja"))
    assert [path.name for path in (cache / "bundles").iterdir()] == ["flashinfer~tiny"]


def test_each_kind_of_gpu_in_a_host_gets_its_own_library(farm, tiny_cached):
    script = """
        import json, tiny
        spec = tiny.gen_bystander_module()
        assert not spec.is_aot
        print(type(spec.build_and_load()).__name__)
        for artifact in spec.aot_artifacts:
            target = json.loads(artifact.path.with_name("bundle.json").read_text())["target"]
            print(*artifact.cuda_architectures, target["arch"])
    """
    result = python(script, env=farm | {"KERNELPKG_FLASHINFER": "1", "KERNELPKG_ARCH": "8.0 9.0"})
    assert result.stdout.splitlines() == ["_HeterogeneousAOTModule", "sm80 sm_80", "sm90a sm_90a"]


def test_a_workspace_that_cannot_be_written_does_not_stop_flashinfer(pod, tiny_cached, tmp_path):
    (tmp_path / "home").write_text("nothing can be made below a file, even by root")
    result = python(ANSWER, env=pod(FLASHINFER_WORKSPACE_BASE=None, HOME=tmp_path / "home"))
    assert result.stdout == "42\n"
    assert "FlashInfer cannot write to" in result.stderr


def test_a_recording_is_rebuilt_elsewhere_and_served(farm, pod, tmp_path):
    (outside := tmp_path / "first" / "src").mkdir(parents=True)
    (outside.parent / "shared.h").write_text("#define BASE 5\n")
    (outside / "config.inc").write_text('#include "../shared.h"\n')
    (outside / "notes.txt").write_text("not a source")
    workload = """
import pathlib, sys, tiny
source = pathlib.Path(sys.argv[1], "mine.cu")
source.write_text(tiny.SOURCE)
tiny.gen_bystander_module().is_aot  # only probed
print(tiny.answer(), tiny.gen_jit_spec("mine", [source]).build_and_load().answer())
"""
    parent = "import subprocess, sys; subprocess.run([sys.executable, '-c', *sys.argv[1:]])"
    recording = tmp_path / "recording"
    recorded = kernelpkg(
        *("record", "-o", recording, "--", sys.executable, "-c", parent, workload, outside),
        env=farm | {"KERNELPKG_CACHE": tmp_path / "recorder"},
    )
    assert "42 5" in recorded.stdout
    files = {str(path.relative_to(recording)) for path in recording.rglob("*") if path.is_file()}
    assert files == {
        "flashinfer~tiny/module.toml",
        "flashinfer~tiny/recorded.json",
        "flashinfer~mine/recorded.json",
        "flashinfer~tiny/generated/tiny/tiny.cu",
        "flashinfer~tiny/generated/tiny/config.inc",
        "flashinfer~mine/module.toml",
        "flashinfer~mine/outside/shared.h",
        "flashinfer~mine/outside/src/mine.cu",
        "flashinfer~mine/outside/src/config.inc",
    }
    assert not any(str(tmp_path) in (recording / file).read_text() for file in files)

    shutil.rmtree(tmp_path / "workspace")
    moved = outside.parent.rename(tmp_path / "second") / "src"
    kernelpkg("build", recording.rename(tmp_path / "sent"), env=farm)
    served = python(SEALED + workload, moved, env=pod(KERNELPKG_ON_MISS="error"))
    assert served.stdout == "42 5\n"


def test_the_journal_tells_served_from_compiled_and_from_not_covered(farm, tiny_cached, tmp_path):
    script = """
        import contextlib, tiny
        tiny.answer()
        tiny.generate("fresh", "#define BASE 1").build_and_load()
        with contextlib.suppress(RuntimeError):
            tiny.generate("broken", "#error no").build_and_load()
        with contextlib.suppress(ZeroDivisionError):  # FlashInfer gets as far as the factory
            tiny.generate("embedding", "", embedded_cubin_factory=lambda _: 1 / 0).build_and_load()
    """
    (folder := tmp_path / "journal").mkdir()
    result = python(script, env=journal.environment(folder, record=True) | farm)
    assert [event[:2] for event in journal.read(folder)] == [
        ("flashinfer/broken", "failed"),
        ("flashinfer/embedding", "not covered"),
        ("flashinfer/fresh", "compiled"),
        ("flashinfer/tiny", "served"),
    ]
    assert "FlashInfer compiles it by itself" in result.stderr
    assert "flashinfer/embedding" not in journal.recorded_modules(folder)
