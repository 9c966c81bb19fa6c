"""A start's counts and seconds, in Prometheus's text format."""

from collections import Counter
from collections.abc import Iterator, Mapping

from kernelpkg.capture.verdict import Report

Labels = tuple[tuple[str, str], ...]

_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "\n": "\\n"})


def render(report: Report | None, settled: float | None, push: Mapping[str, str | None]) -> bytes:
    """Return the metrics. Before there is a report, they say only that it has not settled."""
    lines = [*_gauge("start_settled", "1 once the start has settled.", {(): settled is not None})]
    if settled is not None:
        lines += _gauge("start_seconds", "How long the start took to settle.", {(): settled})
    if report:
        lines += _of_report(report)
    if push:
        lines += _gauge("push_failed", "1 if the last push failed.", {(): bool(push["error"])})
    return "".join(f"{line}\n" for line in lines).encode(errors="replace")


def _of_report(report: Report) -> Iterator[str]:
    entries: dict[Labels, float] = {
        (("cache", usage.adapter.name), ("state", state)): count
        for usage in report.caches
        for state, count in (
            ("seeded", usage.seeded),
            ("served", usage.served),
            ("added", len(usage.added)),
        )
        if count is not None
    }
    work = [((("tool", w.tool), ("verb", w.verb)), w.seconds or 0) for w in report.work]
    work += (
        ((("tool", event.name.partition("/")[0]), ("verb", "compiled")), event.seconds)
        for event in report.modules
        if event.outcome == "compiled"
    )
    counts: Counter[Labels] = Counter(labels for labels, _ in work)
    seconds = {key: sum(s for labels, s in work if labels == key) for key in counts}
    modules: Counter[Labels] = Counter((("outcome", e.outcome),) for e in report.modules)
    yield from _gauge("start_warm", "1 if the start is warm.", {(): report.is_warm})
    yield from _gauge("cache_entries", "Entries of each cache.", entries)
    yield from _gauge("modules", "Modules that the command asked for.", modules)
    yield from _gauge(
        "unused_modules", "Modules that were named and not used.", {(): len(report.unused)}
    )
    yield from _gauge("work_items", "What was compiled, tuned or fetched.", counts)
    yield from _gauge("work_seconds", "The time of that work, where it is known.", seconds)


def _gauge(name: str, meaning: str, samples: Mapping[Labels, float]) -> Iterator[str]:
    yield f"# HELP kernelpkg_{name} {meaning}"
    yield f"# TYPE kernelpkg_{name} gauge"
    for labels, value in samples.items():
        pairs = ",".join(f'{key}="{text.translate(_ESCAPES)}"' for key, text in labels)
        yield f"kernelpkg_{name}{f'{{{pairs}}}' * bool(pairs)} {round(float(value), 2):.12g}"
