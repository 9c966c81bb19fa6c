"""Never the wrong binary, and never a needless compile."""

import os
import shutil

import pytest

import kernelpkg
from tests.support.program import REPO, edit, python, report
from tests.support.program import kernelpkg as run


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """One build, from a folder that then goes away."""
    top = tmp_path_factory.mktemp("built")
    source = shutil.copytree(REPO / "examples" / "scale", top / "source")
    run("build", source, "--arch", "9.0", env={"KERNELPKG_CACHE": top / "cache"})
    shutil.rmtree(source)
    return top / "cache"


@pytest.fixture(autouse=True)
def moved_cache(built, cache, monkeypatch):
    shutil.copytree(built, cache)
    monkeypatch.setenv("KERNELPKG_ON_MISS", "error")


def miss(module):
    with pytest.raises(kernelpkg.KernelpkgError) as raised:
        kernelpkg.get(module)
    return str(raised.value)


def test_a_moved_touched_linked_or_relabelled_module_hits(scale, tmp_path):
    path = kernelpkg.get(scale).path
    for file in scale.rglob("*"):
        os.utime(file, (1, 1))
    edit(scale / "module.toml", '"1.0.0"', '"2.0"  # and a comment')
    edit(scale / "module.toml", '"sm_80", ', "")
    edit(scale / "module.toml", '"include"', f'"{scale}/include"')
    (scale / "include" / "unrelated.cuh").write_text("#error never read")
    (tmp_path / "link").symlink_to(scale)
    assert kernelpkg.get(tmp_path / "link" / "module.toml").path == path


def test_a_header_edited_and_given_its_old_time_misses_in_the_same_process(scale, monkeypatch):
    monkeypatch.setattr("kernelpkg.sources.hashing._SETTLED_NS", 0)  # as if it were long there
    header = scale / "include" / "factor.cuh"
    before = header.stat()
    assert kernelpkg.get(scale).ready
    edit(header, "2.0f", "3.0f")
    os.utime(header, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert "include/factor.cuh differs" in miss(scale)


@pytest.mark.parametrize("shadow", ["factor.cuh", "include/cuda_runtime.h", "include/stddef.h"])
def test_a_header_that_would_shadow_another_misses(scale, shadow):
    (scale / shadow).write_text("constexpr float kFactor = 9.0f;")
    assert f"{shadow} is new, and would be included" in miss(scale)


@pytest.mark.parametrize(
    ("file", "old", "new", "said"),
    [
        (
            "module.toml",
            "OFFSET=0",
            "OFFSET=1",
            "flags differ: -DOFFSET=0 removed, -DOFFSET=1 added",
        ),
        ("module.toml", "n: i32", "n: u32", "kernels: scale differs"),
        ("scale.cu", "+ OFFSET;", "- OFFSET;", "scale.cu differs"),
    ],
)
def test_a_changed_recipe_misses_and_says_which(scale, file, old, new, said):
    edit(scale / file, old, new)
    assert said in miss(scale)
    assert said in run("status", scale, code=1).stderr
    assert said in run("explain", scale).stdout


def test_a_patched_header_gets_its_own_bundle_beside_the_old(scale, registry):
    old = kernelpkg.get(scale).path
    run("build", scale, "--publish", registry)
    edit(scale / "include" / "factor.cuh", "2.0f", "3.0f")

    places = report("explain", scale, "--registry", registry)["modules"][0]["places"]
    assert [place["candidates"][0]["reason"] for place in places] == [
        "include/factor.cuh differs"
    ] * 2
    run("download-kernels", scale, "--registry", registry, code=1)
    assert report("prewarm", scale, "--registry", registry)["modules"][0]["origin"] == "build"
    assert kernelpkg.get(scale).path != old

    edit(scale / "include" / "factor.cuh", "3.0f", "2.0f")
    assert kernelpkg.get(scale).path == old


def test_a_local_build_does_not_answer_for_a_label():
    assert "not in the cache" in miss("scale==1.0.0")


def test_each_device_is_resolved_for_itself(scale, monkeypatch):
    monkeypatch.setenv("KERNELPKG_ARCH", "9.0 8.6")
    assert kernelpkg.get(scale, device="cuda:0").ready
    with pytest.raises(kernelpkg.KernelpkgError, match=r"sm_90 does not run on a 8\.6 GPU"):
        kernelpkg.get(scale, device=1)
    rows = report("status", scale, code=1)["modules"]
    assert [(row["host"], row["state"]) for row in rows] == [
        ("sm_90", "ready"),
        ("sm_86", "missing"),
    ]


def test_a_hit_needs_nothing(scale, cache):
    script = """
        import os, sys
        events = []
        def audit(event, arguments):
            is_write = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
            if is_write or event.startswith(("socket", "subprocess", "fcntl", "os.mk", "os.re")):
                events.append((event, arguments))
        sys.addaudithook(audit)
        import kernelpkg
        assert kernelpkg.get(sys.argv[1]).ready
        assert not events, events
        heavy = {"torch", "requests", "click", "filelock", "zstandard", "build_farm", "logging"}
        heavy |= {"tempfile", "weakref", "dataclasses", "inspect", "threading"}
        assert not heavy & sys.modules.keys(), heavy & sys.modules.keys()
    """
    env = {"PATH": "", "HOME": None, "KERNELPKG_CONFIG": None, "PYTHONDONTWRITEBYTECODE": "1"}
    layers = {"KERNELPKG_PATH": f"/nowhere:{cache}", "KERNELPKG_CACHE": None}
    assert python(script, scale, env=env | layers).stderr == ""
