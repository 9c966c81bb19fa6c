"""`prune` removes what nothing needs, and nothing else, whatever happens meanwhile."""

import json
import os
import sys
import time
import uuid
from pathlib import Path

import pytest

from kernelpkg.capture.record import Recording
from kernelpkg.errors import KernelpkgError, RegistryError
from kernelpkg.fleet.publish import AppPublisher
from kernelpkg.host.probe import find_hosts
from kernelpkg.model import app
from kernelpkg.model.arch import parse_archs
from kernelpkg.model.lockfile import Pin
from kernelpkg.model.yank import Yank
from kernelpkg.registry import blobs, open_registry, sweep
from kernelpkg.registry.keys import create_key
from kernelpkg.registry.prune import Pruner
from kernelpkg.registry.releases import apply_yank
from kernelpkg.registry.store import EMPTY_BLOB, blob_path
from kernelpkg.registry.writer import Writer
from kernelpkg.settings import load_settings
from tests.support.bundles import noise, publish, snapshot, write_module
from tests.support.program import finish, kernelpkg, report, start

DAY = 24 * 3600


class Site:
    """A signed registry. Bundles with one `content` share a blob."""

    def __init__(self, url, key, work):
        self.url, self.key, self.work = str(url), key, work
        self.flags = "--registry", self.url, "--key", key

    def open(self):
        return open_registry(self.url, load_settings())

    def writer(self):
        return Writer(self.open(), [self.key])

    def add(self, version, name="data", content=None, arch=None):
        files = {"a.bin": noise(3000, content or f"{name} {version}")}
        folder = write_module(self.work / uuid.uuid4().hex, name, version, files)
        listing = publish(folder, self.url, arch, [self.key])
        return Pin(name, version, listing.target, listing.key, listing.digest)

    def add_version(self, *members, gpu="H100"):
        """Publish the next version of the APP `chat`."""
        writer, host = self.writer(), find_hosts(load_settings())[0]
        number = str(app.number(self.versions("chat")) + 1)
        bundle = app.seal_version("chat", host, {"gpu": gpu}, {}, members)
        listing, files = blobs.pack(self.work, bundle, number, self.work)
        writer.upload(files)
        writer.update("chat", lambda index: index.with_listing(listing))
        return Pin("chat", number, listing.target, listing.key, listing.digest)

    def yank(self, name, version, *archs, undo=False):
        apply_yank(self.writer(), name, Yank(version, parse_archs(archs), "bad"), undo)

    def prune(self, count=1, locked=(), grace=0, dry_run=False, writer=None):
        return Pruner(writer or self.writer(), count, locked).run(grace, dry_run)

    def versions(self, name="data"):
        index = self.open().index(name)
        return sorted(index.versions) if index else []

    def files(self):
        store = self.open().store
        return {file.path for file in store.walk("blobs") + store.walk("pruned")} - {EMPTY_BLOB}

    def check(self):
        """Assert that each bundle is whole, and each APP has its modules. Return the blobs."""
        registry = self.open()
        listed = {(name, b.digest): b for name in registry.names() for b in self.bundles(name)}
        for (name, _), listing in listed.items():
            assert registry.holds(listing)
            if (record := registry.record(name, listing)).is_app:
                assert all((pin.name, pin.digest) in listed for pin in app.members(record))
        return sweep.paths_of(listed.values())

    def bundles(self, name="data"):
        return self.open().index(name).bundles

    def a_moment(self):
        """Return a time after all that was written so far, and before all that will be."""
        store = self.open().store
        moment = store.now()
        time.sleep(1.1 if store.remote else 0.02)
        return moment


@pytest.fixture
def bucket(bucket, key, tmp_path):
    return Site(bucket, key, tmp_path)


@pytest.fixture
def folder(registry, key, tmp_path):
    return Site(registry, key, tmp_path)


@pytest.fixture(params=["folder", pytest.param("bucket", marks=pytest.mark.slow)])
def site(request):
    return request.getfixturevalue(request.param)


def a_day_after(moment, site):
    """A writer for which the grace period of a day covers only what was written after `moment`."""
    writer = site.writer()
    writer.registry.store.now = lambda: moment + DAY
    return writer


def before_first(method, action, monkeypatch, target):
    """Run `action` just before the first call of a method."""
    real, pending = getattr(target, method), [action]

    def call(*arguments):
        if pending:
            pending.pop()()
        return real(*arguments)

    monkeypatch.setattr(target, method, call)


