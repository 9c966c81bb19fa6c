"""Clusters, overlap, cooperative grids and large shared memory, eagerly and in CUDA graphs."""

import re

import pytest
import torch

from kernelpkg.errors import LaunchError

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("either_path")]

BLOCKS = 32
LARGE = 96 * 1024
# After one cooperative launch, `this_grid().is_valid()` is true in a stream's plain launches too.
# So only a graph shows that a launch was not cooperative.
CLUSTER_COLUMNS = slice(4)


@pytest.fixture(autouse=True)
def needs_hopper():
    if torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("needs compute capability 9.0")


def buffers(blocks=BLOCKS):
    numbers = torch.arange(blocks, dtype=torch.int32, device="cuda")
    return numbers, numbers.new_zeros(blocks, 5)


def expected(first, size, cooperative):
    """Return the report of a row of clusters, whose inputs count up from `first`."""
    total = sum(range(first, first + BLOCKS)) if cooperative else -1
    return [[size, 1, 1, first + b - b % size + (b + 1) % size, total] for b in range(BLOCKS)]


def captured(run):
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin()
        try:
            run()
        finally:
            graph.capture_end()
    return graph.replay


@pytest.mark.parametrize("in_graph", [False, True], ids=["eager", "graph"])
@pytest.mark.parametrize("shared", [4, LARGE], ids=["small", "large"])
@pytest.mark.parametrize("cooperative", [False, True], ids=["free", "cooperative"])
@pytest.mark.parametrize("overlap", [False, True], ids=["serial", "overlap"])
@pytest.mark.parametrize("cluster", [None, 4, 16])
def test_every_combination(together, cluster, overlap, cooperative, shared, in_graph):
    if cluster == 16 and torch.cuda.get_device_capability()[0] > 10:
        pytest.skip("this GPU has only portable clusters")
    kernel = together.any.options(cluster=cluster, overlap=overlap, cooperative=cooperative)
    numbers, out = buffers()
    numbers.add_(0)  # so that torch loads its kernel outside the capture

    def step():
        numbers.add_(1)
        kernel[BLOCKS, 1, shared](numbers, out, shared // 4)

    run = captured(step) if in_graph else step
    for first in (1, 2, 3):
        run()
        seen = slice(None) if cooperative or in_graph else CLUSTER_COLUMNS
        rows = expected(first, cluster or 1, cooperative)
        assert out[:, seen].tolist() == [row[seen] for row in rows], f"run {first}"


def test_a_cluster_of_three_dimensions(together):
    numbers, out = buffers()
    together.any.options(cluster=(1, 4, 2))[(2, 4, 4), 1, 4](numbers, out, 1)
    assert out[:, :3].tolist() == [[1, 4, 2]] * BLOCKS


@pytest.mark.parametrize(("name", "size"), [("pairs", 2), ("sixteens", 16)])
@pytest.mark.parametrize("repeated", [False, True])
def test_a_cluster_that_is_compiled_in(together, name, size, repeated):
    numbers, out = buffers()
    kernel = getattr(together, name).options(cluster=size if repeated else None)
    kernel[BLOCKS, 1, 4](numbers, out, 1)
    rows = expected(0, size, False)
    assert out[:, CLUSTER_COLUMNS].tolist() == [row[CLUSTER_COLUMNS] for row in rows]


@pytest.mark.parametrize("in_graph", [False, True], ids=["eager", "graph"])
@pytest.mark.parametrize("overlap", [False, True], ids=["serial", "overlap"])
def test_only_an_overlapping_kernel_starts_early(together, overlap, in_graph):
    flags = torch.zeros(2, dtype=torch.int32, device="cuda")
    answer = together.answer.options(overlap=overlap)

    def step():
        together.listen[1, 1](flags)
        answer[1, 1](flags)

    step()  # loading a kernel waits for the GPU
    run = captured(step) if in_graph else step
    flags.zero_()
    run()
    torch.cuda.synchronize()
    assert flags.tolist() == [1, int(overlap)]


def test_another_cluster_than_the_compiled_one(together):
    with pytest.raises(LaunchError, match=r"compiled for clusters of \(2, 1, 1\), not \(4, 1, 1\)"):
        together.pairs.options(cluster=4)[BLOCKS, 1, 4](*buffers(), 1)


def test_a_grid_that_splits_a_compiled_cluster(together):
    with pytest.raises(LaunchError, match=r"whole clusters of \(2, 1, 1\)"):
        together.pairs[3, 1, 4](*buffers(), 1)


def test_a_cluster_too_large(together):
    with pytest.raises(LaunchError, match=r"a cluster has at most (8|16) blocks"):
        together.idle.options(cluster=64)[64, 32]()


@pytest.mark.parametrize("cluster", [None, 2])
def test_a_cooperative_grid_too_large_names_one_that_fits(together, cluster):
    kernel = together.idle.options(cooperative=True, cluster=cluster)
    with pytest.raises(LaunchError, match=r"holds at most \d+ blocks") as raised:
        kernel[100_000, 256]()
    kernel[int(re.search(r"\d+", raised.value.hint)[0]), 256]()
    torch.cuda.synchronize()


def test_options_under_the_compiler(together):
    @torch.compile(fullgraph=True, backend="aot_eager")
    def step(numbers, out):
        kernel = together.any.options(cluster=4, cooperative=True).overlapping
        kernel[numbers.numel(), 1, LARGE](numbers + 1, out, LARGE // 4)

    numbers, out = buffers()
    step(numbers, out)
    assert out.tolist() == expected(1, 4, True)
