"""`build --vendor`: a package carries its module's bundles."""

import json
import os
import shutil
import subprocess
import sys
import zipfile

import pytest

from kernelpkg.sources.local import load_sources
from tests.support.bundles import entries, flip_bit, publish, snapshot, write_module
from tests.support.program import REPO, edit, finish, kernelpkg, python, report, start

SEALED_GET = """
import json, os, sys
def refuse(event, arguments):
    writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
    others = ("subprocess.", "os.posix_spawn", "os.fork", "os.mkdir", "socket.connect", "fcntl.")
    assert not (writes or event.startswith(others)), (event, arguments)
sys.dont_write_bytecode = True
sys.addaudithook(refuse)
import kernelpkg, mylib
print(json.dumps([str(kernelpkg.get(f"{mylib.__path__[0]}/{m}").path) for m in sys.argv[1:]]))
"""
PYPROJECT = """
[build-system]
requires = ["setuptools"]
build-backend = "setuptools.build_meta"
[project]
name = "mylib"
version = "1.0"
[tool.setuptools]
packages = ["mylib"]
[tool.setuptools.package-data]
mylib = ["**/*"]
"""
BARE = {"KERNELPKG_CACHE": None, "KERNELPKG_CONFIG": None, "HOME": None, "PATH": ""}


def vendored(module):
    return sorted(path.name.rpartition("-")[0] for path in (module / "module.bundles").iterdir())


def targets(*archs, like):
    cuda = like["cells"][0]["target"]["cuda"]
    return [f"sm_{arch}-cu{cuda}" for arch in archs]


def status(module, *flags, **options):
    return report("status", module, *flags, **options)["modules"][0]


@pytest.fixture
def data(tmp_path):
    """A vendored module that needed no compiler."""
    kernelpkg("build", module := write_module(tmp_path / "data"), "--vendor")
    return module


def test_an_installed_wheel_is_a_hit_with_nothing_and_builds_for_another_gpu(tmp_path, cache):
    package = tmp_path / "project" / "mylib"
    shutil.copytree(REPO / "examples" / "scale", package / "scale")
    (tables := package / "tables").mkdir()
    for file in (package / "__init__.py", tables / "table.py"):
        file.write_text("X = 1\n")
    (tables / "module.toml").write_text('name="t"\nversion="1"\nkind="files"\nsources=["."]\n')
    (package.parent / "pyproject.toml").write_text(PYPROJECT)
    subprocess.run([sys.executable, "-m", "compileall", "-q", tables, "-o", "1"], check=True)
    kernelpkg("build", package, "--vendor", "--arch", "9.0")
    assert entries(cache) == []

    pip = ("-m", "pip", "-q", "--disable-pip-version-check", "--no-cache-dir")
    offline = ("--no-index", "--no-deps", "--no-build-isolation")
    finish(start(*pip, "wheel", *offline, "-w", tmp_path, package.parent))
    (wheel,) = tmp_path.glob("*.whl")
    assert max(map(len, zipfile.ZipFile(wheel).namelist())) < 100
    site = tmp_path / "site packages"
    finish(start(*pip, "install", *offline, "--compile", "--target", site, wheel))
    shutil.rmtree(package.parent)
    assert list(site.glob("mylib/tables/__pycache__/*.pyc"))

    before = snapshot(site)
    hits = python(SEALED_GET, "scale/module.toml", "tables", env=BARE | {"PYTHONPATH": site})
    assert all(path.startswith(str(site)) for path in json.loads(hits.stdout)) and not hits.stderr
    script = "import kernelpkg, sys; (m := kernelpkg.get(sys.argv[1])).wait(); print(m.path)"
    other = python(script, site / "mylib" / "scale", env={"KERNELPKG_ARCH": "8.0"})
    assert other.stdout.startswith(str(cache)) and "sm_90 does not run on" in other.stderr
    kernelpkg("gc", "--max-size", "0")
    assert entries(cache) == [] and snapshot(site) == before


@pytest.mark.slow
def test_shards_add_up_and_an_edit_leaves_nothing_stale(scale, tmp_path):
    key = report("explain", scale)["modules"][0]["key"]
    other = shutil.copytree(scale, tmp_path / "other machine")
    built = report("build", scale, "--vendor", "--arch", "8.0,9.0", "--shard", "1/2")
    kernelpkg("build", other, "--vendor", "--arch", "8.0,9.0", "--shard", "2/2")
    shutil.copytree(other / "module.bundles", scale / "module.bundles", dirs_exist_ok=True)
    assert vendored(scale) == targets(80, 90, like=built)
    again = report("build", scale, "--vendor", "--arch", "9.0")
    assert again["cells"][0]["reason"] == "already vendored" and len(vendored(scale)) == 2
    (explained,) = report("explain", scale)["modules"]
    assert (explained["key"], explained["places"][0]["place"]) == (key, "vendored")

    edit(scale / "include" / "factor.cuh", "2.0f", "oops")
    assert "include/factor.cuh differs" in status(scale, code=1)["reason"]
    assert {row["state"] for row in report("verify", scale, code=1)["bundles"]} == {"stale"}
    kernelpkg("build", scale, "--vendor", "--arch", "9.0", code=1)
    edit(scale / "include" / "factor.cuh", "oops", "3.0f")
    assert "would remove" in kernelpkg("build", scale, "--vendor", "--dry-run").stderr
    assert len(vendored(scale)) == 2
    kernelpkg("build", scale, "--vendor", "--arch", "9.0")
    assert vendored(scale) == targets(90, like=built)
    assert status(scale)["origin"] == "vendored"