def test_the_newest_versions_for_each_target_stay_and_so_do_locked_ones(site):
    locked = site.add("0.1", arch="9.0")
    site.add("0.2", arch="8.0")
    for version in ("1.10", "1.10+patched", "1.9", "1.2", "1.8"):
        site.add(version, arch="9.0")
    before = site.files()
    planned = site.prune(2, [locked], dry_run=True)
    assert site.files() == before and len(site.versions()) == 7

    assert site.prune(2, [locked]) == planned and planned.space.freed > 6000
    assert site.versions() == ["0.1", "0.2", "1.10", "1.10+patched", "1.9"]
    assert site.files() == site.check()
    assert b"==1.8" not in site.open().read("index.html")


def test_a_bundle_that_a_new_version_reuses_is_new(folder):
    for version, content in (("1", "a"), ("2", "b"), ("3", "a")):
        folder.add(version, content=content)
    folder.prune()
    assert folder.versions() == ["1", "3"]


def test_labels_with_no_order_all_stay(folder, caplog):
    for version in ("1234567", "9f3c2ab", "7654321"):
        folder.add(version)
    assert not folder.prune().removed and "9f3c2ab is not a version number" in caplog.text


def test_an_app_keeps_its_versions_for_each_host_with_their_modules(site):
    one, two, three, four, _ = (site.add(str(number)) for number in range(1, 6))
    locked = site.add_version(one)
    site.add_version(two, gpu="B200")
    site.add_version(three)
    site.add_version(four)
    site.prune(locked=[locked])
    assert (site.versions("chat"), site.versions()) == (["1", "2", "4"], ["1", "2", "4", "5"])
    assert site.files() == site.check()


def test_yanks_hide_what_they_hid_and_can_be_undone(folder):
    for version in "1234":
        folder.add(version, arch="8.0")
    folder.yank("data", "1")
    folder.yank("data", "4", "8.6")
    yanks = folder.open().index("data").yanks
    folder.prune()
    assert folder.versions() == ["1", "3", "4"] and folder.open().index("data").yanks == yanks
    folder.yank("data", "1", undo=True)
    folder.prune()
    assert folder.versions() == ["3", "4"]


def test_a_shared_blob_stays_even_if_the_catalog_lacks_its_module(site):
    site.add("1", content="shared")
    site.add("2")
    site.add("1", name="team/other", content="shared")
    store = site.open().store
    store.swap("catalog.json", b'{"format":1,"modules":["data"]}', store.revision("catalog.json"))
    site.prune()
    assert site.versions() == ["2"] and site.open().holds(*site.bundles("team/other"))


def test_blobs_outlive_their_listing_by_the_grace_period(site):
    site.add("1")
    site.add("2")
    old, uploaded = site.bundles()[0], site.a_moment()
    planned = site.prune(grace=DAY, dry_run=True, writer=a_day_after(uploaded, site))
    for count in (1, None):
        space = site.prune(count, grace=DAY, writer=a_day_after(uploaded, site)).space
        assert space == planned.space and (space.freed, space.waiting) == (0, old.size)
    assert site.versions() == ["2"] and site.open().holds(old)

    later = a_day_after(site.a_moment(), site)
    assert site.prune(None, grace=DAY, writer=later).space.freed == old.size
    assert site.files() == site.check()


@pytest.mark.parametrize("step", ["walk", "delete"])
def test_an_unlisted_blob_that_is_uploaded_again_stays(site, step, monkeypatch):
    site.add("1")
    site.add("2")
    site.prune(grace=DAY)
    writer = a_day_after(site.a_moment(), site)
    monkeypatch.setattr(sweep, "in_parallel", lambda call, items, _: [*map(call, items)])
    before_first(step, lambda: site.add("1"), monkeypatch, writer.registry.store)
    assert site.prune(None, grace=DAY, writer=writer).space.freed == 0
    assert site.versions() == ["1", "2"] and site.files() == site.check()


def test_a_blob_that_is_touched_as_it_is_deleted_is_put_back(folder, registry, monkeypatch):
    folder.add("1")
    path, moment = blob_path(folder.bundles()[0].record), folder.a_moment()
    before_first("rename", lambda: os.utime(registry / path), monkeypatch, Path)
    assert not folder.open().store.delete(path, moment)
    assert folder.files() == folder.check()


