"""Patches: hunk by hunk, on a private copy, and part of the identity."""

import difflib
import random

import pytest

from build_farm.patching.diff import apply_diff, parse_diff
from build_farm.patching.series import apply_patches
from kernelpkg.errors import InputError
from kernelpkg.sources.local import load_sources
from tests.farm.kit import (
    KERNEL,
    SLIM,
    build_one,
    bundle_of,
    differences,
    module,
    quick_module,
    real,
    write,
)
from tests.support.program import kernelpkg

TEXT = "".join(f"line {n}\n" for n in range(1, 41))


def diff(old, new, path="f"):
    names = (
        "/dev/null" if text is None else f"{side}/{path}"
        for side, text in zip("ab", (old, new), strict=True)
    )
    return "".join(difflib.unified_diff(*((t or "").splitlines(True) for t in (old, new)), *names))


def change(text, *numbers, to="fixed"):
    for number in numbers:
        text = text.replace(f"line {number}\n", f"{to} {number}\n")
    return text


def apply(patch, text):
    (parsed,) = parse_diff(patch.encode())
    content, placements = apply_diff(parsed, None if text is None else text.encode())
    return None if content is None else content.decode(), [placed.state for placed in placements]


def test_each_hunk_gets_its_own_verdict():
    patch = diff(TEXT, change(TEXT, 5, 20, 35))
    upstream = "new\n" * 9 + change(change(TEXT, 20), 35, to="rewritten")
    patched, states = apply(patch, upstream)
    assert states == ["applied", "already in the source", "conflicts"]
    assert patched == change(upstream, 5)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (TEXT, TEXT + "appended\n"),
        (TEXT, "prepended\n" + TEXT),
        (TEXT, TEXT.replace("line 40\n", "")),
        (TEXT, TEXT.replace("line 1\n", "")),
        ("only\n", "only\nand more\n"),
        ("only\n", "more and\nonly\n"),
        (None, TEXT),
        (TEXT, None),
    ],
)
def test_a_patch_is_never_applied_twice(old, new):
    assert apply(diff(old, new), old) == (new, ["applied"])
    assert apply(diff(old, new), new) == (new, ["already in the source"])


def test_random_edits_of_repetitive_text_are_reproduced():
    generator = random.Random(1)
    for _ in range(500):
        old = [f"{generator.randrange(6)}\n" for _ in range(generator.randrange(1, 60))]
        new = list(old)
        for _ in range(generator.randrange(1, 5)):
            at = generator.randrange(len(new) + 1)
            new[at : at + generator.randrange(3)] = ["x\n"] * generator.randrange(3)
        if old != new:
            old, new = "".join(old), "".join(new)
            assert apply(diff(old, new), old)[0] == new, diff(old, new)


def test_a_mailed_or_edited_patch_applies_as_a_clean_one():
    old, new = "a\n\nb\nc\n", "a\n\nB\nc\n"
    mail = (
        f"Subject: fix\n\n- why\n---\n f | 2 +-\n\ndiff --git a/f b/f\n{diff(old, new)}-- \n2.39\n"
    )
    assert apply("\ufeff" + mail.replace("\n \n", "\n\n").replace("\n", "\r\n"), old)[0] == new
    assert apply(mail, old.replace("\n", "\r\n"))[0] == new.replace("\n", "\r\n")
    no_newline = "--- f\n+++ f\n@@ -1 +1 @@\n-a\n\\ No newline at end of file\n+b\n\\ No newline\n"
    assert apply(no_newline, "a")[0] == "b"


@pytest.mark.parametrize(
    ("patch", "said"),
    [
        ("just words\n", "no unified diff"),
        ("--- a/f\n+++ b/f\n@@ -1,3 +1,3 @@\n-a\n+b\n", "wrong length"),
        ("--- a/f\n+++ b/f\n@@ -1 +1 @@\n-a\n+b\n+c\n", "wrong length"),
        ("diff --git a/f b/g\nsimilarity index 100%\nrename from f\nrename to g\n", "renames"),
    ],
)
def test_a_patch_that_would_be_half_applied_is_refused(patch, said):
    with pytest.raises(InputError, match=said):
        parse_diff(patch.encode())


