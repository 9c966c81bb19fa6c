"""Microseconds per call, replayed from a CUDA graph and called eagerly."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

CALLS = 20  # in a graph, and twice as many in an eager burst
ROUNDS = 7
INPUT_SETS = 4  # calls take turns over these, so that only small inputs stay in L2

Inputs = Sequence[tuple[Any, ...]]


class Time(NamedTuple):
    graph: float
    eager: float

    def __str__(self) -> str:
        return f"{self.graph:.1f} / {self.eager:.1f}"

    def over(self, other: "Time") -> str:
        return f"{self.graph / other.graph:.2f} / {self.eager / other.eager:.2f}"


def measure(calls: Sequence[Callable[..., object]], inputs: Inputs) -> list[Time]:
    """The calls take turns and each keeps its best eager round, as a host's speed wanders."""
    graphs = [in_graph(call, inputs) for call in calls]
    rounds = [[eagerly(call, inputs) for call in calls] for _ in range(ROUNDS)]
    return [Time(graph, min(own)) for graph, *own in zip(graphs, *rounds, strict=True)]


def in_graph(call: Callable[..., object], inputs: Inputs) -> float:
    call(*inputs[0])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        graph.capture_begin()
        _burst(call, inputs, CALLS)
        graph.capture_end()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(ROUNDS + 1)]
    for event in events:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    del graph
    torch.cuda.empty_cache()
    return statistics.median(map(torch.cuda.Event.elapsed_time, events, events[1:])) * 1e3 / CALLS


def eagerly(call: Callable[..., object], inputs: Inputs) -> float:
    """Wall time for calls made back to back, so the slower of the host and the GPU."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    _burst(call, inputs, 2 * CALLS)
    torch.cuda.synchronize()
    return (time.perf_counter() - start) * 1e6 / (2 * CALLS)


def copy_bandwidth() -> float:
    """Bytes read plus bytes written per microsecond, in a copy of 1 GiB."""
    source = torch.randn(2**28, device="cuda")
    return 2 * source.nbytes / min(*measure([torch.empty_like(source).copy_], [(source,)]))


def print_header(title: str, *columns: str) -> None:
    print(f"\n{title}\n")
    print_row(*columns)
    print_row(*["---"] * len(columns))


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def _burst(call: Callable[..., object], inputs: Inputs, calls: int) -> None:
    for i in range(calls):
        call(*inputs[i % len(inputs)])
