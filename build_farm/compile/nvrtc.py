"""Compile a cubin with NVRTC, which needs no toolkit and no g++."""

import codecs
import os
import re
import shlex
import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from build_farm.compile import functions, signatures, targets, tree
from build_farm.compile.failure import Failure, StepError
from build_farm.compile.nvrtc_search import HeaderSearch, Lookup
from build_farm.compile.task_dir import TaskDir, link_to, ref_of
from build_farm.compile.unit import Code, Scan, Unit
from build_farm.toolchains.inspect import NVRTC_SCRIPT
from kernelpkg.model import codec
from kernelpkg.model.flags import tokenize
from kernelpkg.sources.includes import scan_flags

_PRELUDE = Path(__file__).with_name("nvrtc_prelude.h")
_HERE = "/proc/self/cwd"  # given a relative path, NVRTC would record the task's folder
# NVRTC has no C library. The prelude stands in for the headers that kernels commonly include.
_STANDARD = ("assert", "float", "limits", "math", "stddef", "stdint", "stdio", "stdlib", "string")
_STAND_INS = (*(f"{n}.h" for n in _STANDARD), *(f"c{n}" for n in _STANDARD), "cuda_runtime.h")
_FOR_NVCC_ALONE = re.compile(
    r"-O\d|-g|-m64|--?(expt-)?(relaxed-constexpr|extended-lambda)|--?(no-)?compress.*|-Werror"
    r"|--?Wno-deprecated-gpu-targets|--?allow-unsupported-compiler|--?forward-unknown.*"
    r"|--?static-global-template-stub.*|--?res(ource)?-usage"
)
# Of g++'s options, those that change device code too, and those that cannot.
_FOR_THE_PREPROCESSOR = re.compile(r"-[DU].*|-f(un)?signed-char")
_FOR_GXX_ALONE = re.compile(r"-(?!Wp,)[WOgmf].*|-std=.*|-(pthread|pipe|w|pedantic.*|rdynamic)")
# The options of NVRTC, and of the ptxas within it, that read a file.
_READS_A_FILE = re.compile(r"@|--?(optf|[\w-]*(pch|include|file|path|dir)\b)")
_FOR_MESSAGES = re.compile(r"--(diag|display)_")
_KEPT = re.compile(r"--?(std|maxrregcount|diag-\w+|ftz|fmad|prec-\w+)")


class ListInputs(NamedTuple):
    unit: Unit

    def run(self, task_dir: TaskDir) -> Scan:
        plain, system = self.unit.search
        toolkit = [f"tools/{name}" for name in task_dir.toolchain.headers]
        tracker = HeaderSearch(task_dir, [*plain, *system, *toolkit])
        first = [*_pre_included(self.unit, tracker), link_to(self.unit.source)]
        flags = scan_flags(self.unit.arguments)
        tracker.follow(first, flags)
        inputs = tracker.inputs
        collector = tree.Collector()
        for path in tracker.paths:
            collector.add(task_dir.locate(path))
        copy = collector.tree(task_dir.links)
        task = Compile(
            "".join(f'#include "{os.path.join(_HERE, path)}"\n' for path in first)
            + functions.only_checked(self.unit.functions),
            (
                *_options(self.unit),
                *(f"-I{_HERE}/{folder}" for folder in (*plain, *system, "standard", *toolkit)),
                *(f"-I{_HERE}/../{folder}" for folder in toolkit),  # for `#include MACRO`
            ),
            copy,
            {path: Path(path).read_bytes() for path in copy.files},
            dict(self.unit.functions),
            self.unit.needs_types,
        )
        prelude = codec.sha256(_PRELUDE.read_bytes())
        key = codec.digest_of([task_dir.toolchain.versions, prelude, self.unit, inputs.to_json()])
        return Scan(inputs, key, compile=task)


