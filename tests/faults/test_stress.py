import json
import random
import re
import shutil
from pathlib import Path

import pytest

import kernelpkg
from kernelpkg.capture.temporary import DRAFT
from kernelpkg.model.codec import sha256
from tests.faults.wrappers import PUBLISHED
from tests.support import flock
from tests.support import server as faults
from tests.support.bundles import noise, publish, snapshot, write_module
from tests.support.processes import mentioning
from tests.support.program import edit, eventually, finish, start
from tests.support.program import kernelpkg as run

SEED = 2026
MISCHIEF = [faults.reset, faults.cut_halfway, faults.wrong_bytes, faults.login_page]
MISCHIEF += [faults.status(503), faults.status(404), faults.ignore_range]


def hashes(folder):
    return {name: sha256(content) for name, content in snapshot(folder).items()}


@pytest.mark.parametrize("locks", [pytest.param("working", marks=pytest.mark.slow), "no-op"])
@pytest.mark.parametrize("kills", [50, pytest.param(1000, marks=pytest.mark.slow)])
def test_random_kills_leave_nothing_wrong(
    kills, locks, scale, registry, server, cache, tmp_path, monkeypatch
):
    monkeypatch.setenv("KERNELPKG_ALLOW_UNSIGNED", "1")
    truth = {}
    for number in range(4):  # versions of one module, with the same file names
        files = {f"{part}/f": noise(40_000, seed=f"{number}{part}") for part in "abcd"}
        publish(write_module(tmp_path / str(number), version=str(number), files=files), registry)
        truth[f"data=={number}"] = hashes(tmp_path / str(number) / "files")
    patched = shutil.copytree(scale, tmp_path / "patched")  # the same key, and another binary
    edit(patched / "include" / "factor.cuh", "2.0f", "3.0f")
    for module in (scale, patched):
        run("prewarm", module)
        truth[str(module)] = hashes(kernelpkg.get(module).path)
    shutil.rmtree(cache)
    kernels = {f"cache/k{n}/{part}": noise(3000, f"{n}{part}") for n in range(20) for part in "abc"}
    publish(write_module(tmp_path / "kernels", "caches/deepgemm", files=kernels), registry)
    (temporary := tmp_path / "temporary").mkdir()
    monkeypatch.setenv("TMPDIR", str(temporary))
    monkeypatch.delenv("DG_JIT_CACHE_DIR", raising=False)
    (tmp_path / "truth.json").write_text(json.dumps(truth))

    chance = random.Random(SEED)

    def now_and_then(handler):
        (chance.choice(MISCHIEF) if chance.random() < 0.2 else faults.honest)(handler)

    server.inject(now_and_then, times=faults.ALWAYS)
    env = flock.useless_flock(tmp_path, locks) if locks != "working" else {}
    storm = start("-m", "tests.faults.storm", tmp_path / "truth.json", SEED, kills, env=env)
    done = json.loads(finish(storm, timeout=1200).stdout)
    print(done)
    assert done["load"]
    assert done["gc"]
    if kills > 50:
        assert done["run"] and done["record"]
        assert all(done[f"killed {victim}"] for victim in ("client", "worker", "run", "record"))

    server.heal()
    eventually(lambda: not mentioning(tmp_path), timeout=300)
    run("verify")
    run("prewarm", *truth)
    for module, expected in truth.items():
        assert hashes(kernelpkg.get(module).path).items() >= expected.items()
    for home in tmp_path.glob("homes/*"):
        env = {"HOME": home, "KERNELPKG_START_TIMEOUT": 300}
        show = "sh", "-c", 'printf %s "$DG_JIT_CACHE_DIR"'
        assert snapshot(Path(run("run", PUBLISHED, "--", *show, env=env).stdout)) == kernels
    for out in tmp_path.glob("recordings/*"):
        run("record", "-o", out, "--", "true")
    for name, content in snapshot(temporary).items():  # a tool's default folder may stay, empty
        # A kill can leave only the file with which Python's `gettempdir` tries the folder.
        assert re.fullmatch(r"\w{8}", name) and content in (b"", b"blat")
    assert not [*temporary.glob("kernelpkg-*"), *tmp_path.rglob(f"{DRAFT}*")]
    assert not [*cache.glob("tmp/*"), *cache.glob("runs/*"), *cache.glob("jobs/*")]
    assert not list(cache.rglob("*.tmp"))
