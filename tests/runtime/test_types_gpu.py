"""Small numbers, typed pointers, structs and tensor maps arrive, by the long way and the short."""

from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import pytest
import torch

import kernelpkg
from kernelpkg.errors import LaunchError

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("either_path")]

WAYS = "long", "short"


class View(NamedTuple):
    data: torch.Tensor | None
    n: int


@pytest.fixture
def matrix():
    if torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("needs compute capability 9.0")
    return torch.arange(32 * 64, dtype=torch.float32, device="cuda").view(32, 64)


def bits(number, dtype):
    return torch.tensor(number, dtype=dtype).view(torch.int16).item()


def box_at(typed, tensor_map, like, *corner):
    out = torch.full_like(like, 77, memory_format=torch.contiguous_format)
    x, y, z = (*reversed(corner), 0, 0)[:3]
    typed.box[1, 1](out, tensor_map, out.ndim, out.nbytes, x, y, z)
    return out


def test_small_numbers(typed):
    half, brain = bits(0.1, torch.float16), bits(-3.3, torch.bfloat16)
    for way in WAYS:
        out = torch.zeros(6, dtype=torch.int64, device="cuda")
        typed.small[1, 1](out, -128, 0.1, 255, -32768, -3.3, 65535)
        assert out.tolist() == [-128, half, 255, -32768, brain, 65535], way


def test_structs(typed):
    data = torch.tensor([1.0, 2.0, 3.0], device="cuda")
    for way in WAYS:
        out = torch.zeros(8, dtype=torch.float64, device="cuda")
        typed.fields[1, 1](-1, (-2, View(data, 3), 0.5, (-4, 1e100), 1.5, True), out)
        assert out.tolist() == [-1, -2, 3, 0.5, -4, 1e100, 1.5, 1], way
        typed.fields[1, 1](1, (2, (None, 0), 3, (4, 5), 6, False), out)
        assert out.tolist() == [1, 2, -1, 3, 4, 5, 6, 0], way
    for wrong, fault in ((data.double(), "of torch.float32"), (data.cpu(), "a CUDA tensor")):
        with pytest.raises(LaunchError, match=rf"batch.view.data: .* needs .*{fault}"):
            typed.fields[1, 1](-1, (-2, View(wrong, 3), 0.5, (-4, 1e100), 1.5, True), out)


def test_template_instances_and_their_dtypes(typed):
    half, brain = (torch.zeros(5, dtype=d, device="cuda") for d in (torch.float16, torch.bfloat16))
    for _way in WAYS:
        typed.fill_f16[1, 1](half, 1.5)
        typed.fill_bf16[1, 1](brain, -2.5)
    with pytest.raises(LaunchError, match=r"of torch\.bfloat16, not of torch\.float16"):
        typed.fill_bf16[1, 1](half, 9.0)
    assert (half.tolist(), brain.tolist()) == ([1.5] * 4 + [0], [-2.5] * 2 + [0] * 3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.uint8, torch.int64])
def test_a_box_of_a_strided_matrix(typed, matrix, dtype):
    part = (matrix % 251).to(dtype)[2:, 16:]
    wanted = part[3:7, 16:32]
    for way in WAYS:
        got = box_at(typed, kernelpkg.tensor_map(part, (4, 16)), wanted, 3, 16)
        assert got.tolist() == wanted.tolist(), way


def test_a_box_of_a_vector_is_zero_past_the_end(typed, matrix):
    got = box_at(typed, kernelpkg.tensor_map(matrix[0], [8]), matrix[0, :8], 60)
    assert got.tolist() == [60, 61, 62, 63, 0, 0, 0, 0]


def test_a_box_of_three_dimensions(typed, matrix):
    cube = matrix.view(4, 8, 64).transpose(0, 1)
    wanted = cube[5:7, 1:4, 8:12]
    got = box_at(typed, kernelpkg.tensor_map(cube, (2, 3, 4)), wanted, 5, 1, 8)
    assert got.tolist() == wanted.tolist()


def test_a_swizzled_box(typed, matrix):
    got = box_at(typed, kernelpkg.tensor_map(matrix, (8, 32), swizzle=128), matrix[:8, :32], 0, 0)
    wanted = [[64 * row + (column ^ 4 * row) for column in range(32)] for row in range(8)]
    assert got.tolist() == wanted


def test_a_tensor_map_in_a_struct(typed, matrix):
    for way in WAYS:
        out = matrix.new_zeros(2, 4)
        typed.first_box[1, 1](out, (kernelpkg.tensor_map(matrix, (2, 4)), 2), out.nbytes)
        assert out.tolist() == matrix[:2, :4].tolist(), way


def test_a_tensor_map_from_cuda_bindings(typed, matrix):
    from cuda.bindings import driver

    from kernelpkg.runtime.tensor_maps import driver_arguments, tiling_of

    status, raw = driver.cuTensorMapEncodeTiled(*driver_arguments(tiling_of(matrix, (2, 4), 0)))
    assert not status
    for way in WAYS:
        assert box_at(typed, raw, matrix[:2, :4], 1, 4).tolist() == matrix[1:3, 4:8].tolist(), way


def test_a_tensor_map_from_a_new_thread(typed, matrix):
    with ThreadPoolExecutor(1) as pool:
        made = pool.submit(kernelpkg.tensor_map, matrix, (3, 8)).result()
    assert box_at(typed, made, matrix[:3, :8], 0, 0).tolist() == matrix[:3, :8].tolist()


def test_a_graph_keeps_its_tensor_map(typed, matrix):
    out = matrix.new_zeros(5, 4)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        typed.box[1, 1](out, kernelpkg.tensor_map(matrix, (5, 4)), 2, out.nbytes, 0, 0, 0)
    box_at(typed, kernelpkg.tensor_map(matrix + 1, (1, 4)), matrix[:1, :4], 0, 0)
    matrix.neg_()
    graph.replay()
    assert out.tolist() == matrix[:5, :4].tolist()


def test_structs_and_tensor_maps_under_the_compiler(typed, matrix):
    @torch.compile(fullgraph=True, backend="aot_eager")
    def step(x):
        tile, out = x.new_empty(2, 4), x.new_empty(8, dtype=torch.float64)
        typed.first_box[1, 1](tile, (kernelpkg.tensor_map(x * 2, (2, 4)), 2), 32)
        typed.fields[1, 1](1, (2, View(tile, 8), 0.5, (4, 5.0), 6.0, True), out)
        return out

    assert step(matrix).tolist() == [1, 2, 2 * 67, 0.5, 4, 5, 6, 1]