@pytest.mark.slow
def test_builds_into_one_folder_at_once(scale):
    archs = ("7.5", "8.0", "8.6", "9.0")
    for process in [start("-m", "kernelpkg", "build", scale, "--vendor", "--sm", a) for a in archs]:
        finish(process)
    assert len(vendored(scale)) == len(archs)


def test_damage_is_a_miss_that_vendoring_repairs(data):
    flip_bit(next(data.glob("module.bundles/*/a.bin")))
    assert "damaged: a.bin" in status(data, code=1)["reason"]
    assert "install its package again" in kernelpkg("verify", data, "--remove", code=1).stderr
    kernelpkg("build", data, "--vendor")
    assert [row["state"] for row in report("verify", data)["bundles"]] == ["whole"]


def test_it_serves_only_its_own_manifest(data, tmp_path):
    shutil.copy(data / "module.toml", data / "second.toml")
    edit(data / "module.toml", '"data"', '"renamed"')
    assert "is a bundle of data" in status(data, code=1)["reason"]
    kernelpkg("build", data / "second.toml", "--vendor")
    (notes := data / "module.bundles" / "notes.txt").write_text("mine")
    assert "removed" in kernelpkg("build", data, "--vendor").stderr
    assert notes.exists() and status(data / "second.toml")["origin"] == "vendored"
    assert status("data==1.0", code=1)["state"] == "missing"


def test_a_yank_hides_it_and_a_lock_file_pins_it(data, registry, tmp_path):
    lock = tmp_path / "kernelpkg.lock"
    assert report("download-kernels", data)["modules"][0]["origin"] == "vendored"
    (pin,) = report("lock", data, "-o", lock)["bundles"]
    assert report("prewarm", "--lock", lock)["modules"][0]["digest"] == pin["digest"]

    publish(data, registry)
    kernelpkg("yank", "data==1.0", "--registry", registry, "--reason", "hangs")
    assert "hangs" in kernelpkg("download-kernels", data, "--registry", registry, code=1).stderr
    assert "hangs" in status(data, code=1)["reason"]
    assert "hangs" in kernelpkg("lock", data, "-o", tmp_path / "new.lock", code=1).stderr
    assert status(data, "--lock", lock)["origin"] == "vendored"
    edit(lock, pin["digest"], "0" * 64)
    assert "not in the lock file" in status(data, "--lock", lock, code=1)["reason"]


def test_what_a_wheel_would_lose_is_named(tmp_path):
    module = write_module(tmp_path / "data", files={".hidden": b"x"})
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "elsewhere" / "a").touch()
    os.symlink(tmp_path / "elsewhere", module / "files" / "linked")
    warning = kernelpkg("build", module, "--vendor").stderr
    assert "files/.hidden is hidden" in warning and "files/linked/a is reached through" in warning


@pytest.mark.parametrize(
    ("words", "code", "message"),
    [
        ((), 2, "needs a MODULE"),
        (("topk", "--publish", "r"), 2, "cannot go with"),
        (("topk==1",), 1, "has no folder"),
    ],
)
def test_refusals(words, code, message):
    assert message in kernelpkg("build", "--vendor", *words, code=code).stderr


def test_a_package_that_lost_its_bundles_does_not_verify(data):
    shutil.rmtree(data / "module.bundles")
    assert "no vendored or cached bundle" in kernelpkg("verify", data, code=1).stderr


def test_a_users_folder_that_only_looks_vendored_is_content(tmp_path):
    write_module(tmp_path, files={"assets.toml": b"", "assets.bundles/a": b"a"})
    assert "assets.bundles/a" in load_sources(tmp_path / "module.toml").digests


def test_a_lock_file_is_mirrored_and_checked_whole(data, registry, tmp_path):
    publish(write_module(tmp_path / "old", version="0.9", files={"old": b"x"}), registry)
    lock, mirror = tmp_path / "lock", tmp_path / "mirror"
    kernelpkg("lock", data, "data==0.9", "--registry", registry, "-o", lock)
    copied = kernelpkg("mirror", "--lock", lock, "--registry", registry, "--to", mirror)
    assert "data is not copied whole" in copied.stderr
    modules = report("download-kernels", "--lock", lock, "--registry", mirror)["modules"]
    assert {m["version"]: m["origin"] for m in modules} == {"0.9": "registry", "1.0": "vendored"}
