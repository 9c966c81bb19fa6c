"""SGLang's tuning results, in the real store that it has FlashInfer keep. Nothing is measured."""

import os
import sys
from pathlib import Path

import pytest

from tests.caches.kit import new_pod, record, run
from tests.flashinfer.installs import NEW, install, using
from tests.support.program import kernelpkg

# The folder is that of SGLang 1.0.1.
PROGRAM = """
import os
from flashinfer.autotune_cache import ManagedAutotuneCache
root = os.path.expanduser(os.environ.get("SGLANG_CACHE_DIR", "~/.cache/sglang"))
store = ManagedAutotuneCache({}, f"{root}/flashinfer/autotune/managed/01ab/rank_tp0_pp0_dp0")
if found := store.lookup("gemm"):
    print("tactic", found.tactic)
else:
    store.publish("gemm", "Runner", 7)
"""


@pytest.mark.slow
def test_a_result_is_found_in_another_folder_but_only_on_request():
    env = using(install(NEW), Path("workspace").absolute())
    command = "--", sys.executable, "-c", PROGRAM
    kernelpkg("record", "-o", "recorded", *command, env=env)
    assert os.listdir("recorded") == ["caches~sglang-autotune"]
    pod = env | new_pod("pod") | {"SGLANG_CACHE_DIR": os.path.abspath("named")}
    report, printed = run("recorded", "--shipped-tuning", *command, env=pod)
    assert report["warm"] and "tactic 7\n" in printed
    report, _ = run("recorded", *command, env=env | new_pod("other"))
    assert {work["tool"] for work in report["work"]} == {"sglang-autotune"}


@pytest.mark.slow
def test_results_that_sglang_never_reads_are_not_recorded():
    folder = "SGLANG_CACHE_DIR:flashinfer/autotune/0.6.15/sm90/01ab"
    record(f"{folder}/rank_tp0_pp0_dp0.json", f"{folder}/runs/rank_tp0_pp0_dp0.20260101.json")
    assert [path.name for path in Path("recorded").rglob("rank_*")] == ["rank_tp0_pp0_dp0.json"]
