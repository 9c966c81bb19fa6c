"""Choose the fastest launch variant for each bucket: a batch size that a server captures."""

import numbers
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

from kernelpkg import log
from kernelpkg.errors import InputError
from kernelpkg.runtime import torch_state
from kernelpkg.runtime.module import Module
from kernelpkg.runtime.tuning_records import Results, Times, TuningRecords

# A bucket's variants. The first is the default.
Variants = Mapping[int, Sequence[str]]
Measure = Callable[[int, Sequence[str]], Times]

# A variant must beat the default by this fraction. A smaller gain may be noise.
MARGIN = 0.01


def capture_buckets(sizes: Iterable[int], limit: int | None = None) -> list[int]:
    """Return the distinct batch sizes up to `limit`, sorted."""
    if not isinstance(sizes, Iterable):
        raise InputError(f"{sizes!r} is not a list of batch sizes", "give one like [1, 2, 4, 8]")
    sizes = list(sizes)
    for size in sizes if limit is None else (*sizes, limit):
        if not isinstance(size, numbers.Integral) or size < 1:
            raise InputError(f"{size!r} is not a batch size", "give whole numbers from 1 up")
    return sorted({int(size) for size in sizes if limit is None or size <= limit})


def tune(
    module: Module | None,
    key: str,
    variants: Variants,
    make_run: Callable[[int, str], Callable[[], object]],
    device: int,
    group: Any = None,
) -> dict[int, str]:
    """Return each bucket's best variant, from a record or else timed on `device`.

    `key` names all else that the times depend on. `make_run(bucket, variant)` is what to time.
    This is a collective. If any rank passes None for `module`, all tune nothing and return {}.
    """
    if torch_state.capturing_stream() is not None:
        raise InputError("cannot tune in a CUDA graph capture", "tune before capturing")
    if module is None or not module.ready:
        return tune_with(None, variants, lambda _bucket, _names: {}, group)
    from kernelpkg.runtime import timing  # brings torch

    acquisition = module._acquisition
    bundle = acquisition.require().bundle
    records = TuningRecords(acquisition.settings, bundle, timing.describe(device), key)

    def measure(bucket: int, names: Sequence[str]) -> Times:
        return timing.time_cold({name: make_run(bucket, name) for name in names}, device)

    return tune_with(records, variants, measure, group)


def tune_with(
    records: TuningRecords | None, variants: Variants, measure: Measure, group: Any = None
) -> dict[int, str]:
    """Do what `tune` does, with the given records and timing function."""
    known = usable([*records.own(), *records.shipped()], variants) if records else {}
    lacking = torch_state.gather(sorted(variants.keys() - known) if records else None, group)
    buckets = to_measure(variants, lacking)
    if records is None or buckets is None:
        log.warn("nothing is tuned, because the module is not ready on every rank")
        return {}
    if buckets:
        log.info(f"tuning {len(buckets)} of {len(variants)} batch sizes")
    measured = {bucket: measure(bucket, variants[bucket]) for bucket in buckets}
    records.save(measured)
    results = known | measured
    return {bucket: best(results[bucket], variants[bucket][0]) for bucket in sorted(variants)}


def usable(records: Sequence[Results], variants: Variants) -> dict[int, Times]:
    """Return each bucket's times from the first record that has exactly these variants."""
    return {
        bucket: times
        for results in reversed(records)
        for bucket, times in results.items()
        if bucket in variants and times.keys() == set(variants[bucket])
    }


def to_measure(
    buckets: Iterable[int], lacking: Collection[Collection[int] | None]
) -> list[int] | None:
    """Return the buckets that any rank lacks. All ranks time them, so no collective hangs."""
    if None in lacking:
        return None
    return sorted(set(buckets) & {bucket for own in lacking for bucket in own or ()})


def best(times: Times, default: str) -> str:
    fastest = min(sorted(times), key=times.__getitem__)
    return fastest if times[fastest] < times[default] * (1 - MARGIN) else default
