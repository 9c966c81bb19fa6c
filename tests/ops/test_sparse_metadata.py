import random

import pytest
import torch

from kernelpkg.errors import InputError
from kernelpkg.ops import sparse_metadata
from tests.ops import reference


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def batch(query_lens, selections, pages, page_size, block_size):
    """Selections repeat, pad and reach past the query; some pages are missing."""
    query_lens = ints(query_lens)
    offsets = torch.cat([ints([0]), query_lens.cumsum(0).int()])
    seq_lens = torch.randint(pages * page_size + 9, query_lens.shape, dtype=torch.int32)
    blocks = pages * page_size // block_size
    selected = torch.randint(-2, blocks + 2, (int(offsets[-1]), selections), dtype=torch.int32)
    table = torch.randperm(len(query_lens) * pages, dtype=torch.int32).view(-1, pages)
    return selected, offsets, seq_lens, table.masked_fill(torch.rand(table.shape) < 0.05, -1)


def check(inputs, device, block_size, page_size, group_size):
    result = sparse_metadata(
        *(tensor.to(device) for tensor in inputs),
        block_size=block_size,
        page_size=page_size,
        group_size=group_size,
    )
    assert [t.dtype for t in result] == [torch.int32, torch.uint8, *[torch.int32] * 3]
    groups = reference.sparse_metadata(*inputs, block_size, page_size, group_size)
    rows, capacity = result.blocks.shape
    end = int(inputs[1][-1])
    groups += [(end, [], [], 0)] * (rows - len(groups))
    assert result.group_offsets.tolist() == [first for first, *_ in groups] + [end]
    assert result.counts.tolist() == [len(blocks) for _, blocks, _, _ in groups]
    assert result.blocks.tolist() == [b + [-1] * (capacity - len(b)) for _, b, _, _ in groups]
    assert result.masks.tolist() == [m + [0] * (capacity - len(m)) for _, _, m, _ in groups]
    assert result.kv_lens.tolist() == [kv_len for *_, kv_len in groups]


def test_small_worked_example(device):
    # The queries are tokens 11 to 13 of one request. Block 3 holds tokens 12 to 15.
    inputs = [[2, 0], [0, -1], [1, 1]], [0, 3], [14], [[7, 5]]
    tables = sparse_metadata(*(ints(i).to(device) for i in inputs), block_size=4, page_size=8)
    assert tables.counts.tolist() == [4]
    assert tables.blocks[0, :5].tolist() == [14, 15, 10, 11, -1]
    assert tables.masks[0, :5].tolist() == [0b011, 0b100, 0b001, 0b110, 0]
    assert tables.kv_lens.tolist() == [14]
    assert tables.group_offsets.tolist() == [0, 3]


@pytest.mark.parametrize("group_size", range(1, 9))
def test_small_ragged_batches(device, group_size):
    rng = random.Random(group_size)
    for _ in range(8):
        block_size = rng.choice([1, 3, 4, 16, 64])
        page_size = block_size * rng.choice([1, 2, 5])
        query_lens = [rng.choice([0, 1, 1, 7, 8, 9, 20]) for _ in range(rng.randrange(9))] + [3]
        selections, pages = rng.choice([0, 1, 5, 32, 70]), rng.choice([1, 6, 33, 700])
        inputs = batch(query_lens, selections, pages, page_size, block_size)
        check(inputs, device, block_size, page_size, group_size)


@pytest.mark.parametrize(
    ("query_lens", "selections", "pages"),
    [([8, 30, 1], 512, 16384), ([9, 3], 2048, 512), ([1, 0, 2] * 900, 3, 4), ([3000], 64, 512)],
    ids=["a million tokens", "many selections", "many requests", "prefill"],
)
def test_large_batches(device, query_lens, selections, pages):
    check(batch(query_lens, selections, pages, 64, 4), device, 4, 64, 8)


def test_rows_after_the_last_request_are_padding(device):
    selected, *rest = batch([3, 9], 6, 10, 16, 16)
    check((torch.cat([selected, selected]), *rest), device, 16, 16, 4)


def test_int64_and_strided_inputs(device):
    selected, offsets, seq_lens, table = batch([3, 9], 6, 10, 16, 16)
    selected = selected.long().index_fill(1, torch.tensor(0), 2**32 + 1)
    check((selected, offsets.long(), seq_lens, table.T.contiguous().T), device, 16, 16, 8)


def test_small_nonsense_stays_inside_the_tensors(device):
    selected, _, _, table = batch([5, 5, 5], 6, 10, 16, 16)
    offsets, seq_lens = ints([-7, 2**31 - 1, 4, 99]), ints([2**31 - 1, 50, -(2**31)])
    inputs = (t.to(device) for t in (selected, offsets, seq_lens, table))
    tables = sparse_metadata(*inputs, block_size=16)
    assert set(tables.blocks.flatten().tolist()) <= {-1, *table.flatten().tolist()}
    assert 0 <= tables.group_offsets.min() <= tables.group_offsets.max() <= 15


@pytest.mark.parametrize(
    ("query_lens", "selections", "pages"),
    [([0, 0], 4, 4), ([], 4, 4), ([9], 4, 2**19), ([9], 3000, 99)],
)
def test_what_the_kernel_cannot_do_is_still_right(any_device, query_lens, selections, pages):
    check(batch(query_lens, selections, pages, 4, 4), any_device, 4, 4, 8)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"selected": torch.zeros(3, 2)}, "selected must be int32 or int64"),
        ({"selected": ints([1])}, "selected must be 2-dimensional"),
        ({"seq_lens": ints([9]).to("meta")}, "seq_lens is on meta"),
        ({"seq_lens": ints([9, 9])}, "needs 1 seq_lens and 2 query_offsets"),
        ({"page_size": 6}, "cannot be cut into blocks of 4"),
        ({"block_size": 0}, "cannot be cut into blocks of 0"),
        ({"page_size": 2**27}, "must span 1 to"),
        ({"group_size": 9}, "group_size must be 1 to 8"),
    ],
)
def test_bad_input_is_named(change, message):
    names = "selected", "query_offsets", "seq_lens", "page_table"
    arguments = dict(zip(names, batch([3], 2, 4, 4, 4), strict=True), block_size=4)
    with pytest.raises(InputError, match=message):
        sparse_metadata(**arguments | change)
