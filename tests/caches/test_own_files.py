"""The copy of a JIT module's own files finds the headers and libraries that the originals would."""

import subprocess
from pathlib import Path

import pytest

from kernelpkg.jit.adapter import NotCovered
from kernelpkg.jit.ninja_build import NinjaBuild, describe
from kernelpkg.jit.own_files import Workspace, bind_copy
from kernelpkg.model.manifest import Manifest
from kernelpkg.settings import load_settings


def copy_of(files, links={}, flags=()):  # noqa: B006
    """Return the sources of src/a.cc, which searches inc/."""
    for name, content in ({"inc/v.h": "wrong"} | files | links).items():
        (path := Path(name)).parent.mkdir(parents=True, exist_ok=True)
        path.symlink_to(content) if name in links else path.write_text(content)
    here = Path.cwd()
    manifest = Manifest(
        "m", "0", (f"{here}/src/a.cc",), "library", include_dirs=(f"{here}/inc",), cxx_flags=flags
    )
    return bind_copy(manifest, Workspace(here / "copies", {}, {}))


def preprocessed(sources):
    manifest = sources.manifest
    search, source = map(sources.locate, (*manifest.include_dirs, *manifest.sources))
    command = "g++", "-E", "-P", *manifest.cxx_flags, f"-I{search}", source
    return subprocess.check_output(command, text=True).strip()


@pytest.mark.parametrize(
    ("source", "flags"),
    [
        ("#include H", ('-DH="v.h"',)),
        ('#include "names.h"\n#include NAMED', ()),
        ('#if __has_include("flag.h")\nright\n#endif', ()),
    ],
)
def test_a_header_that_no_include_line_names_is_copied(source, flags):
    files = {"src/v.h": "right", "src/flag.h": "", "inc/names.h": '#define NAMED "v.h"'}
    assert preprocessed(copy_of(files | {"src/a.cc": source}, flags=flags)) == "right"


@pytest.mark.parametrize(
    ("files", "links"),
    [
        (
            {"real/a.cc": '#include "v.h"', "real/v.h": "wrong", "src/v.h": "right"},
            {"src/a.cc": "../real/a.cc"},
        ),
        (
            {"real/a.cc": '#include "b.h"', "real/b.h": '#include "v.h"', "src/v.h": "right"},
            {"src/a.cc": "../real/a.cc", "src/b.h": "../real/b.h"},
        ),
        (
            {"src/a.cc": "#include <l/k.h>", "x/y/k.h": '#include "../v.h"', "x/v.h": "right"},
            {"inc/l": "../x/y"},
        ),
    ],
)
def test_a_link_that_decides_which_header_is_found_is_not_covered(files, links):
    with pytest.raises(NotCovered, match="a symbolic link decides"):
        copy_of(files, links)


def test_a_folder_of_links_as_in_a_config_map_is_covered():
    files = {"data/a.cc": '#include "v.h"', "data/v.h": "right"}
    links = {"src/a.cc": "../data/a.cc", "src/v.h": "../data/v.h"}
    assert preprocessed(copy_of(files, links)) == "right"


def test_a_package_below_the_build_folder_is_still_linked_from_the_package():
    here = Path.cwd()
    Path("a.cc").write_text("int x;")
    link_flags = (f"-L{here}/venv/torch/lib",)
    manifest = Manifest("m", "0", (f"{here}/a.cc",), "library", link_flags=link_flags)
    packaged = {f"{here}/venv/torch": "${torch}"}
    sources = bind_copy(manifest, Workspace(here / "copies", {"inline": str(here)}, packaged))
    assert sources.manifest.link_flags == ("-L${torch}/lib",)


@pytest.mark.parametrize("folder", [".", "lib", "{here}/lib"])
def test_a_library_in_the_build_folder_is_not_covered(folder):
    Path("a.cc").write_text("int x;")
    ninja = (
        f"ldflags = -L{folder.format(here=Path.cwd())} -lz\n"
        "rule compile\n  command = $cxx $cflags -c $in -o $out\n"
        "rule link\n  command = $cxx $in $ldflags -o $out\n"
        "build a.o: compile a.cc\nbuild a.so: link a.o\ndefault a.so\n"
    )
    with pytest.raises(NotCovered, match="libraries in its build folder"):
        describe(NinjaBuild("torch", Path.cwd(), ninja, ""), load_settings(arch="9.0"))
