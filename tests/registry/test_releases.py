"""Lock files, yanks, mirrors and gc, as an operator uses them."""

import os
import shutil

import pytest

import kernelpkg
from kernelpkg.registry.store import blob_path
from tests.support.bundles import entries, flip_bit, noise, publish, snapshot, write_module
from tests.support.program import edit, report
from tests.support.program import kernelpkg as run


@pytest.fixture
def releases(registry, key, tmp_path):
    """The lock files of two releases. Each module is named for what the bump does to it."""
    contents = {
        "1.0": {"changes": b"old", "stays": b"same", "goes": b"x"},
        "2.0": {"changes": b"new", "stays": b"same", "comes": b"y"},
    }
    for version, modules in contents.items():
        for name, content in modules.items():
            folder = write_module(tmp_path / version / name, name, version, {"f": content})
            for arch in ("8.0", "9.0"):
                publish(folder, registry, arch, [key])
        run("lock", tmp_path / version, "--registry", registry, "-o", tmp_path / f"{version}.lock")
    return tmp_path / "1.0.lock", tmp_path / "2.0.lock"


def test_a_lock_is_stable_covers_every_target_and_diffs(releases, registry, tmp_path):
    old, new = releases
    again = (
        "stays==1.0",
        "goes==1.0",
        "changes==1.0",
        "--registry",
        registry,
        "-o",
        tmp_path / "l",
    )
    run("lock", *again)
    assert (tmp_path / "l").read_text() == old.read_text()
    assert old.read_text().count("[[bundle]]") == 6
    assert {
        row["target"]["arch"] for row in report("lock", *again, "--arch", "8.6")["bundles"]
    } == {"sm_80"}
    assert "sm_100" in run("lock", *again, "--arch", "8.6 10.0", code=1).stderr

    changes = {row["name"]: row["change"] for row in report("diff", old, new)["changes"]}
    assert changes == {"changes": "rebuilt", "stays": "reused", "goes": "dropped", "comes": "added"}
    assert run("diff", old, new).stdout.endswith("2 reused, 2 rebuilt, 2 added, 2 dropped\n")


def test_going_back_to_the_old_lock_needs_no_network(releases, server, cache, monkeypatch):
    for lock in releases:
        run("download-kernels", "--lock", lock)
    assert len(entries(cache)) == 5
    asked = len(server.requests)
    for lock, content in zip(releases, (b"old", b"new"), strict=True):
        monkeypatch.setenv("KERNELPKG_LOCK", str(lock))
        run("prewarm")
        assert (kernelpkg.get("changes").path / "f").read_bytes() == content
    assert len(server.requests) == asked


def test_under_a_lock_nothing_is_built(scale, registry, cache, tmp_path, monkeypatch):
    run("build", scale, "--publish", registry)
    run("lock", scale, "--registry", registry, "-o", tmp_path / "lock")
    shutil.rmtree(cache)
    monkeypatch.setenv("KERNELPKG_LOCK", str(tmp_path / "lock"))

    def refusal(*arguments):
        return run("prewarm", *arguments, code=1).stderr

    assert "no registry is set" in refusal(scale)
    monkeypatch.setenv("KERNELPKG_REGISTRY", str(registry))
    assert "does not cover topk" in refusal("topk")
    assert "does not cover scale==2" in refusal("scale==2")
    assert "nothing is built under a lock file" in refusal(scale, "--arch", "10.0")
    edit(scale / "include" / "factor.cuh", "2.0f", "3.0f")
    assert "include/factor.cuh differs" in refusal(scale)
    edit(scale / "scale.cu", "+ OFFSET", "- OFFSET")
    assert "not these sources" in kernelpkg.get(scale).reason
    assert not entries(cache)


def test_a_yank_hides_every_layer_stops_a_rebuild_and_is_undone(
    scale, registry, cache, tmp_path, monkeypatch
):
    monkeypatch.setenv("KERNELPKG_REGISTRY", str(registry))
    run("build", scale, "--publish", registry)
    run("lock", scale, "-o", tmp_path / "lock")
    run("prewarm", scale, "--arch", "8.0 9.0")
    monkeypatch.setenv("KERNELPKG_PATH", str(shutil.move(cache, tmp_path / "baked")))

    yank = ("yank", "scale==1.0.0", "--registry", registry)
    run(*yank, "--arch", "9.0", "--reason", "hangs \x1b[2J")
    assert kernelpkg.get(scale).ready  # hits alone never learn of it
    edit(scale / "module.toml", "1.0.0", "1.0.1")  # the same bug, under another label
    stderr = run("prewarm", scale, code=1).stderr
    assert r"version 1.0.0 was yanked for sm_90: hangs \x1b[2J" in stderr
    with pytest.raises(kernelpkg.KernelpkgError, match="was yanked"):
        kernelpkg.get(scale).wait(60)
    assert not entries(cache)

    run("prewarm", scale, "--arch", "8.0")
    assert "the lock file overrides" in run("prewarm", "--lock", tmp_path / "lock").stderr
    assert [
        row["target"]["arch"] for row in report("lock", scale, "-o", tmp_path / "new")["bundles"]
    ] == ["sm_80"]

    edit(scale / "include" / "factor.cuh", "2.0f", "2.00f")
    assert report("prewarm", scale)["modules"][0]["origin"] == "build"

    run(*yank, "--undo")
    assert report("download-kernels", "scale==1.0.0")["modules"][0]["origin"] == "cache"
    assert "no such yank" in run(*yank, "--undo", code=1).stderr