@pytest.mark.parametrize("compiler", ["nvcc", "nvrtc"])
def test_patches_give_the_code_of_edited_sources_and_touch_nothing(tmp_path, compiler):
    real(compiler)
    env = SLIM if compiler == "nvrtc" else None
    before = {
        "k.cu": "#include <via.h>\n" + KERNEL,
        "inc/via.h": '#include "../v.h"\n#include <gone.h>\n',
    }
    before |= {
        "v.h": "#define VALUE 1\n",
        "inc/gone.h": "#error\n",
        "late/gone.h": "",
        "unread": "a\n",
    }
    after = {"v.h": '#include "new/n.h"\n', "new/n.h": "#define VALUE 2\n"}
    after |= {"inc/gone.h": None, "unread": "b\n"}
    patch = "".join(diff(before.get(name), text, name) for name, text in after.items())
    options = {"include_dirs": ["inc", "late"]}
    folder = module(tmp_path / "m", before | {"p.patch": patch}, patches=["p.patch"], **options)
    cell = build_one(folder, env=env)
    bundle = bundle_of(cell)

    edited = {name: text for name, text in (before | after).items() if text is not None}
    by_hand = build_one(module(tmp_path / "edited", edited, **options), env=env)
    assert bundle.files == bundle_of(by_hand).files and bundle.key != bundle_of(by_hand).key
    assert all((folder / name).read_text() == text for name, text in before.items())
    assert [hunk["state"] for hunk in bundle.built_with["patches"][0]["hunks"]] == ["applied"] * 4
    assert differences(folder, cell) == []
    write(folder, {"new/n.h": "", "unread": "c\n"})
    assert {"unread differs", "new/n.h is new, and would be included"} <= set(
        differences(folder, cell)
    )


def test_a_patch_recompiles_only_the_units_that_read_its_file(tmp_path, toolkit):
    files = {"k.cu": "#include <lib/v.h>\n" + KERNEL, "other.cu": "__device__ int other;\n"}
    upstream = write(tmp_path / "upstream", {"data/include/lib/v.h": "#define VALUE 1\n"})
    options = {"sources": list(files), "include_dirs": ["../upstream/data/include"]}
    build_one(quick_module(tmp_path / "m", files, **options))
    files["p.patch"] = diff("#define VALUE 1\n", "#define VALUE 2\n", "include/lib/v.h")
    folder = quick_module(tmp_path / "m", files, patches=["p.patch"], **options)
    assert (build_one(folder)["compiled"], toolkit.compiles) == (1, 3)

    write(upstream, {"data/include/lib/v.h": "#define VALUE 2\n"})
    assert "hunk 1 at line 1: already in the source" in kernelpkg("build", folder).stdout
    write(upstream, {"data/include/lib/v.h": "#define VALUE 3\n"})
    error = build_one(folder, "--dry-run", code=1)["error"]
    assert "p.patch: ../upstream/data/include/lib/v.h, hunk 1 at line 1: conflicts" in error
    assert toolkit.compiles == 3


def test_an_absolute_include_cannot_get_round_a_patch(tmp_path):
    files = {"k.cu": f'#include "{tmp_path}/m/v.h"\n' + KERNEL, "v.h": "#define VALUE 1\n"}
    files["p.patch"] = diff(files["v.h"], "#define VALUE 2\n", "v.h")
    folder = quick_module(tmp_path / "m", files, patches=["p.patch"])
    assert "v.h is patched, but" in build_one(folder, code=1)["error"]


@pytest.mark.parametrize(
    ("old", "new", "beside"),
    [
        ("inc/v.h", "inc/v.h.new", {"inc/v.h.new": 2}),
        ("inc/v.h", "inc/v.h.new", {}),
        ("inc/v.h.orig", "inc/v.h", {"inc/v.h.orig": 1}),
        ("inc/v.h", "fixed/v.h", {"fixed/v.h": 2}),
        ("a/kernels/m/inc/v.h", "b/kernels/m/inc/v.h", {}),
        ("inc/v.h\t1970-01-01 00:00:01", "inc/v.h", {}),
    ],
)
def test_the_file_that_is_meant_is_the_one_patched(tmp_path, old, new, beside):
    files = {name: f"{value}\n" for name, value in ({"inc/v.h": 1} | beside).items()}
    files |= {"k.cu": KERNEL, "p.patch": f"--- {old}\n+++ {new}\n@@ -1 +1 @@\n-1\n+2\n"}
    folder = module(tmp_path / "m", files, patches=["p.patch"], include_dirs=["inc"])
    patched = apply_patches(load_sources(folder / "module.toml"))
    assert patched.contents == {str(folder / "inc/v.h"): b"2\n"}


def test_a_twin_of_the_code_does_not_pass_for_the_fix():
    good, bad = (f"a\nb\nc\n{line}\nd\ne\nf\n" for line in ("right", "wrong"))
    patch = diff(good + "-\n" + bad, good + "-\n" + good)
    assert apply(patch, "new\n" * 6 + good + "-\n" + bad)[1] == ["conflicts"]
    assert apply("--- f\n+++ f\n@@ -1 +0,0 @@\n-gone\n", "changed\n")[1] == ["conflicts"]
