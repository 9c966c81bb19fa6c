"""Make a module at random and change one thing. If a fresh compile notices, so must a client.

Each part of a module puts a number into the library. Plain g++, run on the changed files, is the
judge of whether that number changes.
"""

import ctypes
import itertools
import os
import random
import shutil
import subprocess

import pytest

from kernelpkg.sources.local import load_sources
from tests.farm.kit import build, bundle_of, module, write

FOLDERS = ["a", "b", "deep/c", "../beside"]
SEARCH_FLAGS = ["--include-directory={}", "--include-directory-after={}", "-Wp,-I{}", "-I{}"]
INCLUDES = [
    '#include "{n}.h"',
    "#include <{n}.h>",
    "#include TEXT(PASTE({n}, ).h)",
    '#if __has_include(TEXT(PASTE({n}, ).h))\n#include "{n}.h"\n#else\n#define {N} 0\n#endif',
    "#import <{n}.h>",
]
PRELUDE = "#define TEXT(x) TEXT_(x)\n#define TEXT_(x) #x\n#define PASTE(a, b) a##b\n"


class Sample:
    """A library whose `value()` is a sum of parts, and the changes that can be made to it."""

    def __init__(self, top, seed):
        self.random = random.Random(seed)
        self.folder = top / "m"
        self.numbers = itertools.count(1)
        self.cxx_flags, self.link_flags, self.lines, self.terms = ["-w"], [], [], []
        self.files = {}  # each place that may be read, and the function that fills it
        self.folder.mkdir(parents=True)
        self.search = self.random.sample(FOLDERS, 3)
        for folder in self.search:
            self.cxx_flags.append(self.random.choice(SEARCH_FLAGS).format(f"${{.}}/{folder}"))
        kinds = [self.forced, self.incbin, self.archive, self.linked_source, self.script]
        for index, kind in enumerate([self.header, self.header, *self.random.sample(kinds, 3)]):
            kind(f"part{index}")
        value = f'extern "C" long value() {{ return {" + ".join(self.terms)}; }}'
        # -I in the flags is moved to include_dirs, where a root is not spelt out.
        flags = [
            flag.replace("-I${.}/", "-I") if flag[1] == "I" else flag for flag in self.cxx_flags
        ]
        module(
            self.folder,
            {"m.cc": PRELUDE + "\n".join([*self.lines, value])},
            name=f"m{seed}",
            kind="library",
            sources=["m.cc"],
            cxx_flags=flags,
            link_flags=self.link_flags,
        )

    def place(self, names, fill):
        """Fill one of the places at random. The others are where a change may add a file."""
        self.files |= {os.path.normpath(self.folder / name): fill for name in names}
        self.fill(os.path.normpath(self.folder / self.random.choice(names)))

    def fill(self, path):
        os.makedirs(os.path.dirname(path), exist_ok=True)
        self.files[path](path, next(self.numbers))

    def text(self, template):
        return lambda path, number: write(self.folder, {path: template.replace("@", str(number))})

    def header(self, name):
        self.lines.append(self.random.choice(INCLUDES).format(n=name, N=name.upper()))
        self.terms.append(name.upper())
        fill = self.text(f"#define {name.upper()} @\n")
        self.place([f"{folder}/{name}.h" for folder in self.search], fill)
        self.files[str(self.folder / f"{name}.h")] = fill

    def forced(self, name):
        flag = self.random.choice(["--include={}", "-imacros{}", "-Wp,-include,{}"])
        self.cxx_flags.append(flag.format(f"{name}.h"))
        self.terms.append(name.upper())
        self.place([f"{f}/{name}.h" for f in self.search], self.text(f"#define {name.upper()} @\n"))

    def incbin(self, name):
        top = self.random.choice([self.folder.parent, "${.}/.."])
        self.cxx_flags += (f"-Wa,-I{top}/data{n}" for n in (1, 2))
        directive = self.random.choice([".incbin", ".include"])
        self.lines.append(
            f'asm(".pushsection .rodata; {name}: {directive} \\"{name}.s\\"\\n.popsection");\n'
            f'extern "C" __attribute__((visibility("hidden"))) const char {name}[];'
        )
        is_text = directive == ".incbin"
        self.terms.append(f"atoi({name})")
        self.lines.append('extern "C" int atoi(const char*);')
        fill = self.text("@\0" if is_text else '.asciz "@"\n')
        self.place([f"../data{n}/{name}.s" for n in (1, 2)], fill)

    def function(self, name):
        self.lines.append(f'extern "C" int {name}();')
        self.terms.append(f"{name}()")

    def archive(self, name):
        mode = self.random.choice(["rcsD", "rcsDT"])

        def fill(path, number):
            make = f"g++ -x c -fPIC -c - -o {name}.o && rm -f {path} && ar {mode} {path} {name}.o"
            source = f"int {name}() {{ return {number}; }}".encode()
            subprocess.run(make, shell=True, cwd=os.path.dirname(path), input=source, check=True)

        self.function(name)
        flag = self.random.choice(["-L{}", "-Wl,--library-path={}", "-L${{.}}/{}"])
        self.link_flags += [flag.format("lib1"), flag.format("lib2"), f"-l{name}"]
        self.place([f"lib{n}/lib{name}.a" for n in (1, 2)], fill)

    def linked_source(self, name):
        self.function(name)
        write(self.folder, {f"{name}.cc": f'extern "C" int {name}() {{\n#include <{name}.h>\n}}'})
        self.link_flags += ["-fPIC", "-Ilate1", "-Ilate2", f"{name}.cc"]
        self.place([f"late{n}/{name}.h" for n in (1, 2)], self.text("return @;"))

    def script(self, name):
        self.lines.append(f'extern "C" char {name}[];')
        self.terms.append(f"(long){name}")
        write(self.folder, {f"{name}.ld": f"INCLUDE {name}.inc\n"})
        self.link_flags += ["-Lscripts", f"{name}.ld"]
        self.place([f"scripts/{name}.inc", f"{name}.inc"], self.text(f"{name} = ABSOLUTE(@);"))

    def change(self, path):
        """Add, edit or remove a file, or point its name at another. Return what was done."""
        how = self.random.choice(["edit", "edit", "relink", "remove"])
        if not os.path.exists(path) or how == "edit":
            self.fill(path)
            os.utime(path, (0, 0))
            return "fill"
        os.unlink(path)
        if how == "relink":
            self.fill(path)
            os.rename(path, f"{path}.other")
            os.symlink(f"{path}.other", path)
        return how

    def fresh_value(self, output):
        """What plain g++ makes of the files now, or None if it fails."""
        cxx, link = (
            [f.replace("${.}", ".") for f in fs] for fs in (self.cxx_flags, self.link_flags)
        )
        cxx.sort(key=lambda flag: flag[1] != "I")  # include_dirs come first
        steps = (
            ["-fPIC", *cxx, "-c", "m.cc", "-o", f"{output}.o"],
            ["-shared", f"{output}.o", *link, "-o", output],
        )
        for words in steps:
            if subprocess.call(["g++", *words], cwd=self.folder, stderr=subprocess.DEVNULL):
                return None
        return value_of(output)


