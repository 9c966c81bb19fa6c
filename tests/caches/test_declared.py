"""Anyone's cache, with no change to kernelpkg."""

import os
from pathlib import Path

import pytest

from tests.caches.kit import install, manifest, new_pod, record, run, tool
from tests.support.bundles import snapshot
from tests.support.program import kernelpkg, python

KERNEL = "ACME_CACHE:acme/add/add.cubin"


@pytest.fixture
def declare(monkeypatch):
    monkeypatch.setenv("KERNELPKG_CONFIG", os.path.abspath("kernelpkg.toml"))
    return Path("kernelpkg.toml").write_text


@pytest.mark.parametrize(
    "place", ['variable = "ACME_CACHE"', 'folder = "~"', 'variable = "ACME_CACHE"\nfolder = "~/a"']
)
def test_a_declared_cache_is_recorded_bound_and_seeded(declare, place):
    declare(f'[caches.acme]\n{place}\nbound_to = "package:acme"\nfiles = ["*.cubin"]')
    env = install("acme", "1.0")
    record(KERNEL, "ACME_CACHE:acme/add/log.txt", env=env)
    assert manifest("acme")["requires"] == {"capability": "9.0", "package:acme": "1.0"}
    assert list(snapshot(Path("recorded/caches~acme/files"))) == ["acme/add/add.cubin"]
    pod = new_pod("pod") | {"KERNELPKG_CACHE": "not in the home"}
    report, printed = run("recorded", *tool(KERNEL), env=env | pod)
    assert report["warm"] and "recorded\n" in printed
    report, _ = run("recorded", *tool(KERNEL), env=new_pod("bare"))
    assert not report["warm"] and "needs package:acme 1.0" in report["unused"]["caches/acme"]


def test_a_cache_that_cannot_be_emptied_is_said_to_be_incomplete(declare):
    declare('[caches.acme]\nfolder = "~/acme"')
    assert "lacks what was in" not in record(KERNEL).stderr
    assert "lacks what was in" in record(KERNEL).stderr


def test_a_package_declares_one_and_a_broken_package_stops_nothing():
    env = install("acme", "1.0")
    Path("site/acme-1.0.dist-info/METADATA").write_text("Name: acme\nVersion: 1.0\n")
    Path("site/acme-1.0.dist-info/entry_points.txt").write_text(
        "[kernelpkg.caches]\nacme = acme_cache:CACHE\nbroken = absent:CACHE\n"
    )
    Path("site/acme_cache.py").write_text("CACHE = {'variable': 'ACME_CACHE', 'tuning': True}")
    assert record(KERNEL, env=env).stderr.count("the cache broken of absent:CACHE is not used") == 1
    assert manifest("acme")["requires"]["gpu"] == "NVIDIA H200"
    assert run("recorded", "--shipped-tuning", *tool(KERNEL), env=env | new_pod("pod"))[0]["warm"]
    python("import kernelpkg, sys; assert 'acme_cache' not in sys.modules", env=env)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[caches.acme]\nvarible = "A"', "did you mean 'variable'"),
        ("[caches.acme]\ntuning = true", "names no variable or folder"),
        ('[caches.acme]\nvariable = "A=B"', "names no variable or folder"),
        ('[caches."../x"]\nvariable = "A"', "cannot name a cache"),
        ('[caches.mine]\nvariable = "TRITON_CACHE_DIR"', "repeats the cache triton"),
        ('[caches.acme]\nvariable = "A"\nbound_to = ["cdua"]', "did you mean 'cuda'"),
        ('caches = "acme"', "must be a table"),
    ],
)
def test_a_faulty_declaration_is_refused_before_the_command_runs(declare, text, message):
    declare(text)
    result = kernelpkg("run", "--", "touch", "ran", code=1)
    assert message in result.stderr and "kernelpkg.toml" in result.stderr
    assert not Path("ran").exists()
