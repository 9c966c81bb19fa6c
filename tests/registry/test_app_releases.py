"""`lock`, `mirror` and `diff` of an APP that has several kinds of host, modules and yanks."""

import json
import sys
from pathlib import Path

import pytest

from kernelpkg.cache.layers import Cache
from kernelpkg.errors import MissError
from kernelpkg.host.probe import find_hosts
from kernelpkg.model import app
from kernelpkg.model.arch import parse_archs
from kernelpkg.registry import blobs
from kernelpkg.registry.download import Downloader
from kernelpkg.registry.pinning import Machines
from kernelpkg.settings import load_settings
from kernelpkg.sources.find import Spec
from kernelpkg.supply.selection import select
from tests.registry.test_prune import Site
from tests.support.bundles import write_module
from tests.support.program import kernelpkg, report


class Fleet(Site):
    def record(self, arch, *members):
        """Publish the next version of `chat`, as a host with this GPU would."""
        writer, host = self.writer(), find_hosts(load_settings(arch=arch))[0]
        number = str(app.number(self.versions("chat")) + 1)
        bundle = app.seal_version("chat", host, {"capability": arch}, {}, members)
        listing, files = blobs.pack(self.work, bundle, number, self.work)
        writer.upload(files)
        writer.update("chat", lambda index: index.with_listing(listing))

    def select(self, version="", archs=()):
        settings = load_settings(registry=(self.url,))
        downloader = Downloader(Cache(settings), settings, None)
        pins, _ = select(
            [Spec("chat", version)], Machines(parse_archs(archs)), downloader, settings
        )
        return sorted(f"{pin.name}=={pin.version} {pin.target}" for pin in pins)


@pytest.fixture
def fleet(registry, key, tmp_path, monkeypatch):
    """Version 1 is for a 9.0 GPU and 2 for a 10.0. Both have `data`, and only 2 has `extra`."""
    monkeypatch.chdir(tmp_path)
    fleet = Fleet(registry, key, tmp_path)
    fleet.record("9.0", fleet.add("1", arch="9.0"))
    fleet.record("10.0", fleet.add("1", arch="10.0"), fleet.add("1", "extra", arch="10.0"))
    return fleet


def test_each_version_is_pinned_with_the_bundles_for_its_own_gpu(fleet):
    assert fleet.select("1") == ["chat==1 sm_90", "data==1 sm_90"]
    assert fleet.select(archs=["9.0", "10.0"]) == fleet.select()
    assert len(fleet.select()) == 5


@pytest.mark.parametrize("version", ["", "2"])
def test_a_version_does_not_cover_a_later_gpu_of_its_family(fleet, version):
    with pytest.raises(MissError, match=r"chat(==2)? for sm_103 "):
        fleet.select(version, ["10.0", "10.3"])


@pytest.mark.slow
def test_a_host_needs_only_the_locked_modules_of_its_own_version(fleet):
    where = fleet.flags[:2]
    kernelpkg("lock", "chat", *where, "-o", "lock")
    for command in ("download-kernels", *where), ("status",):
        found = report(*command, "--lock", "lock")["modules"]
        assert [module["name"] for module in found] == ["chat", "data"]
    kernelpkg("run", "--lock", "lock", "--", "true", env={"KERNELPKG_ON_MISS": "error"})

    kernelpkg("lock", "chat", "extra==1", *where, "-o", "named")
    assert (
        "extra for sm_90" in kernelpkg("download-kernels", *where, "--lock", "named", code=1).stderr
    )

    Path(fleet.url, "index/extra.json").unlink()
    refused = kernelpkg("mirror", *where, "--to", "copy", "--lock", "lock", code=1)
    assert "lacks some of the lock file's bundles of extra" in refused.stderr


@pytest.mark.slow
def test_a_mirror_gets_the_modules_first_and_every_yank(fleet):
    mirror = "mirror", "chat", *fleet.flags[:2], "--to", "copy"
    for command in mirror, (*mirror[:1], *mirror[2:-1], "whole"):
        assert [b["name"] for b in report(*command)["bundles"]][-3:] == ["extra", "chat", "chat"]

    def yanks(name):
        index = json.loads(Path(f"copy/index/{name}.json").read_text())["index"]
        return sorted(yank["version"] for yank in index["yanks"])

    for name, version in ("data", "1"), ("chat", "1"), ("chat", "2"):
        fleet.yank(name, version)
        kernelpkg(*mirror)
    assert yanks("data") == ["1"] and yanks("chat") == ["1", "2"]


@pytest.mark.slow
def test_a_yanked_version_can_be_compared_and_is_not_locked(fleet):
    fleet.yank("chat", "1")
    fleet.yank("chat", "2")
    changes = report("diff", "chat==1", "chat==2", *fleet.flags[:2])["changes"]
    assert sorted(change["change"] for change in changes) == ["added"] * 3 + ["dropped"] * 2
    assert "yanked: bad" in kernelpkg("lock", "chat", *fleet.flags[:2], "-o", "x", code=1).stderr


@pytest.mark.slow
def test_an_app_is_not_mirrored_unsigned_to_a_remote_registry(fleet, server):
    mirror = "mirror", "chat", *fleet.flags[:2], "--to", server.url
    assert "pass --key" in kernelpkg(*mirror, code=1).stderr


@pytest.mark.slow
def test_a_module_that_its_library_supplies_is_compared_and_mirrored(
    registry, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    kernelpkg("build", module := write_module(tmp_path / "module"), "--vendor")
    ask = "--", sys.executable, "-c", f"import kernelpkg; kernelpkg.get({str(module)!r})"
    kernelpkg("record", "--name", "chat", "--publish", registry, *ask)
    where = "--registry", registry
    kernelpkg("lock", "chat", *where, "-o", "lock")
    assert [c["change"] for c in report("diff", "lock", "chat", *where)["changes"]] == [
        "reused"
    ] * 2
    assert "data is not copied whole" in kernelpkg("mirror", "chat", *where, "--to", "copy").stderr
    kernelpkg("build", module, "--publish", registry)
    copied = report("mirror", "chat", *where, "--to", "copy")["bundles"]
    assert [bundle["name"] for bundle in copied] == ["data", "chat"]


def test_explain_and_a_dry_run_name_the_one_version_that_a_pod_would_take(fleet):
    where = fleet.flags[:2]
    kernelpkg("download-kernels", "chat", *where)
    fleet.record("9.0", fleet.add("2", arch="9.0"))
    (explained,) = report("explain", "chat", *where)["modules"]
    cached, listed = (place["candidates"] for place in explained["places"])
    assert [c["version"] for c in (*cached, *listed) if c["taken"]] == ["3"]
    assert cached[0]["reason"] == f"the version at {fleet.url} comes first"
    planned = report("download-kernels", "chat", *where, "--dry-run")["modules"]
    assert [(m["name"], m["version"]) for m in planned] == [("chat", "3"), ("data", "2")]
