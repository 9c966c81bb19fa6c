"""Every op, in the settings that a server puts it in."""

import gc
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from kernelpkg.ops import moe_combine, moe_dispatch, moe_route, sparse_metadata, top_k
from tests.support.program import REPO, finish, python, start


def inputs(device, tokens=6):
    ints = {"dtype": torch.int32, "device": device}
    return (
        torch.randn(tokens, 20000, device=device),
        torch.randn(tokens, 64, device=device),
        torch.randint(-1, 40, (tokens, 5), **ints),
        torch.tensor([0, 1, tokens], **ints),
        torch.randint(100, 160, (2,), **ints),
        torch.randperm(20, **ints).view(2, 10),
    )


def step(logits, x, *sparse_inputs):
    weights, experts = moe_route(x, 4, scoring="sigmoid", bias=x[0], groups=4, top_groups=2)
    tokens, offsets, slots = moe_dispatch(x, experts, 64)
    return (
        *top_k(logits, 20),
        *sparse_metadata(*sparse_inputs, block_size=4, page_size=16),
        offsets,
        moe_combine(tokens * 2, slots, weights),
    )


def check(results, arguments):
    expected = step(*(tensor.cpu() for tensor in arguments))
    torch.testing.assert_close([result.cpu() for result in results], list(expected))


def test_inference_mode(device):
    with torch.inference_mode():
        arguments = inputs(device)
        check(step(*arguments), arguments)


def test_compile_traces_every_op_whole_and_for_any_batch(device):
    torch.compiler.reset()
    compiled = torch.compile(step, fullgraph=True, backend="aot_eager")
    for tokens in (6, 9):
        arguments = inputs(device, tokens)
        check(compiled(*arguments), arguments)
    with torch.compiler.set_stance("fail_on_recompile"):
        arguments = inputs(device, 30)
        check(compiled(*arguments), arguments)


@pytest.mark.gpu
def test_inductor_with_cuda_graphs(built):
    torch.compiler.reset()
    compiled = torch.compile(step, fullgraph=True, mode="reduce-overhead")
    with torch.inference_mode():
        for _ in range(4):
            arguments = inputs("cuda")
            check(compiled(*arguments), arguments)


@pytest.mark.gpu
def test_a_graph_replays_on_new_inputs(gpu_path):
    arguments = inputs("cuda")
    step(*arguments)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = step(*arguments)
    for _ in range(3):
        for old, new in zip(arguments, inputs("cuda"), strict=True):
            old.copy_(new)
        graph.replay()
        check(results, arguments)


@pytest.mark.gpu
def test_threads_on_busy_side_streams(gpu_path):
    def work(tokens):
        with torch.cuda.stream(torch.cuda.Stream()):
            batches = [inputs("cuda", tokens) for _ in range(10)]
            # On any other stream, a kernel would run before its inputs had been written.
            torch.cuda._sleep(10**8)
            results = [step(*(tensor.clone() for tensor in batch)) for batch in batches]
            for result, batch in zip(results, batches, strict=True):
                check(result, batch)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(2, 10)))


@pytest.mark.gpu
def test_kernels_that_overlap_wait_for_their_inputs(built):
    """Each routing reads what the one before it wrote, with nothing between them."""

    def chain(x, wait):
        for _ in range(50):
            x = moe_route(x, 32, scoring="sigmoid", renormalize=False, scale=-3.0)[0]
            wait()
        return x

    x = torch.randn(4096, 32, device="cuda")
    expected = chain(x, torch.cuda.synchronize)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = chain(x, lambda: None)
    graph.replay()
    assert torch.equal(result, expected)


@pytest.mark.gpu
def test_memory_does_not_grow_with_the_shapes_seen(built):
    logits, x, selected, *rest = inputs("cuda", 6000)

    def held_after(sizes):
        for size in sizes:
            step(logits[:2, : 20 + size], x[:size], selected[:size], *rest)
        gc.collect()
        return tracemalloc.get_traced_memory()[0], torch.cuda.memory_allocated()

    tracemalloc.start()
    try:
        before, after = held_after(range(1, 2000)), held_after(range(2000, 6000))
    finally:
        tracemalloc.stop()
    # The bounded caches fill and empty within this. One that kept every shape would take 2 MB.
    assert after[0] - before[0] < 1_000_000
    assert after[1] == before[1]


def test_gradients_flow(any_device):
    x = torch.randn(5, 8, device=any_device, requires_grad=True)
    weights, experts = moe_route(x, 2, renormalize=False)
    tokens, _, slots = moe_dispatch(x, experts, 8)
    ours = top_k(moe_combine(tokens.sin(), slots, weights), 3)[0].sum()
    plain = (x.sin() * x.softmax(1).topk(2).values.sum(1, keepdim=True)).topk(3).values.sum()
    torch.testing.assert_close(torch.autograd.grad(ours, x), torch.autograd.grad(plain, x))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_example_layer_matches_its_reference(device):
    hidden = {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}
    result = finish(start(REPO / "examples" / "moe_layer.py", env=hidden))
    assert f"on {device}: relative error" in result.stdout


def test_importing_and_cpu_tensors_start_nothing(cache):
    python("""
        import torch
        from kernelpkg.ops import top_k
        assert top_k(torch.arange(9.0), 2)[1].tolist() == [8, 7]
        assert not torch.cuda.is_initialized()
    """)
    assert not cache.exists()


@pytest.mark.gpu
def test_a_cold_process_answers_at_once_and_then_switches_unnoticed():
    result = python("""
        import torch, kernelpkg
        from kernelpkg.ops import top_k, topk

        x = torch.randn(4, 152064, device="cuda").bfloat16()  # full of ties
        before = top_k(x, 500)
        assert topk._plan.cache_info().currsize == 0
        kernelpkg.get("topk").wait()
        after = top_k(x, 500)
        assert topk._plan.cache_info().currsize == 1
        assert all(map(torch.equal, before, after))
    """)
    assert result.stderr.count("topk is on its fallback") == 1