def value_of(library):
    return ctypes.CDLL(str(library)).value()


def check(seeds, tmp_path):
    samples = [Sample(tmp_path / str(seed) / "top", seed) for seed in seeds]
    cells = build(*(sample.folder for sample in samples))
    noticed = 0
    for seed, sample, cell in zip(seeds, samples, cells, strict=True):
        top, inputs = sample.folder.parent, bundle_of(cell).inputs
        built = value_of(f"{cell['path']}/module.so")
        assert built == sample.fresh_value(top.parent / "fresh.so"), seed
        shutil.copytree(top, top.parent / "kept")
        for number, path in enumerate(sample.files):
            assert not load_sources(sample.folder / "module.toml").differences(inputs), seed
            how = sample.change(path)
            if load_sources(sample.folder / "module.toml").differences(inputs):
                noticed += 1
            else:
                assert sample.fresh_value(top.parent / f"{number}.so") == built, (seed, how, path)
            shutil.rmtree(top)
            shutil.copytree(top.parent / "kept", top)
    assert noticed >= 5 * len(seeds)  # each part's own file, at least


def test_a_change_that_a_compiler_notices_is_a_miss(tmp_path):
    check(range(10), tmp_path)


@pytest.mark.slow
def test_many_more_modules(tmp_path):
    check(range(10, 110), tmp_path)
