"""Builds that fail, race, are killed, or run out of memory or disk."""

import os
import re
import signal
from pathlib import Path

import pytest

from build_farm.build import build_for_hosts
from build_farm.compile.failure import diagnose
from kernelpkg.cache.layers import Cache
from kernelpkg.errors import BuildError
from kernelpkg.host.probe import find_host
from kernelpkg.settings import load_settings
from kernelpkg.sources.local import load_sources
from tests.farm.kit import KERNEL, build, build_one, quick_module, slices, write
from tests.support import processes
from tests.support.mounts import KERNELPKG, with_own_mounts
from tests.support.program import eventually, finish, kernelpkg, start


def build_here(*folders, retry_failed=False):
    settings = load_settings()
    wants = [(load_sources(folder / "module.toml"), find_host(settings)) for folder in folders]
    return build_for_hosts(wants, Cache(settings), settings, retry_failed=retry_failed)


def log_of(message):
    return Path(re.search(r"log: (.*)", message)[1]).read_text()


def test_each_failure_has_its_own_message_and_stops_no_other_cell(tmp_path, toolkit):
    sources = {
        "fine": KERNEL.replace("VALUE", "1"),
        "syntax": '#warning "out of memory"\n' + KERNEL,
        "header": "#include <nowhere.h>\n",
        "hungry": KERNEL.replace("VALUE", "2"),
    }
    for name, text in sources.items():
        quick_module(
            tmp_path / "all" / name, {f"{name}.cu": text}, name=name, sources=[f"{name}.cu"]
        )
    toolkit.before_ptxas('case "$*" in *hungry*) kill -9 $$; esac')
    cells = {cell["name"]: cell for cell in build(tmp_path / "all", code=1)}
    assert cells.pop("fine")["state"] == "built"
    first_error = f'{tmp_path}/all/syntax/syntax.cu(2): error: identifier "VALUE" is undefined'
    assert first_error in cells["syntax"]["error"]
    assert first_error in log_of(cells["syntax"]["error"])
    assert "needs the header nowhere.h" in cells["header"]["error"]
    assert "ran out of memory" in cells["hungry"]["error"]
    assert "ptxas" in log_of(cells["hungry"]["error"])


@pytest.mark.parametrize(
    ("status", "output", "kind"),
    [
        (1, "g++: fatal error: Killed signal terminated program cc1plus\n", "memory"),
        (1, "cc1plus: out of memory allocating 65536 bytes\n", "memory"),
        (134, "terminate called after throwing an instance of 'std::bad_alloc'\n", "memory"),
        (1, "a.cu:9:1: fatal error: error writing to /tmp/a.s: No space left on device\n", "disk"),
        (1, 'a.cu(3): error: expected a ";"\n    puts("out of memory")\n', "error"),
        (1, "a.cu:1:2: error: #error Killed\n", "error"),
        (255, "ptxas error   : Entry function 'k' uses too much shared data\n", "error"),
        (1, "nvcc fatal   : Unknown option '-x1'\n", "error"),
        (1, "/usr/bin/ld: cannot find -lcublasLt: No such file or directory\n", "library"),
        (139, "Segmentation fault\n", "crash"),
        (143, "", "crash"),
    ],
)
def test_kinds_of_failure(status, output, kind):
    assert diagnose(status, output).kind == kind


def test_a_compile_error_is_remembered_until_an_input_changes(tmp_path, toolkit):
    runs = tmp_path / "runs"
    toolkit.program("bin/nvcc", f'echo >>{runs}; exec {toolkit.original}/bin/nvcc "$@"')
    folder = quick_module(
        tmp_path / "m", {"k.cu": '#include "v.h"\n' + KERNEL}, include_dirs=["inc"]
    )

    def runs_a_compiler(said, **options):
        runs.write_text("")
        (error,) = build_here(folder, **options)
        assert isinstance(error, BuildError) and said in error.message
        return bool(runs.read_text())

    assert runs_a_compiler("needs the header v.h")
    assert not runs_a_compiler("needs the header v.h")
    assert runs_a_compiler("needs the header v.h", retry_failed=True)
    write(folder, {"inc/v.h": "#define VALUE oops\n"})
    assert runs_a_compiler('"oops" is undefined')
    assert not runs_a_compiler('"oops" is undefined')
    write(folder, {"inc/v.h": "#define VALUE 1\n"})
    assert build_here(folder)[0].bundle.name == "m"


def test_a_memory_failure_is_not_remembered(quick_scale, toolkit):
    toolkit.before_ptxas("kill -9 $$")
    assert "ran out of memory" in build_here(quick_scale)[0].message
    toolkit.before_ptxas("")
    assert build_here(quick_scale)[0].bundle.name == "scale"