def test_only_its_own_files_are_deleted_and_a_fresh_copy_is_not_old(folder, registry):
    folder.add("1")
    ours = f"blobs/00/{'0' * 64}.zst", f"blobs/00/.{'0' * 16}.tmp"
    others = "blobs/00/notes.txt", "blobs/model.zst", "pruned/list.json", "index/a copy.json"
    for path in (*ours, *others):
        (registry / path).parent.mkdir(exist_ok=True)
        (registry / path).write_text("x")
        os.utime(registry / path, (0, 0))
    assert folder.prune(None, grace=DAY).space[:2] == (0, 2)
    assert folder.prune(None).space[:2] == (2, 0)
    assert [path for path in (*ours, *others) if (registry / path).exists()] == [*others]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"kind":"files"', '"kind":"later"', "cannot read"),
        ('"serial"', '"later":1,"serial"', "cannot read"),
        ('"format":1', '"format":2', "format 2"),
        ("{", "", "malformed"),
    ],
)
def test_an_index_that_is_not_understood_stops_it(folder, registry, old, new, message):
    folder.add("1")
    folder.add("2")
    publish(write_module(folder.work / "other", "other"), registry)
    index = registry / "index/other.json"
    index.write_text(index.read_text().replace(old, new))
    before = snapshot(registry)
    with pytest.raises(RegistryError, match=message):
        folder.prune()
    assert snapshot(registry) == before


def test_an_altered_index_stops_it(site):
    site.add("1")
    site.add("2")
    path, store, before = "index/data.json", site.open().store, site.files()
    document = json.loads(site.open().read(path))
    del document["index"]["bundles"][1]
    store.swap(path, json.dumps(document).encode(), store.revision(path))
    with pytest.raises(RegistryError, match="altered"):
        site.prune()
    assert site.files() == before


def test_an_index_that_lacks_its_key_stays_whole_with_its_modules(site, tmp_path):
    for version in "12":
        site.add_version(site.add(version))
    create_key(second := tmp_path / "second.key")
    Writer(site.open(), [site.key, second]).update("chat", lambda index: index)
    for keys in ([], [second], [site.key]):
        pruned = site.prune(writer=Writer(site.open(), keys))
        assert not pruned.removed and "chat is not pruned" in pruned.errors[0].message
    assert list(site.prune(writer=Writer(site.open(), [site.key, second])).removed) == [
        "chat",
        "data",
    ]


@pytest.mark.parametrize("event", ["yank", "push", "label"])
def test_what_comes_to_be_needed_meanwhile_stays(site, event, monkeypatch):
    first = site.add("1", content="first")
    site.add_version(first)
    site.add_version(second := site.add("2"))
    action = {
        "yank": lambda: site.yank("chat", "2"),
        "push": lambda: site.add_version(first, second),
        "label": lambda: site.add("3", content="first"),
    }[event]
    before_first("update", action, monkeypatch, writer := site.writer())
    assert not site.prune(writer=writer).removed["data"]
    assert "1" in site.versions() and site.files() == site.check()


@pytest.mark.slow
def test_a_pod_lists_again_a_module_that_was_pruned_while_it_pushed(site, monkeypatch):
    site.add("1")
    site.add("2")
    (cached,) = report("download-kernels", "data==1", "--registry", site.url)["modules"]
    recording = Recording(None, Path(), [], {Path(cached["path"]): "1"}, [])
    publisher = AppPublisher("chat", site.url, [site.key], [], load_settings(), is_whole=True)
    before_first("_add_version", lambda: site.prune(grace=DAY), monkeypatch, publisher)
    publisher.publish(recording)
    site.prune()
    assert site.versions() == ["1", "2"] and site.files() == site.check()


@pytest.mark.slow
@pytest.mark.parametrize("writes", range(10))
def test_an_interrupted_prune_leaves_a_valid_registry(site, writes, monkeypatch):
    for version in "12":
        site.add_version(site.add(version, name="a_module"))
    writer, allowed = site.writer(), iter(range(writes))

    def failing(real):
        def call(*arguments):
            if next(allowed, None) is None:
                raise RegistryError("cut off")
            return real(*arguments)

        return call

    for method in ("swap", "delete"):
        store = writer.registry.store
        monkeypatch.setattr(store, method, failing(getattr(store, method)))
    with pytest.raises(RegistryError, match="cut off"):
        site.prune(writer=writer)
    site.check()
    site.prune()
    assert site.versions("a_module") == ["2"] and site.files() == site.check()