class Compile(NamedTuple):
    """Compiles copies of the files, with their times zeroed, since line tables record times."""

    text: str
    options: tuple[str, ...]
    copy: tree.Tree
    contents: Mapping[str, bytes]
    functions: Mapping[str, str]
    needs_types: bool

    def run(self, task_dir: TaskDir) -> Code:
        def write(path: Path, content: bytes) -> str:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content.removeprefix(codecs.BOM_UTF8))  # which NVRTC cannot read
            os.utime(path, (0, 0))
            return str(path)

        here, kept = task_dir.folder / "here", task_dir.folder / "contents"
        write(here / "standard/prelude", _PRELUDE.read_bytes())
        for name in _STAND_INS:
            write(here / "standard" / name, b'#include "prelude"\n')
        folders = self.copy.create_copy(
            task_dir.folder / "copy", lambda path: write(kept / path[1:], self.contents[path])
        )
        for link, folder in folders.items():
            (here / link).parent.mkdir(exist_ok=True)
            (here / link).symlink_to(folder)
        (here / "functions").write_text("\n".join(self.functions.values()))

        def command(options: Iterable[str], added: str = "") -> str:
            (here / "unit").write_bytes(os.fsencode(self.text + added))
            script = [sys.executable, "-I", "-S", NVRTC_SCRIPT, task_dir.toolchain.path]
            return shlex.join([*script, *options])

        def written(name: str) -> str:
            return (here / name).read_text(errors="replace")

        def debug(text: str) -> str:
            virtual = self.options[0].replace("sm_", "compute_")  # so that ptxas does not run
            again = command(targets.for_debugging([virtual, *self.options[1:]]), text)
            return (
                written("code.ptx") if task_dir.try_again(again, self.needs_types, "here") else ""
            )

        task_dir.run(command(self.options), "here")
        ptx, image = written("code.ptx"), (here / "code.cubin").read_bytes()
        symbols = dict(zip(self.functions, written("symbols").split(), strict=True))
        return Code(image, signatures.read_kernels(ptx, "", symbols, self.needs_types, debug))


def _options(unit: Unit) -> Iterator[str]:
    """Translate nvcc's flags for NVRTC. Pass an unknown one on, for NVRTC to report."""
    yield from (f"-arch={targets.named_archs(unit.flags)[0]}", "-default-device")
    for flag, value, written in tokenize(unit.arguments):
        if flag in ("-D", "-U"):
            yield from (flag + macro for macro in _listed(value))
        elif flag == "-Xptxas":
            yield from (f"--ptxas-options={_reading_nothing(o)}" for o in value.split(","))
        elif flag == "-Xcicc" or (flag == "-Xcudafe" and not _FOR_MESSAGES.match(value)):
            raise StepError(Failure("error", f"NVRTC has nothing like {flag} {value}"))
        elif flag in ("-Xcompiler", "-Xpreprocessor"):
            yield from _for_the_preprocessor(value)
        elif _KEPT.fullmatch(flag):
            yield f"{flag}={value}"
        elif not (value or _FOR_NVCC_ALONE.fullmatch(flag)):
            yield from map(_reading_nothing, written)


def _for_the_preprocessor(value: str) -> Iterator[str]:
    """Yield the options in -Xcompiler's value that change device code, which g++ preprocesses."""
    try:
        words = shlex.split(" ".join(_listed(value)))
    except ValueError as error:
        raise StepError(Failure("error", f"cannot split -Xcompiler {value}: {error}")) from None
    for name, macro, written in tokenize(words):
        option = name + macro if name in ("-D", "-U") else " ".join(written)
        if _FOR_THE_PREPROCESSOR.fullmatch(option):
            yield option
        elif not _FOR_GXX_ALONE.fullmatch(option):
            raise StepError(Failure("unobserved", f"-Xcompiler {option} may add an input"))


def _reading_nothing(option: str) -> str:
    if any(map(_READS_A_FILE.match, option.split())):
        raise StepError(Failure("unobserved", f"{option} reads a file"))
    return option


def _listed(value: str) -> list[str]:
    """Split a value as nvcc does, at each comma that is neither escaped nor quoted."""
    return [item.replace("\\,", ",") for item in re.findall(r'(?:\\.|"[^"]*"|[^,])+', value)]


def _pre_included(unit: Unit, tracker: HeaderSearch) -> Iterator[str]:
    for flag, name, _ in tokenize(unit.arguments):
        if name and flag == "-include":
            found = tracker.look_for(Lookup(name, "" if ref_of(name) else "src"))
            if found is None:
                raise StepError(Failure("header", f"cannot find {name}", name, tracker.inputs))
            yield found
