"""`record` sees `kernelpkg.get()`, so a recording holds an application's libraries too."""

import json
import shutil
import sys
from pathlib import Path

import pytest

from kernelpkg import get
from kernelpkg.errors import InputError
from kernelpkg.model.identity import Inputs
from kernelpkg.sources import recorded
from kernelpkg.sources.local import load_sources
from tests.support.bundles import publish, write_module
from tests.support.program import REPO, edit, eventually, finish, kernelpkg, report, start
from tests.support.server import ALWAYS, serving, stall

ASK = "import kernelpkg, mylib; print(kernelpkg.get(f'{mylib.__path__[0]}/module').state)"


@pytest.fixture
def package(tmp_path, monkeypatch):
    (package := tmp_path / "site" / "mylib").mkdir(parents=True)
    (package / "__init__.py").touch()
    monkeypatch.setenv("PYTHONPATH", str(package.parent))
    monkeypatch.chdir(tmp_path)
    return package


def with_scale(package):
    """Add a module whose header is above its own folder."""
    module = shutil.copytree(REPO / "examples" / "scale", package / "module")
    (module / "include").rename(package / "include")
    edit(module / "module.toml", '"include"', '"../include"')
    (module / "unread.txt").write_text("not an input")
    return module


def wrapped(*words, script=ASK, **options):
    result = kernelpkg(*words, "--json", "--", sys.executable, "-c", script, **options)
    return json.loads(result.stdout) | {"stderr": result.stderr}


def pod(tmp_path, name="pod"):
    """Another home, another cache, and the package at another path."""
    site = shutil.copytree(tmp_path / "site", tmp_path / name / "site")
    return {"HOME": site.parent, "KERNELPKG_CACHE": site.parent / "cache", "PYTHONPATH": site}


def outcomes(result):
    return [(module["name"], module["outcome"]) for module in result["modules"]]


def test_a_recording_is_built_and_run_elsewhere(package, registry, tmp_path):
    key = load_sources(with_scale(package) / "module.toml").key
    recording = wrapped("record", "-o", "recorded")  # the program ends before its module is built
    assert "pending" in recording["stderr"] and "record again" in recording["stderr"]
    (manifest,) = map(Path, recording["manifests"])
    assert load_sources(manifest).key == key and not list(tmp_path.glob("recorded/**/unread.txt"))
    assert wrapped("record", "-o", "recorded")["manifests"] == [str(manifest)]

    elsewhere = pod(tmp_path)
    shutil.rmtree(package.parent)
    (cell,) = report("build", "recorded", "--publish", registry)["cells"]
    assert cell["target"]["arch"] == "sm_90"
    result = wrapped("run", "recorded", "--registry", registry, "--require-warm", env=elsewhere)
    assert outcomes(result) == [("scale", "served")] and not result["unused"]

    edit(elsewhere["PYTHONPATH"] / "mylib" / "include" / "factor.cuh", "2.0f", "3.0f")
    strict = elsewhere | {"KERNELPKG_ON_MISS": "error"}
    patched = wrapped("run", "recorded", env=strict, script=f"try: {ASK}\nexcept Exception: pass")
    assert outcomes(patched) == [("scale", "missed")] and not patched["warm"]


@pytest.mark.slow
def test_the_first_pod_pushes_a_librarys_module(package, registry, tmp_path):
    with_scale(package)
    first = wrapped("run", "chat", "--registry", registry, "--push")
    assert not first["warm"] and first["push"] == {"version": "1", "error": None}
    second = wrapped("run", "chat", "--registry", registry, "--require-warm", env=pod(tmp_path))
    assert outcomes(second) == [("scale", "served")]


@pytest.mark.parametrize("how", [pytest.param("vendored", marks=pytest.mark.slow), "own registry"])
def test_an_app_never_publishes_what_a_library_supplied(how, package, registry, tmp_path):
    module = write_module(package / "module")
    with serving(tmp_path / "theirs") as server:
        if how == "vendored":
            kernelpkg("build", module, "--vendor")
        else:
            public = report("keygen", "key")["public_key"]
            write_module(module, extra=f'registry = "{server.url}"\npublic_key = "{public}"\n')
            publish(module, server.root, keys=["key"])
        assert wrapped("record", "--name", "chat", "--publish", registry)["version"] == "1"
        assert [path.name for path in registry.glob("index/*")] == ["chat.json"]
        where = ("--registry", registry)
        result = wrapped("run", "chat", *where, "--require-warm", env=pod(tmp_path))
        assert outcomes(result) == [("data", "served")] and not result["unused"]

        kernelpkg("lock", "chat", *where, "-o", "lock")
        locked = pod(tmp_path, "locked") | {"KERNELPKG_LOCK": tmp_path / "lock"}
        kernelpkg("download-kernels", *where, env=locked)
    assert wrapped("run", "--require-warm", env=locked | {"KERNELPKG_ON_MISS": "error"})["warm"]


