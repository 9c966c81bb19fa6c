"""Parameters and C++ names, as a manifest declares them."""

import time

import pytest
from hypothesis import given

from kernelpkg.errors import InputError
from kernelpkg.model.identity import recipe_of
from kernelpkg.model.manifest import parse_manifest
from kernelpkg.model.signature import layout_of, parse_param
from tests.support import strategies


def manifest(**kernel):
    return parse_manifest({"name": "m", "version": 1, "sources": "k.cu", "kernels": {"k": kernel}})


@given(strategies.params)
def test_a_parameter_reads_back(param):
    assert parse_param(str(param)) == param


@pytest.mark.parametrize(
    ("text", "size", "offsets"),
    [
        ("{a: u8, b: f64, c: bf16}", 24, [0, 8, 16]),
        ("{a: u8, b: {x: f32, y: f32} align 8}", 16, [0, 8, 12]),
        ("{a: u8, b: i32 align 16}", 32, [0, 16]),
        ("{a: u8, b: tensor_map}", 192, [0, 64]),
        ("{a: i16, b: u8}[2]", 8, [0, 2, 4, 6]),
        ("ptr[f32][2]", 16, [0, 8]),
        ("u8[2][3]", 6, [0, 1, 2, 3, 4, 5]),
    ],
)
def test_layouts(text, size, offsets):
    param = parse_param(f"p: {text}")
    layout = layout_of(param)
    assert (layout.size, [at for at, _ in layout.leaves]) == (size, offsets)
    assert str(param) == f"p: {text}"


def test_a_parameter_as_people_type_it():
    typed = " v :{ data : PTR [ BF16 ] ,\n  shape:I64 [ 2 ], }align(16) "
    assert str(parse_param(typed)) == "v: {data: ptr[bf16], shape: i64[2]} align 16"


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("{}", "has no fields"),
        ("{a: i32, a: f32}", "two fields named a"),
        ("{a: i32} align 12", "not a power of two"),
        ("{a: i32} align 0", "not a power of two"),
        ("{a: i32} align " + "9" * 5000, "not a power of two"),
        ("{a: i32} align 65536", "32,764 bytes"),
        ("{a: i32", "braces"),
        ("{a: i32}{b: i32}", "cannot be"),
        ("{i32}", "cannot read"),
        ("ptr[bf61]", "did you mean 'bf16'"),
        ("i32[0]", "no elements"),
        ("tensor_map[300]", "32,764 bytes"),
        ("u8[4000][4000][4000]", "4,096 fields"),
        ("u8[" + "9" * 5000 + "]", "4,096 fields"),
        ("u8" + "[1]" * 100_000, "deeper"),
        ("u8" + " align 2" * 100_000, "deeper"),
        ("{a: " * 100_000 + "u8" + "}" * 100_000, "deeper"),
        ("{" + "".join(f"a{n}: u8[4000]," for n in range(4000)) + "}", "4,096 fields"),
    ],
    ids=lambda text: text[:24],
)
def test_a_bad_type_is_refused_quickly(text, said):
    started = time.process_time()
    with pytest.raises(InputError, match=said) as caught:
        manifest(params=f"p: {text}")
    assert time.process_time() - started < 1 and len(str(caught.value)) < 500


@pytest.mark.parametrize(
    "text",
    ["", "f; int x", "f) + (g", "f // x", "f /* x", 'f<"x">', "f\n#include <x>", "f{}", "f\\"],
)
def test_a_function_is_only_a_name(text):
    with pytest.raises(InputError, match="not a C\\+\\+ function's name"):
        manifest(function=text)


def test_a_function_is_in_the_recipe_only_if_there_is_one():
    def kernels(**kernel):
        return recipe_of(manifest(**kernel), {"k.cu": "0"})["kernels"]

    assert kernels() == {"k": {"params": []}}
    assert kernels(function=" &a::f<1,\n 2>") == {"k": {"params": [], "function": "a::f<1, 2>"}}
    named = manifest(function="f<1>", source="k.cu")
    assert parse_manifest(named.to_table()) == named
