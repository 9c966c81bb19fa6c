"""A cache on SMB, exFAT, eCryptfs or NFS."""

import errno
import os
import shutil
import time
from pathlib import Path

import pytest

from kernelpkg.cache import heartbeat, index_state
from kernelpkg.cache.install import install
from kernelpkg.cache.layers import Cache, walk_entries
from kernelpkg.cache.scratch import scratch, sweep
from kernelpkg.model.bundle import seal
from kernelpkg.model.host import Target
from kernelpkg.settings import load_settings
from kernelpkg.sources.local import load_sources
from tests.support.bundles import entries, publish, write_module
from tests.support.file_systems import LIMITS, limited
from tests.support.program import edit, kernelpkg, python, report

LONG = "attention/" + "dtype_q_bf16_h1_" * 13
GET = "import kernelpkg, sys; assert all(kernelpkg.get(m).wait(120) for m in sys.argv[1:])"
PATCH = """\
--- a/include/factor.cuh
+++ b/include/factor.cuh
@@ -3 +3 @@
-constexpr float kFactor = 2.0f;
+constexpr float kFactor = 3.0f;
"""


@pytest.mark.parametrize(
    "limits",
    [LIMITS, *(pytest.param([one], marks=pytest.mark.slow) for one in (*LIMITS, "clock ahead"))],
    ids=", ".join,
)
def test_a_limited_cache_downloads_and_builds(limits, scale, registry, cache, tmp_path):
    publish(write_module(tmp_path / "data", LONG), registry)
    (scale / "factor.patch").write_text(PATCH)
    edit(scale / "module.toml", 'name = "scale"', f'name = "{LONG}2"\npatches = ["factor.patch"]')
    env = limited(cache, *limits) | {"KERNELPKG_REGISTRY": registry}
    python(GET, f"{LONG}==1.0", scale, env=env, umask=0o077)
    shutil.rmtree(env["TMPDIR"])
    assert [name for name, _ in walk_entries(cache)] in ([LONG, f"{LONG}2"], [f"{LONG}2", LONG])
    assert report("status", f"{LONG}==1.0", scale, env=env)["ok"]


def test_long_names_as_older_releases_wrote_them_are_found(registry, cache, tmp_path):
    publish(write_module(tmp_path / "data", LONG), registry)
    kernelpkg("download-kernels", f"{LONG}==1.0", "--registry", registry)
    for kind in ("bundles", "labels", "seen"):
        (folder,) = (cache / kind).iterdir()
        folder.rename(folder.with_name(LONG.replace("/", "~")))
    python(GET, f"{LONG}==1.0", env={"KERNELPKG_ON_MISS": "error"})
    assert [name for name, _ in walk_entries(cache)] == [LONG]
    assert index_state.newest_serial(Cache(load_settings()), LONG, str(registry)) == 1


@pytest.mark.parametrize("number", [errno.ENOTEMPTY, errno.EACCES, errno.ENOENT])
def test_an_install_that_is_reported_as_failed_keeps_a_whole_entry(number, tmp_path, monkeypatch):
    sources = load_sources(write_module(tmp_path / "data") / "module.toml")
    bundle, cache = seal("data", sources.recipe, Target(), {}), Cache(load_settings())
    rename, listdir, real_open, hidden = os.rename, os.listdir, open, []

    def lose(source, target):
        rename(source, target)
        hidden.append(Path(target))
        raise OSError(number, os.strerror(number))

    def listing(path):
        hidden[:] = [entry for entry in hidden if entry.parent != Path(path)]
        return listdir(path)

    def opening(path, *arguments, **options):
        if Path(path).parent in hidden:
            raise FileNotFoundError(errno.ENOENT, "not seen yet")
        return real_open(path, *arguments, **options)

    with scratch(cache) as folder, monkeypatch.context() as patch:
        patch.setattr(os, "rename", lose)
        patch.setattr(os, "listdir", listing)
        patch.setattr("builtins.open", opening)
        entry = install(cache, folder, bundle)
    assert entries(cache.writable) == [entry.path]


@pytest.mark.parametrize("skew", [-3600, 3600])
def test_another_machines_heartbeat_is_timed_by_its_reader(skew, tmp_path):
    (holder := tmp_path / "holder").write_text(f"{'0' * 12}-1 elsewhere")
    for beat in range(3):
        os.utime(holder, (time.time() + skew + beat,) * 2)
        assert heartbeat.is_alive(holder, 0.05)
        time.sleep(0.06)
        assert not heartbeat.is_alive(holder, 0.05)


def test_a_fast_clock_does_not_sweep_another_machines_work(cache, monkeypatch):
    (theirs := cache / "tmp" / f"{'0' * 12}-1-{'0' * 16}").mkdir(parents=True)
    monkeypatch.setattr(time, "time", lambda now=time.time: now() + 200_000)
    sweep(cache)
    assert list((cache / "tmp").iterdir()) == [theirs]
