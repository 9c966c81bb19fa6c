"""Write a build's timeline in Chrome's trace format, which Perfetto opens."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from build_farm.schedule.scheduler import Span
from kernelpkg.files import writing_to
from kernelpkg.model.codec import Json


@contextmanager
def tracing(spans: Sequence[Span], path: Path | None) -> Iterator[None]:
    """Write `spans` to `path` after the block, and before it too, so a bad path fails at once."""

    def write() -> None:
        if path:
            with writing_to(path):
                path.write_text(json.dumps(_events(spans)))

    write()
    try:
        yield
    finally:
        write()


def _events(spans: Sequence[Span]) -> Json:
    """Return the trace: a process for each node, a thread for each lane, a slice for each task."""
    origin = min((span.start for span in spans), default=0)
    nodes = {name: n for n, name in enumerate(dict.fromkeys(span.node for span in spans), 1)}
    events: list[Json] = [
        {"ph": "M", "name": "process_name", "pid": number, "args": {"name": name}}
        for name, number in nodes.items()
    ]
    for span in sorted(spans, key=lambda span: span.start):
        details: Json = {"cell": span.cell, "source": span.name, "result": span.result}
        if span.usage:
            details["cpu_seconds"] = round(span.usage.cpu_seconds, 3)
            details["memory"] = span.usage.memory
        events.append(
            {
                "ph": "X",
                "name": f"{span.stage.name.lower()} {span.name.rpartition('/')[2]}",
                "cat": span.stage.name.lower(),
                "pid": nodes[span.node],
                "tid": span.lane + 1,
                "ts": round((span.start - origin) * 1e6),
                "dur": int((span.end - span.start) * 1e6),
                "args": details,
            }
        )
    return {"traceEvents": events, "displayTimeUnit": "ms"}
