import json

import pytest
import torch

from kernelpkg.errors import InputError
from kernelpkg.ops import tune_top_k
from tests.support.program import python

SERVER = """
    import json, logging, torch
    from kernelpkg.ops import top_k, tune_top_k

    logging.basicConfig(level=logging.INFO)
    with torch.inference_mode():
        x = torch.randn(48, 152064, device="cuda").bfloat16()
        before, random_state = top_k(x, 50), torch.cuda.get_rng_state()
        sizes = [48, 1, 512, 48, 8]
        best = tune_top_k(sizes, columns=152064, k=50, dtype=x.dtype, max_batch_size=64)
        assert torch.equal(torch.cuda.get_rng_state(), random_state)

        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(keep_graph=True)):
            after = top_k(x, 50)
        graph.replay()
        assert all(map(torch.equal, before, after))

    from cuda.bindings import driver

    node = driver.cuGraphGetNodes(graph.raw_cuda_graph(), 1)[1][0]
    launched = driver.cuGraphKernelNodeGetParams(node)[1]
    assert best[48] == f"{launched.gridDimX // 48}x{launched.blockDimX}"
    print(json.dumps(best))
"""


@pytest.mark.gpu
def test_the_best_launch_is_used_and_the_next_start_measures_nothing(cache):
    first, second = (python(SERVER, env={"KERNELPKG_ON_MISS": "wait"}) for _ in range(2))
    assert list(json.loads(first.stdout)) == ["1", "8", "48"]
    assert "tuning 3 of 3 batch sizes" in first.stderr
    assert second.stdout == first.stdout
    assert "tuning" not in second.stderr
    assert len(list((cache / "tuning").rglob("*.json"))) == 1


def test_on_the_fallback_nothing_is_tuned(fallbacks_only, caplog):
    assert tune_top_k([1, 2], columns=1000, k=5) == {}
    assert "nothing is tuned" in caplog.text


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"k": 4096}, "does not take the top 4096"),
        ({"columns": 4}, "top 5 of 4 columns"),
        ({"dtype": torch.float64}, "of torch.float64"),
        ({"batch_sizes": [0]}, "0 is not a batch size"),
        ({"device": "cpu"}, "not a CUDA device"),
    ],
)
def test_bad_input_is_named(change, message):
    with pytest.raises(InputError, match=message):
        tune_top_k(**{"batch_sizes": [1], "columns": 9000, "k": 5} | change)
