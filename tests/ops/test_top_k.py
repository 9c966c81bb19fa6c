import math
import random

import pytest
import torch

from kernelpkg.errors import InputError
from kernelpkg.ops import top_k, topk, topk_plan
from kernelpkg.ops.tensors import MAX_SHARED_BYTES
from kernelpkg.ops.topk_plan import Shape
from tests.ops import reference
from tests.ops.reference import FLOATS


def sprinkle(x, values, share):
    values = torch.tensor(values)
    return torch.where(torch.rand(x.shape) < share, values[torch.randint(len(values), x.shape)], x)


ROWS = {
    "normal": torch.randn,
    "negative": lambda n: -torch.rand(n) - 1,
    "probabilities": lambda n: (4 * torch.randn(n)).softmax(0),
    "constant": torch.ones,
    "ascending": lambda n: torch.linspace(-9, 9, n),
    "descending": lambda n: torch.linspace(9, -9, n),
    "three values": lambda n: torch.randint(3, (n,)).float(),
    "zeros of both signs": lambda n: sprinkle(-torch.rand(n), [0.0, -0.0], 0.3),
    "subnormal": lambda n: torch.randint(-99, 99, (n,)) * 2.0**-133,
    "masked": lambda n: sprinkle(torch.randn(n), [-math.inf], 0.9999),
    "one outlier": lambda n: torch.zeros(n).index_fill(0, torch.tensor(n // 2), 6e4),
    "special": lambda n: sprinkle(torch.randn(n), [math.nan, math.inf, -math.inf], 0.001),
    "all NaN": lambda n: torch.full((n,), math.nan),
    "best at the ends": lambda n: torch.linspace(-9, 9, n).abs(),
    "runs": lambda n: torch.randn(n // 50 + 1).repeat_interleave(50)[:n],
}


def hard_rows(columns, dtype, device):
    return torch.stack([make(columns) for make in ROWS.values()]).to(device, dtype)


def check(x, k, run=top_k, expected=None):
    values, indices = run(x, k)
    expected_bits, expected_indices = expected or reference.top_k(x, k)
    assert (values.dtype, indices.dtype) == (x.dtype, torch.int64)
    assert values.is_contiguous() and indices.is_contiguous()
    wrong = (indices.cpu() != expected_indices).any(-1).nonzero().tolist()
    assert not wrong, f"rows {wrong} of {tuple(x.shape)}, k={k}"
    assert torch.equal(reference.bits(values), expected_bits)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("columns", "k"), [(1, 1), (7, 7), (300, 8), (2048, 2048), (20011, 64)])
def test_small_hard_rows(device, dtype, columns, k):
    check(hard_rows(columns, dtype, device), k)


@pytest.mark.parametrize("dtype", FLOATS)
def test_a_vocabulary(device, dtype):
    x = hard_rows(152064, dtype, device)
    values, indices = reference.top_k(x, 2048)
    for k in (1, 32, 33, 50, 129, 1024, 2048):
        check(x, k, expected=(values[:, :k], indices[:, :k]))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("columns", [5, 9001, 152063, 2**20])
def test_every_variant_gives_the_same_result(kernels_only, dtype, columns):
    x = hard_rows(columns, dtype, "cuda")
    values, indices = reference.top_k(x, 2048)
    for k in {min(k, columns) for k in (1, 64, 700, 2048)}:
        for variant in topk_plan.variants(topk.describe_gpu(0), Shape(dtype, *x.shape, k)):
            expected = values[:, :k], indices[:, :k]
            check(x, k, lambda x, k, variant=variant: topk.launch(x, k, variant), expected)


@pytest.mark.parametrize("k", [4096, 4097, 9000])
def test_ties_keep_their_order_in_a_long_result(any_device, k):
    check(hard_rows(9000, torch.float32, any_device), k)


def test_random_shapes_strides_and_alignments(device):
    rng = random.Random(1)
    for _ in range(60 if device == "cpu" else 400):
        columns = int(2 ** rng.uniform(0, 16))
        k = int(2 ** rng.uniform(0, math.log2(min(columns, 2048) + 1)))
        skip, step = rng.randrange(9), rng.choice([1, 1, 1, 2])
        width = skip + columns * step + rng.randrange(9)
        rows = [make(width) for make in rng.choices(list(ROWS.values()), k=rng.randint(1, 5))]
        x = torch.stack(rows).to(device, rng.choice(FLOATS))
        check(x[:, skip::step][:, :columns], k)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("columns", [100, 3000, 30000])
def test_nans_tie_whatever_their_sign_and_payload(device, dtype, columns):
    any_bits = torch.randint(256, (4, columns * dtype.itemsize), dtype=torch.uint8)
    x = any_bits.view(dtype).to(device)
    for k in (20, min(columns, 2000)):
        check(x, k)


def test_any_number_of_rows_and_dimensions(device):
    check(torch.randn(70001, 19, device=device), 3)
    check(torch.randn(5000, device=device), 9)
    check(torch.randn(3, 4, 5000, device=device).transpose(0, 1), 9)
    check(torch.randn(5000, 6, device=device).T, 9)
    check(torch.randn(5000, device=device).expand(3, -1), 9)


def test_it_is_torch_topk_where_nothing_ties(device):
    x = torch.randperm(60000, device=device).view(3, -1).float()
    for ordered in (True, False):
        assert all(map(torch.equal, top_k(x, 40, sorted=ordered), torch.topk(x, 40)))


@pytest.mark.parametrize(
    ("shape", "k", "dtype"),
    [
        ((2, 9000), 2049, torch.float32),
        ((1, 2**20 + 1), 5, torch.bfloat16),
        ((2, 9000), 5, torch.float64),
        ((2, 9000), 5, torch.int32),
        ((2, 9000), 0, torch.float32),
        ((0, 9000), 5, torch.float32),
        ((2, 3, 0), 0, torch.float32),
    ],
)
def test_what_the_kernel_cannot_do_is_still_right(any_device, shape, k, dtype):
    check((99 * torch.randn(shape)).to(any_device, dtype), k)


@pytest.mark.parametrize(("shape", "k"), [((2, 5), 6), ((2, 5), -1), ((), 1)])
def test_an_impossible_k_is_refused(shape, k):
    with pytest.raises(InputError, match=f"cannot take the top {k} of"):
        top_k(torch.zeros(shape), k)


@pytest.mark.parametrize("dtype", FLOATS)
def test_every_layout_fits_in_shared_memory(dtype):
    for columns in [*range(1, 2**20, 4093), 2**20]:
        for k in (1, 63, 64, 65, 1025, 2048):
            layout = topk_plan.layout(Shape(dtype, 1, columns, min(k, columns)), 1024)
            assert layout.shared_bytes <= MAX_SHARED_BYTES


def test_a_gpu_without_clusters_is_never_given_one():
    gpu = topk_plan.Gpu(multiprocessors=108, has_clusters=False)
    chosen = topk_plan.variants(gpu, Shape(torch.float32, 1, 2**20, 8))
    assert {variant.blocks for variant in chosen} == {1}