def test_a_unit_killed_beside_another_is_tried_again_alone(quick_scale, toolkit, tmp_path):
    toolkit.before_ptxas(f'case "$*" in *sm_90*) mkdir {tmp_path}/once && kill -9 $$; esac')
    result = kernelpkg("build", quick_scale, "--jobs=2", "--trace", tmp_path / "trace")
    assert "trying again with fewer jobs beside it" in result.stderr
    *others, retry = slices(tmp_path / "trace", "compile")
    assert sorted(event["args"]["result"] for event in others) == ["memory", "ok"]
    assert retry["args"]["result"] == "ok"
    assert all(event["ts"] + event["dur"] <= retry["ts"] for event in others)


def test_sixteen_callers_and_three_commands_compile_once(scale, toolkit):
    script = "import kernelpkg, sys; assert kernelpkg.get(sys.argv[1]).wait(300)"
    racers = [start("-c", script, scale) for _ in range(16)]
    racers += [start("-m", "kernelpkg", "build", scale, "--arch=9.0") for _ in range(3)]
    for racer in racers:
        finish(racer)
    assert toolkit.compiles == 1


@pytest.mark.skipif(not Path("/proc/self/autogroup").exists(), reason="needs autogroups")
def test_a_background_compiler_is_in_a_session_of_low_priority(quick_scale, toolkit, tmp_path):
    toolkit.before_ptxas(f"(nice; cat /proc/self/autogroup) >{tmp_path}/priority")
    finish(
        start(
            "-c", "import kernelpkg, sys; assert kernelpkg.get(sys.argv[1]).wait(300)", quick_scale
        )
    )
    of_process, *_, of_session = (tmp_path / "priority").read_text().split()
    assert int(of_session) == int(of_process) == min(os.nice(0) + 10, 19)


def test_eight_ranks_try_a_failing_build_once(scale, toolkit):
    toolkit.before_ptxas("echo 'ptxas error   : too much shared data'; exit 255")
    script = "import kernelpkg, sys\ntry: kernelpkg.get(sys.argv[1]).wait(300)\n"
    script += "except Exception as error: print(error)"
    for wave in (7, 1):
        for rank in [start("-c", script, scale) for _ in range(wave)]:
            assert "too much shared data" in finish(rank).stdout
    assert toolkit.compiles == 1


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_build_leaves_no_compiler_and_resumes(tmp_path, toolkit, cache, ending):
    files = {"k.cu": KERNEL.replace("VALUE", "1"), "other.cu": "__device__ int other;\n"}
    folder = quick_module(tmp_path / "m", files, sources=list(files))
    toolkit.before_ptxas('case "$*" in *other*) sleep 600 & sleep 600; esac')
    builder = start("-m", "kernelpkg", "build", folder, "--jobs=2")
    eventually(lambda: toolkit.compiles == 2 and list(cache.glob("units/*.code")))
    builder.send_signal(ending)
    assert finish(builder, code=None, timeout=60).returncode
    eventually(lambda: not processes.mentioning(tmp_path), timeout=20)
    assert not (cache / "bundles").exists()
    toolkit.before_ptxas("")
    assert build_one(folder)["compiled"] == 1
    assert not list((cache / "tmp").iterdir())


def test_with_many_jobs_worker_processes_preprocess_and_die_with_the_builder(tmp_path, toolkit):
    files = {f"{n}.cu": f"__device__ int n{n};" for n in range(5)} | {"k.cu": KERNEL}
    folder = quick_module(tmp_path / "m", files, sources=list(files), flags=["-DVALUE=1"])
    nvcc = f'exec {toolkit.original}/bin/nvcc "$@"'
    toolkit.program("bin/nvcc", f'case "$*" in *--keep*) sleep 600; esac; {nvcc}')
    builder = start("-m", "kernelpkg", "build", folder, "--jobs=6")
    eventually(lambda: list(processes.mentioning(tmp_path).values()).count("sleep 600 ") == 6)
    builder.kill()
    builder.communicate(timeout=60)  # the workers hold these pipes too
    eventually(lambda: not processes.mentioning(tmp_path), timeout=20)
    toolkit.program("bin/nvcc", nvcc)
    assert build_one(folder, "--jobs=6")["compiled"] == 6


@pytest.mark.parametrize("size", ["64k", "1200k"])
def test_a_full_disk_is_named_and_leaves_no_scratch(scale, tmp_path, size):
    (disk := tmp_path / "disk").mkdir()
    result = with_own_mounts(
        f"mount -t tmpfs -o size={size} none {disk}; ! {KERNELPKG} build {scale} --arch 9.0; "
        f"find {disk}/tmp {disk}/failures -mindepth 1 || true",
        env={"KERNELPKG_CACHE": disk},
    )
    assert "no space is left" in result.stderr
    assert str(disk) not in result.stdout.replace(f"left for {disk}", "")