@pytest.mark.slow
def test_files_that_are_gone_by_the_end(package):
    script = """
import kernelpkg, shutil
kernelpkg.switch("temporary", fast=print, fallback=print)
shutil.rmtree("temporary")
"""
    key = load_sources(write_module("temporary") / "module.toml").key
    result = wrapped("record", "-o", "out", script=script)
    assert [load_sources(Path(path)).key for path in result["manifests"]] == [key]
    assert "never ready" not in result["stderr"]


BY_LABEL = "import kernelpkg; kernelpkg.get('team/data==1.0')"


@pytest.fixture
def labelled(package, registry):
    """The flag of a registry that has team/data==1.0."""
    publish(write_module("data", name="team/data"), registry)
    return "--registry", registry


def test_an_app_holds_a_module_that_was_asked_for_by_label(labelled, tmp_path):
    first = wrapped("run", "chat", *labelled, "--push", script=BY_LABEL)
    assert not first["warm"] and first["push"] == {"version": "1", "error": None}
    second = wrapped("run", "chat", *labelled, script=BY_LABEL, env=pod(tmp_path))
    assert second["warm"] and outcomes(second) == [("team/data", "served")]
    assert not second["unused"]


def test_get_refuses_a_recording_that_holds_only_a_label(labelled):
    wrapped("record", "-o", "out", script=BY_LABEL, env={"KERNELPKG_REGISTRY": labelled[1]})
    with pytest.raises(InputError, match="out names only published versions"):
        get("./out")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["chat", "./out"])
def test_every_command_takes_a_recorded_label(name, labelled, registry, tmp_path):
    script = f"{BY_LABEL}; kernelpkg.get('team/data==9'); kernelpkg.get('./data')"
    words = "record", "-o", "out", "--name", "chat", "--publish", registry
    for _ in range(2):
        recording = wrapped(*words, script=script, env={"KERNELPKG_REGISTRY": registry})
        assert "lacks team/data==9, which was never ready" in recording["stderr"]
        assert len(recording["manifests"]) == 2 and recording["version"] == "1"
    for modules in ["out"], recording["manifests"]:
        assert len(report("build", *modules, "--publish", registry)["cells"]) == 1
    assert wrapped("run", name, *labelled, script=BY_LABEL, env=pod(tmp_path))["warm"]

    publish(write_module("new", name="team/data", version="2", files={"a": b"2"}), registry)
    kernelpkg("prune", *labelled, "--keep-versions", "1")
    kernelpkg("mirror", name, *labelled, "--to", "copy")
    kernelpkg("lock", name, "--registry", "copy", "-o", "lock")
    for how, modules in (pod(tmp_path, "a"), [name]), (pod(tmp_path, "b"), ["--lock", "lock"]):
        kernelpkg("download-kernels", *modules, "--registry", "copy", env=how)
        strict = how | {"KERNELPKG_ON_MISS": "error"}
        assert wrapped("run", *modules, script=BY_LABEL, env=strict)["warm"]


@pytest.mark.slow
def test_a_label_of_another_registry_is_not_copied(labelled, registry, tmp_path):
    (ours := tmp_path / "ours").mkdir()
    both = "--registry", ours, *labelled
    first = wrapped("run", "chat", *both, "--push", script=BY_LABEL)
    assert "kernelpkg mirror team/data==1.0" in first["stderr"]
    assert [path.name for path in ours.glob("index/*")] == ["chat.json"]
    assert wrapped("run", "chat", *both, script=BY_LABEL, env=pod(tmp_path))["warm"]
    kernelpkg("yank", "team/data==1.0", *labelled, "--reason", "wrong")
    late = wrapped("run", "chat", *both, script=BY_LABEL, env=pod(tmp_path, "late"))
    assert not late["warm"] and "wrong" in late["unused"]["team/data"]


@pytest.mark.slow
def test_patches_and_absolute_folders_keep_their_key(package, tmp_path):
    module = with_scale(package)
    edit(module / "module.toml", '"../include"]', f'"{package}/include"]\npatches = ["a.patch"]')
    (module / "a.patch").write_text("--- /dev/null\n+++ b/new.cuh\n@@ -0,0 +1 @@\n+// new\n")
    for _ in range(2):
        (manifest,) = wrapped("record", "-o", "recorded")["manifests"]
    assert load_sources(Path(manifest)).key == load_sources(module / "module.toml").key
    edit(Path(manifest), '"a.patch",', '"a.patch", "mine.patch",')
    assert "in the way" in wrapped("record", "-o", "recorded", code=1)["errors"][0]


@pytest.mark.slow
def test_a_built_in_module(registry, tmp_path):
    script = "import kernelpkg; kernelpkg.get('sparse_metadata')"
    wrapped("record", "--name", "chat", "--publish", registry, script=script)
    fresh = {"KERNELPKG_CACHE": tmp_path / "fresh"}
    result = wrapped("run", "chat", "--registry", registry, script=script, env=fresh)
    assert result["warm"] and outcomes(result) == [("sparse_metadata", "served")]


