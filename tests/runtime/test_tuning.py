"""The tuner's decisions and records. The clock is a table, since only `timing` needs a GPU."""

import shutil

import pytest
import torch

from kernelpkg.errors import InputError
from kernelpkg.model.bundle import seal
from kernelpkg.model.host import Target
from kernelpkg.runtime import timing, tuning
from kernelpkg.runtime.tuning_records import Device, TuningRecords
from kernelpkg.settings import load_settings
from tests.support.ranks import run_ranks

VARIANTS = {1: ["narrow", "wide"], 8: ["narrow", "wide"]}
HERE, TWIN = Device("H200", "GPU-1"), Device("H200", "GPU-2")


def tune(device=HERE, winner="wide", variants=VARIANTS, sources="a", key="k=8"):
    """The choices, and the buckets that were measured."""
    measured = []

    def measure(bucket, names):
        measured.append(bucket)
        return {name: 1.0 if name == winner else 2.0 for name in names}

    bundle = seal("op", {"kind": "cubin", "sources": sources}, Target(), {})
    chosen = tuning.tune_with(
        TuningRecords(load_settings(), bundle, device, key), variants, measure
    )
    return set(chosen.values()), measured


def test_buckets_are_sorted_without_repeats_or_sizes_above_the_limit():
    assert tuning.capture_buckets(iter([8, 1, 512, 8, 256, 2]), 256) == [1, 2, 8, 256]
    for bad in (0, 1.5, "4"):
        with pytest.raises(InputError, match="not a batch size"):
            tuning.capture_buckets([1, bad])
        with pytest.raises(InputError, match="not a batch size"):
            tuning.capture_buckets([1], bad)
    with pytest.raises(InputError, match="not a list of batch sizes"):
        tuning.capture_buckets(None)


def test_the_default_stays_unless_it_is_clearly_beaten():
    assert tuning.best({"default": 10.0, "other": 9.95}, "default") == "default"
    assert tuning.best({"default": 10.0, "other": 9.8, "third": 9.7}, "default") == "third"


def test_the_next_start_measures_only_what_is_new():
    assert tune() == ({"wide"}, [1, 8])
    assert tune(winner="narrow") == ({"wide"}, [])
    assert tune(variants={4: ["narrow", "wide"]}) == ({"wide"}, [4])
    assert tune() == ({"wide"}, [])


@pytest.mark.parametrize(
    "change",
    [
        {"sources": "b"},
        {"key": "k=9"},
        {"device": Device("H100", "GPU-1")},
        {"variants": {bucket: ["narrow", "wide", "new"] for bucket in VARIANTS}},
    ],
)
def test_a_stale_record_is_measured_again(change, monkeypatch):
    monkeypatch.setenv("KERNELPKG_SHIPPED_TUNING", "1")
    tune()
    assert tune(**change)[1] == [1, 8]


@pytest.mark.parametrize(
    "damage", [lambda _: b"", lambda data: data[:-9], lambda data: data.replace(b":2.0", b":0.5")]
)
def test_a_damaged_record_is_measured_again(damage, cache, caplog):
    tune()
    (record,) = cache.glob("tuning/op/*/*/*/*.json")
    record.write_bytes(damage(record.read_bytes()))
    assert tune() == ({"wide"}, [1, 8])
    assert "a tuning record is ignored" in caplog.text
    assert tune()[1] == []


def test_shipped_results_are_a_choice_and_local_ones_outrank_them(cache, tmp_path, monkeypatch):
    tune(TWIN, winner="wide")
    monkeypatch.setenv("KERNELPKG_PATH", str(shutil.move(cache, tmp_path / "image")))
    monkeypatch.setenv("KERNELPKG_SHIPPED_TUNING", "1")
    assert tune(winner="narrow") == ({"wide"}, [])
    assert not cache.exists()
    monkeypatch.delenv("KERNELPKG_SHIPPED_TUNING")
    assert tune(winner="narrow") == ({"narrow"}, [1, 8])
    monkeypatch.setenv("KERNELPKG_SHIPPED_TUNING", "1")
    assert tune() == ({"narrow"}, [])


def test_ranks_decide_together(tmp_path):
    script = """
        from kernelpkg.model.bundle import seal
        from kernelpkg.model.host import Target
        from kernelpkg.runtime.tuning import tune_with
        from kernelpkg.runtime.tuning_records import Device, TuningRecords
        from kernelpkg.settings import load_settings

        def main(rank, join):
            bundle = seal("op", {"kind": "cubin"}, Target(), {})
            store = TuningRecords(load_settings(), bundle, Device("H200", str(rank)), "key")
            store.save({bucket: {"a": 1.0} for bucket in [(1, 2, 4), (1,)][rank]})
            join()

            def tune(store, buckets):
                measured = []
                def measure(bucket, names):
                    dist.barrier()  # hangs unless every rank measures
                    measured.append(bucket)
                    return {"a": 1.0}
                return [list(tune_with(store, dict.fromkeys(buckets, "a"), measure)), measured]

            return [tune(store, (1, 2, 4)), tune(store, (1, 2, 4)), tune([None, store][rank], [8])]
    """
    expected = [[[1, 2, 4], [2, 4]], [[1, 2, 4], []], [[], []]]
    assert run_ranks(script, 2, tmp_path) == [expected, expected]


@pytest.mark.gpu
def test_tuning_on_a_gpu_finds_the_faster_launch_and_remembers_it(probes):
    x = torch.zeros(1 << 22, device="cuda")
    made = []

    def make_run(bucket, threads):
        made.append(threads)
        size = bucket << 20
        return lambda: probes.kernels.add[size // int(threads), int(threads)](x, x, 1, size)

    variants = dict.fromkeys((1, 4), ("8", "256"))
    for _ in range(2):
        assert tuning.tune(probes, "add", variants, make_run, 0) == {1: "256", 4: "256"}
        assert len(made) == 4
    assert 1 < timing.time_cold({"add": make_run(1, "256")}, 0)["add"] < 1000
