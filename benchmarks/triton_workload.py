"""The workload of triton_cache.py: transformer blocks in Triton, at a server's range of shapes."""

import itertools
import json
import sys
import time
from pathlib import Path

STARTED = time.time()

import torch  # noqa: E402
import triton  # noqa: E402
import triton.language as tl  # noqa: E402


@triton.jit
def rms_norm(x, out, width: tl.constexpr):
    at = tl.program_id(0) * width + tl.arange(0, width)
    row = tl.load(x + at).to(tl.float32)
    tl.store(out + at, row * tl.rsqrt(tl.sum(row * row) / width + 1e-6))


@triton.jit
def linear(x, w, out, n: tl.constexpr, k: tl.constexpr, tile: tl.constexpr, silu: tl.constexpr):
    rows = tl.program_id(0) * tile + tl.arange(0, tile)
    columns = tl.program_id(1) * 128 + tl.arange(0, 128)
    total = tl.zeros((tile, 128), tl.float32)
    for start in range(0, k, 64):
        inner = start + tl.arange(0, 64)
        a = tl.load(x + rows[:, None] * k + inner[None, :])
        total = tl.dot(a, tl.load(w + inner[:, None] * n + columns[None, :]), total)
    if silu:
        total *= tl.sigmoid(total)
    tl.store(out + rows[:, None] * n + columns[None, :], total)


@triton.jit
def attention(x, out, tokens, width: tl.constexpr, head: tl.constexpr, tile: tl.constexpr):
    rows = tl.program_id(0) * tile + tl.arange(0, tile)
    columns = tl.program_id(1) * head + tl.arange(0, head)
    queries = tl.load(x + rows[:, None] * width + columns[None, :])
    peak = tl.full((tile,), -float("inf"), tl.float32)
    mass = tl.zeros((tile,), tl.float32)
    total = tl.zeros((tile, head), tl.float32)
    for start in range(0, tokens, 64):
        others = start + tl.arange(0, 64)
        keys = tl.load(x + others[:, None] * width + columns[None, :])
        scores = tl.dot(queries, tl.trans(keys)) / head
        scores = tl.where(others[None, :] <= rows[:, None], scores, -float("inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights, decay = tl.exp(scores - higher[:, None]), tl.exp(peak - higher)
        mass = mass * decay + tl.sum(weights, 1)
        total = tl.dot(weights.to(keys.dtype), keys, total * decay[:, None])
        peak = higher
    tl.store(out + rows[:, None] * width + columns[None, :], total / mass[:, None])


def block(x: torch.Tensor, weight: torch.Tensor, head: int, tile: int) -> torch.Tensor:
    tokens, width = x.shape
    a, b = torch.empty_like(x), torch.empty_like(x)
    rms_norm[(tokens,)](x, a, width)
    attention[(tokens // tile, width // head)](a, b, tokens, width, head, tile)
    linear[(tokens // tile, width // 128)](b, weight, a, width, width, tile, True)
    linear[(tokens // tile, width // 128)](a, weight, b, width, width, tile, False)
    return b


def main() -> None:
    hits: list[bool] = []
    triton.knobs.compilation.listener = lambda **event: hits.append(event["cache_hit"])
    torch.manual_seed(0)
    models = [
        (torch.randn(256, width).to(dtype).cuda(), torch.randn(width, width).to(dtype).cuda(), head)
        for width, head in ((1024, 64), (2048, 128))
        for dtype in (torch.float16, torch.bfloat16)
    ]
    began = time.time()
    results = [block(*model, tile) for model, tile in itertools.product(models, (32, 64))]
    checksum = sum(result.cpu().double().sum().item() for result in results)
    ended = time.time()
    times = {"work": ended - began, "script": ended - STARTED, "ended": ended}
    report = times | {"compiles": hits.count(False), "checksum": checksum}
    Path(sys.argv[1]).write_text(json.dumps(report))


if __name__ == "__main__":
    main()
