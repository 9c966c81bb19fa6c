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
    for job, node, lane, start, end, outcome in sorted(spans, key=lambda span: span.start):
        details: Json = {"cell": job.cell, "source": job.name, "result": "interrupted"}
        if outcome:
            details["result"] = outcome.failure.kind if outcome.failure else "ok"
            details["cpu_seconds"] = round(outcome.usage.cpu_seconds, 3)
            details["memory"] = outcome.usage.memory
        events.append(
            {
                "ph": "X",
                "name": f"{job.stage.name.lower()} {job.name.rpartition('/')[2]}",
                "cat": job.stage.name.lower(),
                "pid": nodes[node],
                "tid": lane + 1,
                "ts": round((start - origin) * 1e6),
                "dur": int((end - start) * 1e6),
                "args": details,
            }
        )
    return {"traceEvents": events, "displayTimeUnit": "ms"}
