import math
import random

import pytest
import torch

from kernelpkg.errors import InputError
from kernelpkg.ops import moe_combine, moe_dispatch, moe_route
from tests.ops import reference
from tests.ops.reference import FLOATS

DEFAULTS = {
    "scoring": "softmax",
    "bias": None,
    "groups": 1,
    "top_groups": 1,
    "renormalize": True,
    "scale": 1.0,
}


def check_route(logits, k, **options):
    weights, experts = moe_route(logits, k, **options)
    expected_weights, expected_experts = reference.route(logits, k, **DEFAULTS | options)
    torch.testing.assert_close(experts.cpu(), expected_experts)
    torch.testing.assert_close(
        weights.cpu(), expected_weights, atol=1e-30, rtol=1e-5, equal_nan=True
    )
    return weights


def check_dispatch(x, experts, num_experts):
    result = moe_dispatch(x, experts, num_experts)
    tokens, offsets, slots = reference.dispatch(experts, num_experts)
    assert result.offsets.tolist() == offsets
    assert result.slots.flatten().tolist() == slots
    assert (result.offsets.dtype, result.slots.dtype) == (torch.int32, torch.int32)
    assert torch.equal(reference.bits(result.tokens), reference.bits(x)[tokens])


def check_combine(y, slots, weights):
    expected = reference.combine(y, slots, weights).to(y.dtype)
    torch.testing.assert_close(moe_combine(y, slots, weights).cpu(), expected)


@pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
@pytest.mark.parametrize("biased", [False, True])
def test_small_random_routings(device, scoring, biased):
    rng = random.Random(2)
    for experts in (1, 2, 8, 31, 60, 64, 65, 128, 160, 256, 257, 288, 384, 385, 511, 512) * 2:
        groups = rng.choice([g for g in range(1, 33) if experts % g == 0])
        top_groups = rng.randint(1, groups)
        k = rng.randint(1, min(experts // groups * top_groups, rng.choice([8, 32])))
        logits = 3 * torch.randn(rng.randint(1, 9), experts)
        logits[0] = logits[0].round()  # ties
        check_route(
            logits.to(device, rng.choice(FLOATS)),
            k,
            scoring=scoring,
            bias=(torch.randn(experts) / 9).to(device, rng.choice(FLOATS)) if biased else None,
            groups=groups,
            top_groups=top_groups,
            renormalize=rng.random() < 0.5,
            scale=rng.choice([1.0, 2.5]),
        )


@pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
def test_deepseek_routing_of_many_tokens(device, scoring):
    logits = torch.randn(2001, 512, device=device).bfloat16()[:, ::2]
    bias = torch.randn(512, device=device)[::2] / 9
    check_route(logits, 8, scoring=scoring, bias=bias, groups=8, top_groups=4, scale=2.5)


@pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
@pytest.mark.parametrize("biased", [False, True])
def test_small_special_logits_still_give_distinct_experts(device, scoring, biased):
    values = torch.tensor([0.0, -0.0, 1.0, -math.inf, math.inf, math.nan, -math.nan])
    mixed = [values[torch.randint(n, (3, 96))] for n in range(1, 8)]
    masked = torch.full((2, 96), -math.inf).index_fill(1, torch.tensor(95), 0)
    logits = torch.cat([*mixed, masked, values[:, None].expand(-1, 96)]).to(device)
    bias = torch.zeros(96, device=device) if biased else None
    check_route(logits, 20, scoring=scoring, bias=bias)
    check_route(logits, 20, scoring=scoring, bias=bias, groups=6, top_groups=2)


def test_a_repeated_routing_follows_its_arguments_and_keeps_its_checks(device):
    logits, bias = torch.randn(5, 128, device=device), torch.randn(128, device=device) / 9
    changes = [
        {},
        {"scale": 2, "renormalize": False},
        {"scoring": "sigmoid"},
        {"bias": torch.nn.Parameter(bias[:64])},
        {"bias": bias[::2].half()},
        {"groups": 4, "top_groups": 1},
        {"groups": 4, "top_groups": 2},
    ]
    with torch.no_grad():
        for part in (logits[:, :64].contiguous(), logits[:, ::2], logits[:, 64:].bfloat16()) * 2:
            for options in changes:
                check_route(part, 4, **options)
    with pytest.raises(InputError, match="128 entries for 64 experts"):
        moe_route(logits[:, :64], 4, bias=bias)
    assert moe_route(logits[:, :64].requires_grad_(), 4)[0].requires_grad


def test_scores_that_vanish_renormalize_to_zero(device):
    weights = check_route(torch.full((2, 16), -1e4, device=device), 4, scoring="sigmoid")
    assert weights.eq(0).all()


@pytest.mark.parametrize(
    ("tokens", "k", "num_experts", "hidden"),
    [(1, 1, 1, 8), (3, 8, 512, 16), (37, 2, 8, 4104), (300, 6, 60, 64)],
)
def test_small_dispatches(device, tokens, k, num_experts, hidden):
    x = torch.randn(tokens, hidden, device=device).bfloat16()
    for low, high in [(0, num_experts), (-3, num_experts + 3), (num_experts - 1, num_experts)]:
        check_dispatch(x, torch.randint(low, high, (tokens, k), device=device), num_experts)


def test_random_dispatches(device):
    rng = random.Random(3)
    for tokens in (20001, 8192, *(int(2 ** rng.uniform(0, 11)) for _ in range(20))):
        num_experts, k = rng.randint(1, 512), 8 if tokens > 8000 else rng.randint(1, 12)
        dtype = rng.choice([*FLOATS, torch.float8_e4m3fn, torch.int8])
        x = (9 * torch.randn(tokens, 16 * rng.randint(1, 9) + 1)).to(device, dtype)[:, 1:]
        skewed = (torch.rand(tokens, k) ** 4 * num_experts).int()
        check_dispatch(x if tokens > 1 else x.clone(), skewed.to(device), num_experts)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    ("tokens", "k", "hidden"), [(1, 1, 8), (9, 3, 2056), (70, 8, 512), (5, 11, 64)]
)
def test_small_combines(device, dtype, tokens, k, hidden):
    y = torch.randn(tokens * k, hidden).to(device, dtype)
    slots = torch.randint(-2, tokens * k + 2, (tokens, k), device=device)
    check_combine(y, slots, torch.rand(k, tokens, device=device).T)
    check_combine(y, slots, torch.rand(tokens, k, device=device).to(dtype))


def test_a_dropped_choice_adds_nothing_even_if_its_row_is_garbage(device):
    experts = torch.tensor([[-1, 1], [2, 2]], device=device)
    y, offsets, slots = moe_dispatch(torch.ones(2, 4, device=device), experts, 2)
    y[offsets[-1] :] = math.nan
    weights = torch.tensor([[math.nan, 0.5], [1, 1]], device=device)
    assert moe_combine(y, slots, weights).tolist() == [[0.5] * 4, [0] * 4]


def test_what_the_kernels_cannot_do_is_still_right(any_device):
    def randn(*shape):
        return torch.randn(shape, device=any_device)

    check_route(randn(3, 1024), 8)
    check_route(randn(3, 64), 33)
    check_route(randn(3, 128), 4, groups=64, top_groups=3)
    check_route(randn(3, 64).double(), 4)
    assert moe_route(randn(0, 64), 4, groups=4, top_groups=2)[0].shape == (0, 4)
    experts = torch.randint(600, (5, 3), device=any_device)
    check_dispatch(randn(5, 8), experts, 600)
    check_dispatch(randn(0, 8), experts[:0], 6)
    for rows in (randn(5, 7), randn(41)[1:].view(5, 8), randn(5, 8).double()):
        check_dispatch(rows, experts % 6, 6)
        check_combine(rows, experts % 5, randn(5, 3))
    assert moe_combine(randn(0, 8), experts, randn(5, 3)).tolist() == [[0] * 8] * 5


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, i: moe_route(x[0], 1), r"must be \(tokens, experts\)"),
        (lambda x, i: moe_route(x, 9), "cannot choose 9 of 8"),
        (lambda x, i: moe_route(x, 3, groups=4, top_groups=1), "cannot choose 3 of 2"),
        (lambda x, i: moe_route(x, 1, groups=3), "3 equal groups of 8"),
        (lambda x, i: moe_route(x, 1, groups=0), "cannot keep 0 of 0"),
        (lambda x, i: moe_route(x, 1, scoring="tanh"), "not 'tanh'"),
        (lambda x, i: moe_route(x, 1, bias=x[0, :7]), "7 entries for 8 experts"),
        (lambda x, i: moe_dispatch(x, i[:3], 8), r"x must be \(3 tokens"),
        (lambda x, i: moe_dispatch(x, x, 8), "experts must be int32 or int64"),
        (lambda x, i: moe_dispatch(x, i, 0), "2 of 0 experts"),
        (lambda x, i: moe_combine(x, i, x), r"weights have shape \(4, 8\)"),
        (lambda x, i: moe_combine(i, i, x[:, :2]), "floats of 16 bits or more"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(InputError, match=message):
        call(torch.zeros(4, 8), torch.zeros(4, 2, dtype=torch.int32))
