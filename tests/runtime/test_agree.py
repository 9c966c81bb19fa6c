import shutil

import pytest

from kernelpkg.runtime.agree import objection
from tests.support.bundles import write_module
from tests.support.program import kernelpkg
from tests.support.ranks import run_ranks

RANKS = """
import shutil, time, kernelpkg

def switch(module):
    return kernelpkg.switch(module, fast=lambda: "fast", fallback=lambda: "slow")

def main(rank, join):
    os.environ["KERNELPKG_CACHE"] = f"cache{rank}"
    paths = {
        "early": switch("modules/early"),
        "library": switch("modules/library"),
        "unloadable": switch("modules/unloadable"),
        "patched": switch(f"modules/patched{int(rank == 2)}"),
    }
    if rank != 1:
        paths["partial"] = switch("modules/partial")
    if rank == 1:
        shutil.rmtree("cache1/bundles/unloadable")  # found, and then gone before it is loaded
    seen = {"alone": paths["early"]()}

    def look(step, **more):
        seen[step] = {name: path() for name, path in paths.items()} | more

    join()
    look("joined")
    with torch.inference_mode():
        look("agreed", changed=kernelpkg.agree())
    seen["reasons"] = {name: path.reason for name, path in paths.items()}
    seen["made later"] = switch("modules/library")()

    if rank == 1:
        paths["partial"] = switch("modules/partial")
    paths["late"] = switch("modules/late")
    assert kernelpkg.get("modules/late").wait(120)
    look("ready")
    look("agreed again", changed=kernelpkg.agree())

    pair = dist.new_group([0, 1])
    if rank < 2:
        look("pair", changed=kernelpkg.agree(pair))
    look("world", changed=kernelpkg.agree())
    return seen
"""


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    """What three ranks saw at each step. Each has a cache of its own."""
    top = tmp_path_factory.mktemp("ranks")
    for name in ("early", "partial", "late"):
        write_module(top / "modules" / name, name)
    for content in range(2):
        write_module(top / f"modules/patched{content}", "patched", files={"a": bytes([content])})
    for name in ("library", "unloadable"):
        (folder := top / "modules" / name).mkdir()
        (folder / "empty.cpp").write_text("int answer = 42;\n")
        (folder / "module.toml").write_text(
            f'name = "{name}"\nversion = "1"\nkind = "library"\nsources = ["empty.cpp"]\n'
        )
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KERNELPKG_ARCH", "9.0")
        kernelpkg("prewarm", top / "modules", env={"KERNELPKG_CACHE": top / "cache0"})
        for rank in (1, 2):
            shutil.copytree(top / "cache0", top / f"cache{rank}")
        shutil.rmtree(top / "cache2/bundles/late")
        return run_ranks(RANKS, 3, top)


def paths(ranks, step, name):
    return [seen[step].get(name) for seen in ranks]


def test_a_process_that_went_fast_alone_steps_back_when_it_becomes_a_rank(ranks):
    assert [seen["alone"] for seen in ranks] == ["fast"] * 3
    assert all(set(seen["joined"].values()) == {"slow"} for seen in ranks)


def test_what_all_have_loaded_is_enabled(ranks):
    assert paths(ranks, "agreed", "changed") == [["early", "library"]] * 3
    assert paths(ranks, "agreed", "library") == ["fast"] * 3
    assert [seen["made later"] for seen in ranks] == ["fast"] * 3


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("unloadable", "rank 1 had not loaded it"),
        ("patched", "rank 2 had other sources than rank 0"),
        ("partial", "rank 1 had no switch for it"),
    ],
)
def test_one_rank_keeps_all_on_the_fallback(ranks, name, reason):
    assert "fast" not in paths(ranks, "agreed", name)
    assert reason in ranks[0]["reasons"][name]


def test_the_rank_that_failed_to_load_says_why(ranks):
    assert "cannot load unloadable" in ranks[1]["reasons"]["unloadable"]


def test_a_module_that_becomes_ready_waits_for_the_next_agree(ranks):
    assert paths(ranks, "ready", "late") == paths(ranks, "ready", "partial") == ["slow"] * 3
    assert paths(ranks, "agreed again", "changed") == [["late", "partial"]] * 3
    assert paths(ranks, "agreed again", "late") == ["fast"] * 3


def test_a_wider_group_takes_back_what_a_narrower_one_agreed(ranks):
    assert paths(ranks[:2], "pair", "patched") == ["fast"] * 2
    assert paths(ranks, "world", "patched") == ["slow"] * 3
    assert paths(ranks, "world", "changed") == [["patched"]] * 3


def test_the_rule():
    assert objection("m", {0: {"m": ["a"]}, 4: {"m": ["a"], "other": [None]}}) is None
    assert "rank 4 had other sources" in objection("m", {0: {"m": ["a"]}, 4: {"m": ["a", "b"]}})
    assert "ranks 0, 1 had not loaded" in objection("m", {0: {"m": [None]}, 1: {"m": [None]}})
    assert "7 and 92 more had no switch" in objection("m", {rank: {} for rank in range(100)})
