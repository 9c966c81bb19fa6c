"""The bytes of a launch, against what g++, torch and cuda-bindings make. No GPU is involved."""

import ctypes
import math
import struct
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from cuda.bindings import driver as cuda
from hypothesis import given
from hypothesis import strategies as st

from kernelpkg.model.signature import parse_param
from kernelpkg.runtime.arguments import check_types, plain_values
from kernelpkg.runtime.fast_launch import FastLaunches
from kernelpkg.runtime.frame import SHAPE, Frame, packer
from kernelpkg.runtime.packing import bf16_bits, packing_of
from kernelpkg.runtime.shapes import Options
from tests.runtime.launch_config import attribute_bytes

ONE = 1, 1, 1, 1, 1, 1, 0
PRINT_BATCH = """
#include <cstdio>
#include <cstdlib>
#include "types.h"
static Batch batch;
int main(int, char** words) {
  batch.tag = -2, batch.view.data = (float*)atoll(words[1]), batch.view.n = 3;
  batch.scale = __double2half(0.1), batch.pair.low = -4, batch.pair.high = 1e100;
  batch.shift = __double2bfloat16(-3.3), batch.flag = true;
  fwrite(&batch, sizeof batch, 1, stdout);
}
"""


class Packed:
    """Packs calls the checked way, and notes what the fast way packs or hands back."""

    def __init__(self, signature):
        self.signature, self.fast, self.handed_back = signature, [], []
        sink = SimpleNamespace(stream=lambda _device: 0, submit=self.fast.append)
        self.launches = FastLaunches(signature, {-1: sink}, lambda *a: self.handed_back.append(a))
        self.launch = self.launches.bind(ONE, SHAPE.pack(*ONE))

    def checked(self, *arguments):
        checked = check_types("k", self.signature, arguments)
        self.launches.learn([given.value for given in checked])
        return self.launches.pack(*plain_values("k", self.signature, checked), SHAPE.pack(*ONE), 0)


def argument(signature, packed, position, size):
    """Return an argument's bytes, read as the driver reads them."""
    frame = Frame(packing_of(signature), Options())
    frame.packed[:] = packed
    return ctypes.string_at(
        (ctypes.c_void_p * len(signature)).from_address(frame.params)[position], size
    )


def test_a_struct_has_the_bytes_that_cxx_gives_it(typed, tmp_path):
    nvidia = pytest.importorskip("nvidia")
    headers = [path for top in nvidia.__path__ for path in Path(top).glob("*/include/crt")]
    if not headers:
        pytest.skip("needs NVIDIA's compiler wheels")
    folders = f"-I{headers[0].parent}", f"-I{Path(__file__).with_name('typed')}"
    command = ["g++", "-xc++", "-", *folders, "-o", tmp_path / "print"]
    subprocess.run(command, input=PRINT_BATCH, text=True, check=True)
    data, out = torch.ones(3), torch.ones(1, dtype=torch.float64)
    wanted = subprocess.check_output([tmp_path / "print", str(data.data_ptr())])
    packs = Packed(typed.fields._signature)
    call = 7, (-2, [data, 3], 0.1, (-4, 1e100), -3.3, True), out
    packed = packs.checked(*call)
    assert argument(packs.signature, packed, 1, len(wanted)) == wanted
    assert argument(packs.signature, packed, 2, 8) == struct.pack("Q", out.data_ptr())
    packs.launch(*call)
    assert packs.fast == [packed]


def test_small_numbers_and_a_tensor_map():
    texts = "x: ptr", "a: i8", "m: tensor_map", "b: u16", "c: f16"
    packs, raw = Packed(tuple(map(parse_param, texts))), cuda.CUtensorMap()
    ctypes.memmove(raw.getPtr(), bytes(range(128)), 128)
    call = torch.ones(1), -128, raw, 65534, 1.0
    packed = packs.checked(*call)
    wanted = b"\x80", bytes(range(128)), b"\xfe\xff", b"\x00\x3c"
    for position, value in enumerate(wanted, 1):
        assert argument(packs.signature, packed, position, len(value)) == value
    packs.launch(*call)
    assert packs.fast == [packed]


@pytest.mark.parametrize(
    "wrong",
    [
        (torch.ones(1, dtype=torch.float16), (torch.ones(1), 1, 1.0)),
        (None, (torch.ones(1, dtype=torch.float64), 1, 1.0)),
        (None, (torch.ones(1), 128, 1.0)),
        (None, (torch.ones(1), 1.0, 1.0)),
        (None, (torch.ones(1), 1, 1e39)),
        (None, (torch.ones(1), 1)),
        (None, {torch.ones(1), 1, 2.0}),
        (None, (4096, 1, 1.0)),
    ],
)
def test_the_fast_way_hands_back_a_wrong_call(wrong):
    packs = Packed(tuple(map(parse_param, ("x: ptr[bf16]", "s: {p: ptr[f32], n: i8, b: bf16}"))))
    for first in (None, torch.ones(1, dtype=torch.bfloat16)):
        packs.checked(first, (torch.ones(1), 1, 1.0))
        packs.launch(first, (torch.ones(1), 1, 1.0))
    packs.launch(*wrong)
    assert len(packs.fast) == 2
    ((_, first, second),) = packs.handed_back
    assert first is wrong[0] and second is wrong[1]


def tie_above(bits):
    return struct.unpack("<f", struct.pack("<HH", 0x8000, bits))[0]


@given(st.floats(width=32, allow_nan=False) | st.integers(0, 0x7F7F).map(tie_above))
def test_bf16_rounds_as_torch_does(number):
    wanted = torch.tensor(number).bfloat16()
    if wanted.isinf() and math.isfinite(number):
        with pytest.raises(OverflowError):
            bf16_bits(number)
    else:
        assert bf16_bits(number) == wanted.view(torch.uint16).item()


def test_bf16_rounds_once_and_keeps_nan():
    assert bf16_bits(1 + 2**-8 + 2**-40) == 0x3F81  # by way of a float, this would be a tie
    assert bf16_bits(-1e-300) == 0x8000
    assert bf16_bits(math.nan) & 0x7FFF > 0x7F80


def test_the_configuration_has_the_bytes_that_cuda_bindings_gives_it():
    packing = packing_of((parse_param("a: i8"),))
    frame = Frame(packing, Options((2, 3, 4), overlap=True, cooperative=True))
    frame.packed[:] = packer(packing).pack(1, SHAPE.pack(10, 9, 8, 7, 6, 5, 99_000), 0xABC0)
    config = frame.config
    assert (config.gridDimX, config.gridDimZ, config.blockDimY) == (10, 8, 6)
    assert (config.sharedMemBytes, int(config.hStream), config.numAttrs) == (99_000, 0xABC0, 3)
    assert Frame(packing, Options()).config.numAttrs == 0

    ids = cuda.CUlaunchAttributeID
    cluster, overlap, cooperative = (cuda.CUlaunchAttribute() for _ in range(3))
    cluster.id = ids.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
    cluster.value.clusterDim.x, cluster.value.clusterDim.y, cluster.value.clusterDim.z = 2, 3, 4
    overlap.id = ids.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    overlap.value.programmaticStreamSerializationAllowed = 1
    cooperative.id, cooperative.value.cooperative = ids.CU_LAUNCH_ATTRIBUTE_COOPERATIVE, 1
    wanted = cuda.CUlaunchConfig()
    wanted.attrs = [cluster, overlap, cooperative]
    assert attribute_bytes(config.getPtr(), 3) == attribute_bytes(wanted.getPtr(), 3)
