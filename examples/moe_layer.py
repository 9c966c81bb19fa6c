"""A whole mixture-of-experts layer from kernelpkg's ops and torch's grouped matmul.

    python examples/moe_layer.py

It uses the GPU if there is one, and checks the layer against a plain loop over the experts.
It needs torch 2.10 or later.
"""

import torch
from torch import Tensor
from torch.nn.functional import grouped_mm, silu

import kernelpkg
from kernelpkg.ops import moe_combine, moe_dispatch, moe_route

TOKENS, HIDDEN, INNER, EXPERTS, K = 48, 256, 128, 64, 4


def swiglu(gate_and_up: Tensor) -> Tensor:
    gate, up = gate_and_up.chunk(2, dim=-1)
    return silu(gate) * up


def moe_layer(x: Tensor, router: Tensor, up: Tensor, down: Tensor) -> Tensor:
    """No step reads a value back, so a CUDA graph can capture the layer."""
    weights, experts = moe_route(x @ router.T, K)
    tokens, offsets, slots = moe_dispatch(x, experts, EXPERTS)
    inner = swiglu(grouped_mm(tokens, up.mT, offs=offsets[1:]))
    return moe_combine(grouped_mm(inner, down.mT, offs=offsets[1:]), slots, weights)


def plain_layer(x: Tensor, router: Tensor, up: Tensor, down: Tensor) -> Tensor:
    logits, experts = (x @ router.T).float().sort(descending=True, stable=True)
    weights = logits[:, :K].softmax(1)
    out = torch.zeros_like(x, dtype=torch.float32)
    for expert in range(EXPERTS):
        token, choice = (experts[:, :K] == expert).nonzero(as_tuple=True)
        y = swiglu(x[token].float() @ up[expert].float().T) @ down[expert].float().T
        out[token] += weights[token, choice, None] * y
    return out


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cuda":
        kernelpkg.get("moe").wait()  # a server would go on, and move to the kernels when it can

    def random(*shape: int) -> Tensor:
        return (torch.randn(shape) / shape[-1] ** 0.5).to(device, torch.bfloat16)

    torch.manual_seed(0)
    x = random(TOKENS, HIDDEN) * HIDDEN**0.5
    layer = (
        random(EXPERTS, HIDDEN),
        random(EXPERTS, 2 * INNER, HIDDEN),
        random(EXPERTS, HIDDEN, INNER),
    )
    with torch.inference_mode():
        out, expected = moe_layer(x, *layer), plain_layer(x, *layer)
    error = float((out - expected).norm() / expected.norm())
    print(
        f"{TOKENS} tokens through {K} of {EXPERTS} experts on {device}: relative error {error:.1e}"
    )
    if not error < 1e-2:
        raise SystemExit("that is more than bfloat16 explains")


if __name__ == "__main__":
    main()
