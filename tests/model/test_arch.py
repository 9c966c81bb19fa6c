import pytest
from hypothesis import given
from hypothesis import strategies as st

from kernelpkg.errors import InputError
from kernelpkg.model.arch import Arch, Cuda, parse_arch, parse_archs, parse_cuda
from tests.support import strategies


@pytest.mark.parametrize("text", ["9.0a", "90a", "sm90a", "SM_90a", "compute_90a", " sm_90A "])
def test_spellings_of_an_arch(text):
    assert parse_arch(text) == Arch(9, 0, "a")


def test_lists_are_split_by_space_comma_or_semicolon():
    found = parse_archs(["8.0 9.0a,100f;12.0+PTX", "sm_80"])
    assert list(map(str, found)) == ["sm_80", "sm_90a", "sm_100f", "sm_120"]


@pytest.mark.parametrize("text", ["", "h100", "9", "10", "sm_80a", "9.0f", "9.0b", "1000", "9.00"])
def test_unknown_or_ambiguous_archs_are_named(text):
    with pytest.raises(InputError, match=f"unknown GPU arch '{text}'"):
        parse_arch(text)


@pytest.mark.parametrize("text", ["cu130", "13", "13.0", "13.0.88", "CUDA 13.0", "cu13"])
def test_spellings_of_a_cuda_version(text):
    assert parse_cuda(text) == Cuda(13, 0)


@given(strategies.archs, strategies.cudas)
def test_printed_forms_are_read_back_with_their_suffix(arch, cuda):
    assert parse_arch(str(arch)) == parse_arch(f"{arch.major}.{arch.minor}{arch.suffix}") == arch
    assert parse_cuda(str(cuda)) == parse_cuda(f"cu{cuda.major}{cuda.minor}") == cuda


@given(st.text() | st.text("0123456789.smaf_cu"))
def test_any_text_is_read_or_refused(text):
    for parse in (parse_arch, parse_cuda):
        try:
            value = parse(text)
        except InputError as error:
            assert error.hint
        else:
            assert parse(str(value)) == value


GPUS = ["8.0", "8.6", "8.7", "8.9", "9.0", "10.0", "10.3", "10.7", "11.0", "12.0", "12.1"]


@pytest.mark.parametrize(
    ("built", "runs_on"),
    {
        "sm_80": "8.0 8.6 8.9",
        "sm_86": "8.6 8.9",
        "sm_87": "8.7",
        "sm_90": "9.0",
        "sm_90a": "9.0",
        "sm_100": "10.0 10.3 10.7",
        "sm_100a": "10.0",
        "sm_100f": "10.0 10.3 10.7",
        "sm_103f": "10.3 10.7",
        "sm_110f": "11.0",
        "sm_120a": "12.0",
        "sm_120f": "12.0 12.1",
    }.items(),
)
def test_which_binary_runs_where(built, runs_on):
    assert [gpu for gpu in GPUS if parse_arch(built).runs_on(parse_arch(gpu))] == runs_on.split()
