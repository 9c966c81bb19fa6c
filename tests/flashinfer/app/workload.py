"""Three of FlashInfer's ops against torch. With no GPU, it only asks for the attention module."""

import flashinfer
import torch
from flashinfer.fused_moe import fused_topk_deepseek


def top_k():
    logits = torch.randn(8, 152_064, device="cuda")
    values, indices = flashinfer.top_k(logits, 50, sorted=True)
    assert torch.equal(values, torch.topk(logits, 50).values)
    assert torch.equal(logits.gather(1, indices.long()), values)


def moe_routing(tokens=16, experts=256, groups=8, best_groups=4, k=8):
    logits, bias = torch.randn(tokens, experts, device="cuda"), torch.randn(experts, device="cuda")
    weights = torch.empty(tokens, k, device="cuda")
    chosen = torch.empty(tokens, k, device="cuda", dtype=torch.int32)
    fused_topk_deepseek(logits, bias, groups, best_groups, k, 2.5, weights, chosen)

    biased = (logits.sigmoid() + bias).view(tokens, groups, -1)
    losers = biased.topk(2).values.sum(-1).topk(groups - best_groups, largest=False).indices
    biased[torch.arange(tokens, device="cuda")[:, None], losers] = -torch.inf
    expected = biased.flatten(1).topk(k).indices
    assert torch.equal(chosen.long().sort().values, expected.sort().values)
    scores = logits.sigmoid().gather(1, chosen.long())
    torch.testing.assert_close(weights, 2.5 * scores / scores.sum(1, True), rtol=1e-3, atol=1e-4)


def attention(length=300, heads=8, width=64):
    query = torch.randn(heads, width, device="cuda", dtype=torch.half)
    keys, values = torch.randn(2, length, heads, width, device="cuda", dtype=torch.half)
    output = flashinfer.single_decode_with_kv_cache(query, keys, values)

    scores = torch.einsum("hd,nhd->hn", query.float(), keys.float()) / width**0.5
    expected = torch.einsum("hn,nhd->hd", scores.softmax(-1), values.float())
    torch.testing.assert_close(output.float(), expected, rtol=1e-2, atol=1e-3)


if __name__ == "__main__":
    if torch.cuda.is_available():
        torch.manual_seed(0)
        for op in (top_k, moe_routing, attention):
            op()
            print(op.__name__)
    else:
        half = torch.half
        flashinfer.decode.get_single_decode_module(half, half, half, 64, 64, 0, False, False)