def test_get_copies_no_large_module(package):
    module = write_module(package / "module", files={"large": bytes(5 << 20)})
    kernelpkg("build", module)
    script = f"""{ASK}
import os, pathlib
assert not list(pathlib.Path(os.environ["KERNELPKG_JOURNAL"]).rglob("large"))
"""
    (manifest,) = wrapped("record", "-o", "out", script=script)["manifests"]
    assert load_sources(Path(manifest)).key == load_sources(module / "module.toml").key
    gone = wrapped("record", "-o", "new", script=f"{ASK}; open('{module}/files/large', 'w')")
    assert not gone["manifests"] and "lacks data, whose files changed" in gone["stderr"]


@pytest.mark.slow
def test_a_module_that_the_command_did_without_is_no_error(package, registry):
    edit(with_scale(package) / "scale.cu", "#include", "#error for another GPU\n#include")
    result = wrapped("record", "--name", "chat", "--publish", registry)
    assert result["ok"] and result["version"] == "1" and "was never ready" in result["stderr"]


@pytest.fixture
def stalled(package, tmp_path):
    """The server of a library's registry, which never sends the bundle that it lists."""
    public = report("keygen", "key")["public_key"]
    with serving(tmp_path / "theirs") as server:
        extra = f'registry = "{server.url}"\npublic_key = "{public}"\n'
        publish(write_module(package / "module", extra=extra), server.root, keys=["key"])
        server.inject(stall, "blobs/", ALWAYS)
        yield server


@pytest.mark.slow
@pytest.mark.parametrize("words", ["record -o out", "run chat --registry out --push"])
def test_the_caches_are_saved_before_the_wait_for_a_module(words, stalled, tmp_path):
    script = f"""{ASK}
import os, pathlib
(entry := pathlib.Path(os.environ["TRITON_CACHE_DIR"], "KEY")).mkdir(parents=True)
(entry / "add.cubin").write_text("compiled")
"""
    (out := tmp_path / "out").mkdir()
    env = {"TRITON_CACHE_DIR": tmp_path / "triton"}
    process = start("-m", "kernelpkg", *words.split(), "--", sys.executable, "-c", script, env=env)
    eventually(lambda: [*out.glob("caches~triton"), *out.glob("index/chat.json")], timeout=20)
    assert process.poll() is None
    process.terminate()
    assert "waiting for data" in finish(process).stderr


@pytest.mark.slow
@pytest.mark.parametrize("setting", ["OFFLINE=1", "ON_MISS=error"])
def test_the_commands_own_settings_hold_after_it_ends(setting, stalled):
    command = "env", f"KERNELPKG_{setting}", sys.executable, "-c", f"try: {ASK}\nexcept: pass"
    kernelpkg("record", "-o", "out", "--", *command)
    assert stalled.requests == [] and Path("out/data/module.toml").is_file()


@pytest.fixture
def dependent(package):
    """A module whose header is in another package, `deplib`."""
    module = with_scale(package)
    (package / "include").rename(package.parent / "deplib")
    edit(module / "module.toml", '"../include"', '"${deplib}"')
    return module


@pytest.mark.slow
@pytest.mark.parametrize("how", ["built", "vendored", "same source"])
def test_an_app_serves_pods_before_and_after_an_upgrade(how, dependent, registry, tmp_path):
    where = "--registry", registry
    if how == "vendored":
        kernelpkg("build", dependent, "--vendor", "--arch", "9.0")
    wrapped("record", "--name", "chat", "--publish", registry)
    before = pod(tmp_path, "before")
    edit(tmp_path / "site" / "deplib" / "factor.cuh", "2.0f", "3.0f")
    if how != "same source":
        edit(dependent / "scale.cu", "#include", "// new\n#include")
    assert wrapped("run", "chat", *where, "--push")["push"]["version"] == "2"

    for env in before, pod(tmp_path, "after"):
        kernelpkg("download-kernels", "chat", *where, env=env)
        kernelpkg("status", "chat", env=env)
        kernelpkg("lock", "chat", *where, "-o", "lock", env=env)
        for lock in (), ("--lock", "lock"):
            result = wrapped("run", "chat", *lock, env=env | {"KERNELPKG_ON_MISS": "error"})
            assert result["warm"] and not result["unused"]


def test_another_release_of_a_linked_package_is_another_package(package):
    manifest = write_module("data") / "module.toml"
    sources = load_sources(manifest)
    for release, expected in (pytest.__version__, False), ("0.1", True):
        notes = recorded.encode_inputs(
            sources.manifest, Inputs({}, ()), {"package:pytest": release}
        )
        manifest.with_name(recorded.FILE_NAME).write_bytes(notes)
        assert recorded.is_for_other_packages(manifest) is expected


@pytest.mark.slow
def test_an_app_is_mirrored_without_its_libraries_packages(dependent, registry):
    kernelpkg("build", dependent, "--vendor", "--arch", "9.0")
    wrapped("record", "--name", "chat", "--publish", registry)
    bare, where = {"PYTHONPATH": ""}, ("--registry", registry)
    for words in ("mirror", "chat", "--to", "copy"), ("diff", "chat", "chat==1"):
        assert "scale of chat is left out" in kernelpkg(*words, *where, env=bare).stderr
    refused = kernelpkg("lock", "chat", *where, "-o", "lock", env=bare, code=1)
    assert "where the APP runs" in refused.stderr
    assert wrapped("run", "chat", "--registry", "./copy")["warm"]
