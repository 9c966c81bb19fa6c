"""A build's timeline in Chrome's trace format, which Perfetto opens."""

from collections.abc import Sequence

from build_farm.schedule.scheduler import Span
from kernelpkg.model.codec import Json


def trace_of(spans: Sequence[Span]) -> Json:
    """A process for each node, a thread for each of its lanes, and a slice for each task."""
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
