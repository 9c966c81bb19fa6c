"""The Hub has a quota of commits, so a release takes only a few."""

import json

import pytest

from tests.support import server as faults
from tests.support.bundles import publish, write_module
from tests.support.program import kernelpkg, report
from tests.support.server import ALWAYS

URL = "hf://org/kernels"


def write_modules(folder, count):
    return [write_module(folder / f"m{n}", f"m{n}", files={"f": b"%d" % n}) for n in range(count)]


def published():
    return {row["name"] for row in report("list", "--registry", URL)["bundles"]}


def test_a_release_is_blobs_then_indexes_then_the_page(hub, key, tmp_path):
    kernelpkg("build", *write_modules(tmp_path, 5), "--publish", URL, "--key", key)
    assert hub.count("/commit/") == 3
    assert len(published()) == 5


@pytest.mark.slow
def test_a_large_mirror(hub, key, registry, tmp_path):
    kernelpkg("build", *write_modules(tmp_path, 260), "--publish", registry, "--key", key)
    for _ in range(2):
        kernelpkg("mirror", "--registry", registry, "--to", URL)
        assert hub.count("/commit/") == 3 + 2 + 1
    assert len(published()) == 260


@pytest.mark.slow
def test_what_was_not_committed_is_reported_as_failed(hub, key, registry, tmp_path, cache):
    modules = write_modules(tmp_path, 2)
    publish(modules[0], registry, keys=[key])
    hub.inject(faults.status(429, RateLimit='"commits";r=0;t=3000'), "/commit/", ALWAYS)

    built = kernelpkg("build", *modules, "--publish", URL, "--key", key, "--json", code=1)
    assert [cell["state"] for cell in json.loads(built.stdout)["cells"]] == ["failed"] * 2
    assert "a wait of 3000 s" in built.stderr
    copied = kernelpkg("mirror", "--registry", registry, "--to", URL, "--json", code=1)
    assert json.loads(copied.stdout)["bundles"] == []
    kernelpkg("pack", modules[0], "--name", "p", "--version", "1", "--publish", URL, code=1)
    assert not list(cache.glob("tmp/*"))


@pytest.mark.slow
def test_one_refused_module_does_not_hold_the_others_back(hub, key, tmp_path):
    signed, other = write_modules(tmp_path, 2)
    kernelpkg("build", signed, "--publish", URL, "--key", key)
    built = kernelpkg("build", signed, other, "--label", "2", "--publish", URL, "--json", code=1)
    assert [cell["state"] for cell in json.loads(built.stdout)["cells"]] == ["failed", "built"]
    assert "pass --key" in built.stderr
    assert "index/m1.json" in hub.repos["org/kernels"]["main"]