@pytest.mark.parametrize("url", ["hf://org/x", "oci://127.0.0.1:1/x", "http://127.0.0.1:1/x"])
@pytest.mark.slow
def test_other_kinds_of_registry_are_refused(url):
    refused = kernelpkg("prune", "--registry", url, env={"KERNELPKG_OFFLINE": 1}, code=1)
    assert "only a folder or an S3 bucket" in refused.stderr
    assert ("kernelpkg mirror" in refused.stderr) != url.startswith("http")


def test_a_place_with_no_index_is_refused(folder, registry):
    with pytest.raises(KernelpkgError, match="no such folder"):
        folder.prune()
    assert not registry.exists()
    folder.add("1")
    (registry / "index").rename(registry / "moved")
    with pytest.raises(KernelpkgError, match="has no modules"):
        folder.prune()


@pytest.mark.slow
def test_the_command(site, tmp_path):
    for version in "1234":
        site.add(version)
    for version in "12":
        kernelpkg("lock", f"data=={version}", "--registry", site.url, "-o", tmp_path / version)
    kernelpkg("download-kernels", "data==4", "--registry", site.url)
    assert not report("prune", *site.flags, "--grace", 0)["bundles"]
    kernelpkg("prune", *site.flags, "--keep", tmp_path / "mistyped", code=1)
    kernelpkg("prune", *site.flags, "--keep-versions", 0, code=2)

    keep, env = ("--keep", tmp_path / "1"), {"KERNELPKG_LOCK": tmp_path / "2"}
    assert "pass --key" in kernelpkg("prune", *site.flags[:2], *keep, code=1).stderr
    planned = report("prune", *site.flags, *keep, "--dry-run", env=env)
    assert [bundle["versions"] for bundle in planned["bundles"]] == [["3"]]
    assert "prune again in 24 h" in kernelpkg("prune", *site.flags, *keep, env=env).stderr
    assert report("prune", *site.flags, "--grace", 0)["freed_bytes"] == planned["waiting_bytes"]
    kernelpkg("download-kernels", "--lock", tmp_path / "1", "--registry", site.url)
    kernelpkg("download-kernels", "data==2", "--registry", site.url)
    kernelpkg("download-kernels", "data==3", "--registry", site.url, code=1)


@pytest.mark.slow
def test_a_mirror_keeps_what_the_source_pruned_and_copies_unlisted_blobs_again(folder, tmp_path):
    mirror = Site(tmp_path / "mirror", folder.key, tmp_path)
    folder.add("1")
    folder.add("2")
    copy = "mirror", *folder.flags, "--to", mirror.url
    kernelpkg(*copy)
    mirror.prune(grace=DAY)
    assert [bundle["copied"] for bundle in report(*copy)["bundles"]] == [True, False]
    folder.prune()
    kernelpkg(*copy)
    assert mirror.versions() == ["1", "2"]


@pytest.mark.slow
def test_a_bucket_is_listed_past_its_first_page(bucket, tmp_path):
    bucket.add("1")
    (tmp_path / "x").write_text("x")
    bucket.open().store.put({f"blobs/00/{n:064x}.zst": tmp_path / "x" for n in range(1100)})
    assert bucket.prune(None).space.freed == 1100 and bucket.files() == bucket.check()


@pytest.mark.slow
def test_pods_that_push_during_prunes_lose_nothing(site, tmp_path):
    site.add("1")
    script = (
        "import os, pathlib, sys\n"
        "for name in sys.argv[1:]:\n"
        "    kernel = pathlib.Path(os.environ['DG_JIT_CACHE_DIR'], 'cache', f'kernel.{name}')\n"
        "    if not kernel.exists():\n"
        "        kernel.mkdir(parents=True)\n"
        "        (kernel / 'kernel.cubin').write_text(name)"
    )

    def pod(name, *arguments):
        env = {"HOME": tmp_path / name, "KERNELPKG_CACHE": tmp_path / name / "cache"}
        return start("-m", "kernelpkg", "run", "chat", *site.flags[:2], *arguments, env=env)

    command = "--", sys.executable, "-c", script
    pods = [pod(name, "--push", *site.flags[2:], *command, name) for name in "abcdef"]
    while any(process.poll() is None for process in pods):
        site.prune(grace=DAY)
    assert all("pushed chat==" in finish(process).stderr for process in pods)
    site.prune()
    assert site.versions("chat") == ["6"]
    finish(pod("last", "--require-warm", *command, *"abcdef"))
