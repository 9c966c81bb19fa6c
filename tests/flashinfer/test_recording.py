"""Real FlashInfer under `record` and `run`."""

import hashlib
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.flashinfer.installs import APP, CURRENT, HEADER, copy_of, rewrite, using
from tests.support.program import environment, finish, kernelpkg, python, start
from tests.support.server import serving

TINY = "--", sys.executable, "-c", "import tiny; print(tiny.answer())"


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(*arguments, **options):
    result = kernelpkg("run", "--json", *arguments, **options)
    return json.loads(result.stdout), result.stderr


@pytest.mark.slow
def test_each_default_module_is_recorded_as_the_hook_later_asks_for_it(farm, pod):
    script = APP / "defaults.py"
    kernelpkg("record", "-o", "recorded", "--", sys.executable, script, "record", env=farm)
    result = json.loads(finish(start(script, "compare", env=pod())).stdout)
    assert result["lost"] == [] and result["asked"] > 640


@pytest.mark.slow
def test_a_module_with_no_files_of_its_own_is_served_from_its_recording(farm, pod):
    Path("site-packages/engine").mkdir(parents=True)
    Path("site-packages/engine/__init__.py").touch()
    Path("site-packages/engine/k.cu").write_text("__global__ void fill(int* out) { *out = 1; }\n")
    script = """
import pathlib, sys
sys.path.append("site-packages")
import engine, flashinfer.jit
flashinfer.jit.gen_jit_spec("k", [pathlib.Path(engine.__file__).with_name("k.cu")]).build_and_load()
"""
    command = "--", sys.executable, "-c", script
    farm["PYTHONPATH"] += f":{os.path.abspath('site-packages')}"
    kernelpkg("record", "-o", "recorded", *command, env=farm)
    kernelpkg("build", "recorded", "--publish", "registry", env=farm)
    env = pod(KERNELPKG_CACHE="pod", PYTHONPATH=farm["PYTHONPATH"])
    report, _ = run("recorded", "--registry", "registry", *command, env=env)
    assert [(event["name"], event["outcome"]) for event in report["modules"]] == [
        ("flashinfer/k", "served")
    ]
    assert report["warm"]


def test_a_recordings_label_is_not_given_to_other_headers(farm, tiny_cached, tmp_path):
    kernelpkg("record", "-o", "recorded", *TINY, env=farm)
    site = copy_of(CURRENT, tmp_path / "other")
    (site / "flashinfer_python-0.7.99.dist-info").mkdir()
    rewrite(site, HEADER, lambda text: text + "constexpr int added = 1;\n")
    other = using(site, tmp_path / "workspace")
    publish = "build", "recorded", "--publish", "registry", "--dry-run"
    refusal = kernelpkg(*publish, env=other, code=1).stderr
    assert "flashinfer 0.7.99" in refusal and f"{HEADER} differs" in refusal
    assert "0.7.99" in kernelpkg(*publish, *refusal.split()[-2:], env=other).stderr
    assert not kernelpkg(*publish, env=farm).stderr

    Path("recorded/flashinfer~tiny/recorded.json").unlink()  # as release 0.1.0 records
    manifest = Path("recorded/flashinfer~tiny/module.toml")
    manifest.write_text(
        manifest.read_text().replace("`.\n", f"`. Build it with FlashInfer {CURRENT}.\n", 1)
    )
    assert "0.7.99" in kernelpkg(*publish, env=other).stderr


@pytest.mark.slow
def test_a_cubin_that_is_fetched_is_recorded_and_is_not_fetched_again(farm, tmp_path):
    name, content = f"{'a' * 40}/fmha/decode.cubin", b"code"
    (served := tmp_path / "served" / name).parent.mkdir(parents=True)
    served.write_bytes(content)
    script = (
        "from flashinfer.jit.cubin_loader import get_artifact\n"
        f"assert get_artifact({name!r}, {hashlib.sha256(content).hexdigest()!r})"
    )
    command = "--", sys.executable, "-c", script
    with serving(tmp_path / "served") as server:
        env = farm | {"FLASHINFER_NO_DOWNLOAD": None, "FLASHINFER_CUBINS_REPOSITORY": server.url}
        (work,) = run(*command, env=env)[0]["work"]
        assert (work["verb"], work["what"]) == ("fetched", "decode.cubin")
        kernelpkg("record", "-o", "recorded", *command, env=env)  # which only loads it
        elsewhere = env | {"FLASHINFER_WORKSPACE_BASE": tmp_path / "pod"}
        assert run("recorded", *command, env=elsewhere)[0]["warm"]
    assert server.count("decode.cubin") == 1


@pytest.mark.slow
def test_the_hint_for_a_missed_module_gets_it(farm, tiny_registry):
    Path("app.py").write_text(
        "import kernelpkg, tiny\n"
        "try: print(tiny.answer())\n"
        "except kernelpkg.KernelpkgError as error: print(error.hint)"
    )
    strict = farm | {"KERNELPKG_FLASHINFER": "1", "KERNELPKG_ON_MISS": "error"}
    record, prewarm = finish(start("app.py", env=strict)).stdout.split("`")[1::2]
    strict |= {"KERNELPKG_REGISTRY": tiny_registry}
    strict |= {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    script = f"{record.replace('COMMAND', 'python app.py')}; export KERNELPKG_CACHE=another"
    script += f"; {prewarm} >&2; python app.py"
    assert subprocess.check_output(["sh", "-ec", script], env=environment(strict)) == b"42\n42\n"


@pytest.mark.slow
def test_flashinfers_own_build_is_left_to_it(farm, tmp_path):
    # It links with -lcuda and -lcudart, which a toolkit from pip cannot satisfy by those names.
    subprocess.run(["gcc", "-shared", "-xc", os.devnull, "-o", "libcuda.so"], check=True)
    runtime = Path(pytest.importorskip("nvidia").__path__[0], "cu13/lib/libcudart.so.13")
    Path("libcudart.so").symlink_to(runtime)
    site = copy_of(CURRENT, tmp_path / "site")
    env = using(site, tmp_path / "workspace") | {
        "FLASHINFER_CUDA_ARCH_LIST": "9.0a",
        "FLASHINFER_EXTRA_LDFLAGS": f"-L{tmp_path}",
        "LD_LIBRARY_PATH": f"{tmp_path}:{runtime.parent}",
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
    }
    report, printed = run(*TINY, env=env | {"KERNELPKG_FLASHINFER": "0"})
    assert "42\n" in printed and report["modules"] == []
    assert (report["work"][0]["tool"], report["work"][0]["what"]) == ("nvcc", "tiny.cu")
    assert report["work"][0]["caller"].startswith("flashinfer.jit")

    report, printed = run(*TINY, env=env)
    assert "42\n" in printed and report["warm"]

    rewrite(site, HEADER, lambda text: text + "#define PATCH 1\n")
    os.utime(site / "flashinfer" / HEADER, (0, 0))  # which ninja would not notice
    report, printed = run(*TINY, env=env)
    assert "43\n" in printed and report["work"] == []
    assert report["modules"][0]["outcome"] == "compiled" and report["modules"][0]["seconds"] > 0


def test_a_python_that_is_not_observed_imports_nothing_of_kernelpkgs(farm):
    script = "import sys; print(*(name for name in sys.modules if name.startswith('kernelpkg')))"
    assert python(script, env=farm).stdout == kernelpkg("run", *TINY[:-1], script).stdout == "\n"
