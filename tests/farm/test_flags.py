"""The tokenizer for compiler flags, and the scanner for #include lines."""

import pytest

from kernelpkg.errors import InputError
from kernelpkg.model.flags import split_search_dirs, tokenize
from kernelpkg.sources.includes import quoted_names


@pytest.mark.parametrize(
    ("line", "options"),
    [
        ("-Ia -I=b -I c --include-path d", [("-I", folder) for folder in "abcd"]),
        ("-t4 --threads 2 -time", [("-t", "4"), ("-t", "2"), ("-time", "")]),
        ("--gpu-architecture sm_90 -arch=sm_80", [("-arch", "sm_90"), ("-arch", "sm_80")]),
        ("-Xptxas -arch=sm_86 -O3", [("-Xptxas", "-arch=sm_86"), ("-O3", "")]),
        ("-Werror reorder -Werror -Ia", [("-Werror", "reorder"), ("-Werror", ""), ("-I", "a")]),
        ("-include", [("-include", "")]),
    ],
)
def test_each_option_gets_its_value_and_keeps_its_words(line, options):
    found = list(tokenize(line.split()))
    assert [(option.name, option.value) for option in found] == options
    assert [word for option in found for word in option.words] == line.split()


@pytest.mark.parametrize("line", ["-Xcudafe @file", "-Xcompiler -O2,@file", "-Xpreprocessor -Ia"])
def test_a_value_cannot_hide_an_input(line):
    with pytest.raises(InputError):
        split_search_dirs(line.split())


def test_a_name_is_found_however_a_macro_uses_it():
    source = b'#include <a.h>\n#include WRAP("b.h")\n#define PICK(x) \\\n "c.h"\nputs("d.h");\n'
    assert quoted_names(source) == {"a.h", "b.h", "c.h"}
