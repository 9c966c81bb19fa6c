"""What is refused of typed pointers, structs, tensor maps and options, eagerly and compiled."""

import re
from typing import NamedTuple

import pytest
import torch
from cuda.bindings import driver as cuda
from torch._dynamo.exc import Unsupported
from torch.fx.experimental.proxy_tensor import make_fx

import kernelpkg
from kernelpkg.errors import LaunchError
from kernelpkg.runtime.launcher import Kernel
from kernelpkg.runtime.shapes import Options
from kernelpkg.runtime.tensor_maps import Tiling, driver_arguments, tiling_of
from tests.support.program import python

SMALL = {"out": None, "a": 1, "b": 1, "c": 1, "d": 1, "e": 1, "f": 1}
MATRIX = torch.zeros(8, 64)


class View(NamedTuple):
    data: torch.Tensor | None
    n: int


class Backwards(NamedTuple):
    high: float
    low: int


def batch(view=(None, 0), pair=(1, 1.0)):
    return 1, view, 1.0, pair, 1.0, True


@pytest.mark.parametrize(
    ("name", "value", "fault"),
    [
        ("out", torch.ones(1), "needs a tensor of torch.int64, not of torch.float32"),
        ("a", 128, "cannot hold 128"),
        ("b", 65520.0, "cannot hold 65520.0"),
        ("b", "1", "needs a number, not str"),
        ("c", -1, "cannot hold -1"),
        ("d", 2**15, "cannot hold 32768"),
        ("d", 1.0, "needs an integer, not float"),
        ("e", 3.4e38, "cannot hold 3.4e+38"),
        ("e", 10**400, "cannot hold 1000"),
        ("f", 2**16, "cannot hold 65536"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_small_argument_is_named(typed, name, value, fault):
    with pytest.raises(LaunchError) as raised:
        typed.small[1, 1](*(SMALL | {name: value}).values())
    assert f"argument {list(SMALL).index(name) + 1} ({name}: " in raised.value.message
    assert fault in raised.value.message


@pytest.mark.parametrize(
    ("value", "fault"),
    [
        ({"tag": 1}, "needs a tuple or a list, not dict"),
        (batch()[1:], "has 6 fields, and was given 5"),
        (
            batch(view=MATRIX),
            "(batch.view: {data: ptr[f32], n: i32}) needs a tuple or a list, not Tensor",
        ),
        (
            batch(View(MATRIX.half(), 1)),
            "(batch.view.data: ptr[f32]) needs a tensor of torch.float32",
        ),
        (batch(View(MATRIX, 1)), "(batch.view.data: ptr[f32]) needs a CUDA tensor"),
        (batch(View(None, 2**31)), "(batch.view.n: i32) cannot hold 2147483648"),
        (batch(pair=Backwards(1, 1)), "in another order than Backwards(high, low)"),
    ],
)
def test_a_bad_field_is_named(typed, value, fault):
    with pytest.raises(LaunchError, match=f"argument 2 .*{re.escape(fault)}"):
        typed.fields[1, 1](0, value, None)


def test_a_tensor_is_not_a_tensor_map(typed):
    with pytest.raises(LaunchError, match=r"needs a kernelpkg.tensor_map\(\) or a CUtensorMap"):
        typed.box[1, 1](None, MATRIX, 2, 0, 0, 0, 0)


@pytest.mark.parametrize(
    ("tensor", "box", "swizzle", "fault"),
    [
        ([1.0], (4,), 0, "needs a tensor, not list"),
        (MATRIX, (2, 4), 0, "needs a CUDA tensor, not one on cpu"),
        (MATRIX.to_sparse(), (2, 4), 0, "needs a dense tensor"),
        (MATRIX.cdouble(), (2, 4), 0, "at most 8 bytes"),
        (MATRIX[0, 0], (), 0, "1 to 5 dimensions"),
        (MATRIX[:0], (2, 4), 0, "each dimension needs 1 to"),
        (MATRIX.t(), (2, 4), 0, "last dimension must be contiguous"),
        (MATRIX[:, 1:], (2, 4), 0, "start at a multiple of 16"),
        (torch.zeros(8, 7), (2, 4), 0, "pad the rows"),
        (MATRIX, (4,), 0, "a side for each dimension"),
        (MATRIX, (257, 4), 0, "1 to 256"),
        (MATRIX, (2.0, 4), 0, "must be integers"),
        (MATRIX, (4, 2), 0, "8 bytes, not a multiple of 16"),
        (MATRIX, (2, 4), 16, "0, 32, 64 or 128"),
        (MATRIX, (2, 32), 64, "128 bytes, more than the swizzle's 64"),
    ],
)
def test_a_bad_tensor_map_names_the_rule(tensor, box, swizzle, fault):
    with pytest.raises(LaunchError, match=fault):
        kernelpkg.tensor_map(tensor, box, swizzle=swizzle)


def test_a_tiling_is_in_the_drivers_order_and_in_bytes():
    part = torch.zeros(3, 10, 64, dtype=torch.bfloat16)[:, :5, 8:]
    wanted = Tiling("BFLOAT16", part.data_ptr(), (56, 5, 3), (128, 1280), (32, 4, 2), 64)
    assert tiling_of(part, (2, 4, 32), 64) == wanted
    assert tiling_of(torch.zeros(1, 7), (1, 4), 0).strides == (32,)  # a lone row needs no padding
    fp8 = tiling_of(torch.zeros(16, dtype=torch.float8_e4m3fn), (16,), 0)
    assert driver_arguments(fp8)[0] == cuda.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT8


def test_tensor_map_imports_nothing_until_it_is_called():
    script = (
        "import sys, kernelpkg; kernelpkg.tensor_map; print({'torch', 'cuda'} & {*sys.modules})"
    )
    assert python(script).stdout == "set()\n"


@pytest.mark.parametrize(
    ("options", "grid", "fault"),
    [
        ({"cluster": 0}, 1, "the cluster cannot be 0"),
        ({"cluster": 2.0}, 2, "the cluster cannot be 2.0"),
        ({"cluster": {2}}, 2, "the cluster cannot be {2}"),
        ({"cluster": (1, 1, 1, 1)}, 1, "the cluster cannot be"),
        ({"cooperative": "no"}, 1, "cooperative cannot be 'no'"),
        ({"cluster": 4}, 6, "the grid (6, 1, 1) is not made of whole clusters of (4, 1, 1)"),
        ({"cluster": [1, 2]}, 4, "whole clusters of (1, 2, 1)"),
    ],
)
def test_a_bad_option_is_refused(probes, options, grid, fault):
    with pytest.raises(LaunchError, match=re.escape(fault)):
        probes.kernels.nothing.options(**options)[grid, 32]


def test_options_add_up_and_are_made_once(probes):
    kernel = probes.kernels.nothing.overlapping.options(cluster=2).options(cooperative=True)
    assert kernel._options == Options((2, 1, 1), overlap=True, cooperative=True)
    assert not kernel.options(overlap=False)._options.overlap
    assert probes.kernels.nothing.options(cluster=[2]) is probes.kernels.nothing.options(
        cluster=(2,)
    )


def test_a_graph_gives_the_launch_what_the_code_gave(typed, monkeypatch):
    calls = []

    @torch.compile(fullgraph=True, dynamic=True, backend="aot_eager")
    def step(x):
        kernel = typed.fields.options(cluster=(1, 2)).overlapping.options(cooperative=True)
        kernel[(x.numel(), 2), 32, 64](-1, batch(View(x, x.numel())), None)

    monkeypatch.setattr(Kernel, "_bind", lambda k, index: lambda *a: calls.append((k, index, a)))
    step(torch.ones(5))
    ((kernel, index, (before, fields, out)),) = calls
    assert kernel._options == Options((1, 2, 1), overlap=True, cooperative=True)
    assert (index, before, out) == (((5, 2), (32,), 64), -1, None)
    assert fields[1]._fields == View._fields and fields[1].data.tolist() == [1] * 5
    assert (fields[1].n, fields[2:]) == (5, batch()[2:]) and fields[-1] is True


def test_a_graph_makes_its_tensor_map_as_it_runs(typed):
    def step(x):
        typed.first_box[1, 1](x, (kernelpkg.tensor_map(x + 1, (2, 32), swizzle=64), 2), 0)

    traced = make_fx(step, tracing_mode="symbolic")(MATRIX)
    for run in (traced, torch.compile(step, fullgraph=True, backend="aot_eager")):
        with pytest.raises(LaunchError, match=r"(?s)in boxes of \(2, 32\).*swizzle's 64"):
            run(MATRIX.clone())


@pytest.mark.parametrize("fullgraph", [True, False])
def test_a_graph_refuses_what_hides_its_tensors(typed, fullgraph):
    raw = cuda.CUtensorMap()
    steps = {
        "cannot take a CUtensorMap": lambda x: typed.box[1, 1](x, raw, 2, 0, 0, 0, 0),
        "needs a tensor": lambda x: typed.fill_f16[x.numel(), 1](None, 1.0),
    }
    for fault, step in steps.items():
        with pytest.raises(Unsupported if fullgraph else LaunchError, match=fault):
            torch.compile(step, fullgraph=fullgraph, backend="eager")(MATRIX)


@pytest.mark.slow
def test_the_kernels_of_the_gpu_tests_build(together):
    assert repr(together.sixteens) == "<kernel sixteens(in: ptr, out: ptr, words: i32)>"