def test_a_mirror_of_a_lock_holds_just_its_bundles(releases, server, tmp_path):
    copy = tmp_path / "copy"
    mirror = ("mirror", "--registry", server.url, "--to", copy)
    run(*mirror, "--lock", releases[0])
    assert len(report("list", "--registry", copy)["bundles"]) == 6
    run(
        "download-kernels",
        "--registry",
        copy,
        "--lock",
        releases[0],
        env={"KERNELPKG_OFFLINE": "1"},
    )

    copied = [row["name"] for row in report(*mirror)["bundles"] if row["copied"]]
    assert copied == ["changes", "changes", "comes", "comes"]
    assert snapshot(copy) == snapshot(server.root)


def test_a_mirror_rebinds_no_label(releases, registry, tmp_path):
    publish(write_module(tmp_path / "own", "stays", "1.0"), tmp_path / "copy")
    result = run("mirror", "--registry", registry, "--to", tmp_path / "copy", code=1)
    assert "stays==1.0 is already published from other sources" in result.stderr
    assert "comes" in result.stdout


def test_gc_takes_the_least_recently_used_and_spares_the_kept(
    registry, cache, tmp_path, monkeypatch
):
    names = ("oldest", "older", "old", "new")
    for name in names:
        publish(write_module(tmp_path / name, name, files={"f": noise(100_000)}), registry)
    run("download-kernels", *(f"{name}==1.0" for name in names), "--registry", registry)
    run("lock", "oldest==1.0", "--registry", registry, "-o", tmp_path / "lock")
    baked = shutil.copytree(cache, tmp_path / "baked")
    for age, name in enumerate(names, 1):
        for file in (cache / "bundles" / name).rglob("*"):
            os.utime(file, (age, age))
    monkeypatch.setenv("KERNELPKG_PATH", str(baked))

    assert report("gc")["bundles"] == []
    command = ("gc", "--max-size", "250 kB", "--keep", tmp_path / "lock")
    assert [row["name"] for row in report(*command, "--dry-run")["bundles"]] == ["older", "old"]
    assert len(entries(cache)) == 4
    assert report(*command)["remaining_bytes"] < 250_000
    assert sorted(os.listdir(cache / "bundles")) == ["new", "oldest"]
    assert len(entries(baked)) == 4
    assert "cannot read the size" in run("gc", "--max-size", "lots", code=1).stderr


def test_the_page_shows_a_reason_as_text(releases, registry, key):
    reason = '<script>alert("x")</script>'
    run(
        "yank",
        "goes==1.0",
        "--registry",
        registry,
        "--arch",
        "9.0",
        "--reason",
        reason,
        "--key",
        key,
    )
    page = (registry / "index.html").read_text()
    assert reason not in page
    assert "&lt;script&gt;alert(&quot;x&quot;)" in page
    assert page.count("<s>") == 1
    assert "kernelpkg download-kernels changes==2.0 --registry" in page


def test_resolving_takes_the_same_requests_in_any_registry(releases, server):
    run("download-kernels", "stays==2.0")
    assert [request.path.split("/")[1] for request in server.requests] == [
        "index",
        "blobs",
        "blobs",
    ]


def test_gc_takes_only_its_own_from_a_folder_with_other_uses(cache):
    ours = cache / "downloads" / f"{'0' * 16}-{'0' * 64}"
    theirs = [
        cache / top / "thesis.txt" for top in ("tmp", "logs", "downloads", "units", "bundles/a/b")
    ]
    for path in (ours, *theirs):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("years of work")
        os.utime(path, (1, 1))
    run("gc", "--max-size", "0")
    assert not ours.exists()
    assert all(path.exists() for path in theirs)


def test_two_registries_may_share_a_label_between_archs(tmp_path):
    for arch in ("8.0", "9.0"):
        publish(write_module(tmp_path / "data"), tmp_path / arch, arch)
    hosts = ("data==1.0", "--arch", "8.0,9.0")
    run("download-kernels", *hosts, "--registry", f"{tmp_path}/8.0,{tmp_path}/9.0")
    run("status", *hosts)


def test_publishing_or_mirroring_again_mends_a_damaged_blob(registry, tmp_path):
    module = write_module(tmp_path / "data")
    blob = blob_path(publish(module, registry).blobs[0])
    mirror = ("mirror", "--registry", registry, "--to", tmp_path / "copy")
    run(*mirror)
    whole = (registry / blob).read_bytes()
    for site, command in (
        (registry, ("build", module, "--publish", registry)),
        (tmp_path / "copy", mirror),
    ):
        flip_bit(site / blob)
        run(*command)
        assert (site / blob).read_bytes() == whole


def test_a_later_releases_listing_is_skipped_and_never_destroyed(registry, tmp_path):
    publish(write_module(tmp_path / "1", version="1"), registry)
    publish(write_module(tmp_path / "2", version="2", files={"f": b""}), registry)
    index = registry / "index" / "data.json"
    index.write_text('"kind":"ptx"'.join(index.read_text().rsplit('"kind":"files"', 1)))
    run("download-kernels", "data==1", "--registry", registry)
    assert (
        "unknown kind 'ptx'"
        in run("download-kernels", "data==2", "--registry", registry, code=1).stderr
    )
    refused = run("yank", "data==1", "--registry", registry, "--reason", "x", code=1)
    assert "upgrade kernelpkg" in refused.stderr


def test_an_empty_lock_never_passes_for_none(tmp_path):
    (tmp_path / "lock").write_text("format = 1\n")
    assert "has no 'bundle'" in run("status", "--lock", tmp_path / "lock", code=1).stderr
    assert "--lock is empty" in run("prewarm", "--lock", "", code=1).stderr
