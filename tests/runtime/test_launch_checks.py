"""What is refused before any launch. None of it needs a GPU or a driver."""

import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

import kernelpkg
from kernelpkg.errors import InputError, LaunchError, MissError
from tests.support.bundles import write_module

ECHO = {"out": None, "maybe": None, "flag": True, "a": 1, "b": 1, "c": 1, "d": 1, "e": 1, "f": 1}


def test_a_wrong_count_shows_both_signatures(probes):
    with pytest.raises(LaunchError) as raised:
        probes.kernels.reverse[1, 32](torch.ones(1), None, 1, 2.0)
    assert "reverse(x: ptr, y: ptr, n: i32)" in raised.value.message
    assert "reverse(Tensor, NoneType, int, float)" in raised.value.message


@pytest.mark.parametrize(
    ("name", "value", "fault"),
    [
        ("maybe", 4096, "needs a tensor or None, not int"),
        ("maybe", np.ones(1), "needs a tensor or None, not ndarray"),
        ("maybe", torch.ones(1), "needs a CUDA tensor, not a CPU tensor"),
        ("maybe", torch.ones(1, device="meta"), "needs a CUDA tensor, not a tensor on meta"),
        ("flag", 2, "needs True or False"),
        ("a", 1.0, "needs an integer, not float"),
        ("a", None, "needs an integer, not NoneType"),
        ("a", torch.tensor(1), "needs an integer, not Tensor"),
        ("b", "1", "needs a number, not str"),
        ("a", 2**31, "cannot hold 2147483648"),
        ("a", np.int64(-(2**31) - 1), "cannot hold -2147483649"),
        ("c", -1, "cannot hold -1"),
        ("d", 1e39, "cannot hold 1e+39"),
        ("e", 2**63, "cannot hold"),
        ("f", 2**64, "cannot hold"),
    ],
)
def test_a_bad_argument_is_named(probes, name, value, fault):
    with pytest.raises(LaunchError) as raised:
        probes.kernels.echo[1, 1](*(ECHO | {name: value}).values())
    assert f"argument {list(ECHO).index(name) + 1} ({name}: " in raised.value.message
    assert fault in raised.value.message


@pytest.mark.parametrize(
    ("index", "fault"),
    [
        (1, "cannot launch"),
        ((1, 1, 0, 0), "cannot launch"),
        ((4.0, 32), "the grid cannot be 4.0"),
        ((-1, 32), "the grid cannot be -1"),
        ((2**32 + 1, 32), "the grid cannot be"),
        (((1, 65536), 32), "the grid cannot be"),
        (((1, 1, 1, 1), 32), "the grid cannot be"),
        ((1, 0), "the block cannot be 0"),
        ((1, (-2, -2)), "the block cannot be"),
        ((1, ()), "the block cannot be"),
        ((1, 2048), "the block cannot be 2048"),
        ((1, (64, 32)), "2048 threads"),
        ((1, 32, -1), "shared_bytes cannot be -1"),
        ((1, 32, 2**32), "shared_bytes cannot be"),
    ],
)
def test_a_bad_grid_or_block_is_refused(probes, index, fault):
    with pytest.raises(LaunchError, match=fault):
        probes.kernels.nothing[index]


def test_an_unknown_kernel_and_missing_brackets_get_hints(probes):
    with pytest.raises(LaunchError, match="did you mean 'reverse'"):
        probes.kernels.revers  # noqa: B018
    assert not hasattr(probes.kernels, "revers")
    with pytest.raises(LaunchError, match=r"nothing\[grid, block\]"):
        probes.kernels.nothing()


def test_a_module_that_has_no_kernels_says_why(tmp_path):
    module = kernelpkg.get(write_module(tmp_path / "data"))
    assert module.wait(120)
    with pytest.raises(InputError, match=r"module\.path"):
        module.kernels  # noqa: B018
    with pytest.raises(MissError, match=r"not (ready|available)"):
        kernelpkg.get("absent==1").kernels  # noqa: B018


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_a_good_launch_with_no_gpu_is_a_clear_error(probes):
    with pytest.raises(LaunchError, match="cannot start CUDA"):
        probes.kernels.echo[1, 1](*ECHO.values())


def test_a_launch_compiles_to_one_operator_that_keeps_its_checks(probes):
    graphs = []

    def backend(graph, _inputs):
        graphs.append(graph.code)
        return graph

    @torch.compile(fullgraph=True, dynamic=True, backend=backend)
    def add(x):
        y = torch.empty_like(x)
        probes.kernels.add[(x.numel() + 255) // 256, (256, 1)](x, y, 0.5, x.numel())
        return y

    for size in (300, 5000):
        with pytest.raises(LaunchError, match="not a CPU tensor"):
            add(torch.ones(size))
    (graph,) = graphs
    assert graph.count("kernelpkg.launch") == 1


def test_brackets_outside_the_compiled_function(probes):
    launch = probes.kernels.add[1, 32]
    with pytest.raises(LaunchError, match="not a CPU tensor"):
        torch.compile(lambda x: launch(x, x, 1, 1), fullgraph=True, backend="eager")(torch.ones(1))


def test_fake_tensors_are_traced_and_never_launched(probes):
    def add(x, y):
        probes.kernels.add[x.numel() // 256, 256](x, y, 0.5, x.numel())
        return y

    with FakeTensorMode():
        add(torch.ones(512), torch.ones(512))
    graph = make_fx(add, tracing_mode="symbolic")(torch.ones(512), torch.ones(512))
    assert "kernelpkg.launch" in graph.code
