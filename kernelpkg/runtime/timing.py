"""Time GPU work as a server runs it: replayed from a CUDA graph, with its inputs not in L2."""

import statistics
from collections.abc import Callable, Mapping, Sequence

import torch

from kernelpkg.runtime.tuning_records import Device

_HEATS, _FINALS = 12, 60  # rounds for all runs, and then for those near the best
_CONTENDS = 1.1  # within this factor of the best is near
_FLUSHES_OF_L2 = 4  # long enough, too, for the host to stay ahead of the GPU


def describe(device: int) -> Device:
    properties = torch.cuda.get_device_properties(device)
    return Device(properties.name, str(properties.uuid))


def time_cold(runs: Mapping[str, Callable[[], object]], device: int) -> dict[str, float]:
    """Return each run's microseconds. The runs take turns, so clock drift affects all alike."""
    with torch.cuda.device(device):
        torch.cuda.synchronize()  # the inputs were made on another stream
        with torch.cuda.stream(torch.cuda.Stream()):  # type: ignore[no-untyped-call]
            size = _FLUSHES_OF_L2 * torch.cuda.get_device_properties(device).L2_cache_size
            flush = torch.zeros(size // 4, dtype=torch.float32, device="cuda")
            pool = torch.cuda.graph_pool_handle()
            graphs = {name: _capture(run, pool) for name, run in runs.items()}
            times = _race(graphs, flush, _HEATS)
            cutoff = min(times.values()) * _CONTENDS
            finalists = {name: graphs[name] for name in times if times[name] <= cutoff}
            return times | (_race(finalists, flush, _FINALS) if len(finalists) > 1 else {})


def _capture(run: Callable[[], object], pool: object) -> torch.cuda.CUDAGraph:
    """Capture `run` in a graph. `torch.cuda.graph` would empty the allocator's cache each time."""
    run()
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin(pool, capture_error_mode="thread_local")  # type: ignore[arg-type]
    try:
        run()
    finally:
        graph.capture_end()
    graph.replay()  # the first replay uploads it
    return graph


def _race(
    graphs: Mapping[str, torch.cuda.CUDAGraph], flush: torch.Tensor, rounds: int
) -> dict[str, float]:
    laps: dict[str, list[list[torch.Event]]] = {name: [] for name in graphs}
    for _ in range(rounds):
        for name, graph in graphs.items():
            start, end = lap = [torch.Event("cuda", enable_timing=True) for _ in range(2)]
            flush.sum()  # reading leaves no dirty lines for the timed work to write back
            start.record()
            graph.replay()
            end.record()
            laps[name].append(lap)
    torch.cuda.current_stream().synchronize()
    return {
        name: _middle_mean([1000 * start.elapsed_time(end) for start, end in own])
        for name, own in laps.items()
    }


def _middle_mean(samples: Sequence[float]) -> float:
    """Return the mean of the middle half: as robust as the median, and finer than a clock tick."""
    quarter = len(samples) // 4
    return round(statistics.fmean(sorted(samples)[quarter : len(samples) - quarter]), 3)
