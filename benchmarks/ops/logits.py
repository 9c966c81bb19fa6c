"""The inputs that the top-k benchmarks share."""

import itertools
from collections.abc import Iterator

import torch

from benchmarks.ops.timing import INPUT_SETS, Inputs

COLUMNS = 152064  # a vocabulary


def top_k_cases(dtype: torch.dtype) -> Iterator[tuple[int, int, Inputs]]:
    """Yield the rows, the k and the sets of arguments for each line of a table."""
    for rows, k in itertools.product((1, 8, 64, 256), (8, 64, 1024)):
        logits = (torch.randn(rows, COLUMNS, device="cuda", dtype=dtype) for _ in range(INPUT_SETS))
        yield rows, k, [(x, k) for x in logits]
