"""Compiling a unit with nvcc, in two tasks: preprocessing, and all the rest.

nvcc is a driver that runs a series of programs. We ask it for that series (`--dryrun`) and run it
ourselves, which gives three things. Every unit is preprocessed before any is compiled, at no extra
cost. The second task reads no source, so it can run anywhere and is cached by its content. And the
source's real path, which nvcc hashes into the names of private symbols, can be left out.
"""

import os
import re
import shlex
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import NamedTuple

import zstandard

from build_farm.compile import signatures
from build_farm.compile.failure import Failure, StepError
from build_farm.compile.inputs import InputTracker
from build_farm.compile.task_dir import FAKE_ROOT, TaskDir, link_to
from build_farm.compile.unit import Code, Scan, Unit
from kernelpkg.model import codec
from kernelpkg.sources.includes import Lookup, read_output, scan_flags

_OUTPUT = "code.out"
_PREPROCESSING = re.compile(r'"\$CXX" (.* -E .*|-E .*) "[^" ]+" -o "([^" ]+\.ii)" *')
_PRE_INCLUDE = re.compile(r"(-include|--pre-include)(?:=(.*))?")
# nvcc leaves these to the shell, through which the environment would get into a flag.
_EXPANDING = re.compile(r'(?<!\\)[$`](?!CXX"|CICC_PATH/|NVVMIR_LIBRARY_DIR/)')
_TRACING = "-dI -fno-canonical-system-headers -fno-working-directory"


class Preprocess(NamedTuple):
    unit: Unit

    def run(self, task_dir: TaskDir) -> Scan:
        unit, source = self.unit, link_to(self.unit.source)
        first, last, search = _search_flags(unit, task_dir)
        tracker = InputTracker(task_dir, search)
        arguments = list(_find_pre_includes(unit.arguments, tracker))
        steps = (
            _host_steps(unit, arguments)
            if unit.form == "host"
            else _plan(unit, arguments, task_dir)
        )
        texts: dict[str, bytes] = {}
        files: set[str] = set()
        lookups = {Lookup("stdc-predef.h")}
        failure = None
        for options, output in (m.groups() for m in map(_PREPROCESSING.fullmatch, steps) if m):
            try:
                task_dir.run(f'"$CXX" {first} {options} {last} {shlex.quote(source)} >{output}')
            except StepError as error:
                failure = error.failure
            with suppress(FileNotFoundError):
                found = read_output((task_dir.folder / output).read_bytes(), source, FAKE_ROOT)
                texts[output] = found.text
                files |= found.files
                lookups |= found.lookups
            lookups.update(Lookup(n, "") for n in re.findall(r'-include "?([^" ]+)', options))
            if failure:
                break
        for lookup in lookups:
            tracker.look_for(lookup)
        for path in files:
            tracker.read(path)
        tracker.look_for_tested(files, scan_flags(arguments))
        if failure:
            raise StepError(failure._replace(inputs=tracker.inputs))
        if not texts:
            raise StepError(Failure("crash", f"{task_dir.toolchain} planned no preprocessing step"))
        rest = tuple(step for step in steps if not _PREPROCESSING.fullmatch(step))
        digests = {name: codec.sha256(text) for name, text in texts.items()}
        packed = {name: zstandard.compress(text, 1) for name, text in texts.items()}
        return Scan(
            tracker.inputs,
            codec.digest_of([task_dir.toolchain.versions, task_dir.toolchain.cpu, rest, digests]),
            any(path.startswith("tools/python/") for path in files),
            max(map(len, texts.values())),
            Compile(rest, packed, unit.form == "cubin"),
        )


class Compile(NamedTuple):
    steps: tuple[str, ...]
    texts: Mapping[str, bytes]
    is_cubin: bool

    def run(self, task_dir: TaskDir) -> Code:
        for name, packed in self.texts.items():
            (task_dir.folder / name).write_bytes(zstandard.decompress(packed))
        for step in self.steps:
            task_dir.run(step)
        image = (task_dir.folder / _OUTPUT).read_bytes()
        if not self.is_cubin:
            return Code(image, {})
        ptx, stubs = (
            "".join(path.read_text(errors="replace") for path in task_dir.folder.glob(pattern))
            for pattern in ("*.ptx", "*.stub.c")
        )
        return Code(image, signatures.read_kernels(ptx, stubs))


def _plan(unit: Unit, arguments: list[str], task_dir: TaskDir) -> list[str]:
    """nvcc's steps for an empty file of the source's name, with this machine's paths taken out."""
    toolchain = task_dir.toolchain
    stand_in = f"{unit.stem}.cu"
    (task_dir.folder / stand_in).touch()
    own = ["-cubin"] if unit.form == "cubin" else ["-c", "-Xcompiler=-fPIC"]
    if toolchain.takes_seed and not any("frandom-seed" in flag for flag in arguments):
        own.append(f"--frandom-seed={int(unit.seed[:7], 16)}")
    words = shlex.join([*own, *arguments, stand_in, "-o", _OUTPUT])
    plan = task_dir.run(f'"$NVCC" --dryrun --keep -ccbin "$CXX" {words}')
    task_dir.log[-1] = re.sub(r"(?m)^#\$ .*\n", "", task_dir.log[-1])
    for name, folder in sorted(toolchain.headers.items(), key=lambda item: -len(item[1])):
        plan = plan.replace(f'{folder}"', f'tools/{name}"') if name.startswith("cuda") else plan
    cxx = toolchain.cxx.path if toolchain.cxx else ""
    plan = plan.replace(f'#$ "{os.path.dirname(cxx)}"/{os.path.basename(cxx)} ', '#$ "$CXX" ')
    plan = re.sub(
        r'--orig_src_path_name ".*?/(\w+\.cu)"',
        rf'--orig_src_path_name "{FAKE_ROOT}{unit.seed}/\1"',
        plan,
    )
    steps = re.findall(r"^#\$ (?!\w+=|rm )(.*)", plan, re.M)
    return [_without_folder(_EXPANDING.sub(r"\\\g<0>", step)) for step in steps]


def _host_steps(unit: Unit, arguments: list[str]) -> list[str]:
    words = ["-fPIC", f"-frandom-seed={unit.seed}", *arguments]
    # Without the macros, modules that differ only in those that a unit ignores share its code.
    rest = shlex.join(word for word in words if not re.match(r"-[DU].", word))
    text = f"{unit.stem}.ii"
    return [
        f'"$CXX" -E -x c++ {shlex.join(words)} "source" -o "{text}"',
        _without_folder(f'"$CXX" -c {rest} {text} -o {_OUTPUT}'),
    ]


def _without_folder(step: str) -> str:
    """Keep the bench's path out of debugging information."""
    compiles = step.startswith('"$CXX"') and not _PREPROCESSING.fullmatch(step)
    return f'{step} -fdebug-prefix-map="$PWD"=.' if compiles else step


def _search_flags(unit: Unit, task_dir: TaskDir) -> tuple[str, str, list[str]]:
    """The flags to put before and after nvcc's own, and the folders in the order of search."""
    toolchain = task_dir.toolchain
    plain, system = unit.search

    def tools(*prefixes: str) -> list[str]:
        return [f"tools/{name}" for name in toolchain.headers if name.startswith(prefixes)]

    toolkit, wheels = tools("cuda"), tools("wheel")
    if unit.form != "cubin":
        system += tools("tvm-ffi", "dlpack", "python")
    builtin = toolchain.cxx.include_dirs if toolchain.cxx else ()
    taken: set[str] = set()

    def new(folders: Iterable[str]) -> list[str]:
        real = {folder: os.path.realpath(task_dir.locate(folder)) for folder in folders}
        kept = [folder for folder in real if real[folder] not in taken]
        taken.update(real.values())
        return kept

    # g++ ignores -I for a folder that is also a system one. Leaving such repeats out keeps its
    # order of search equal to ours.
    new([*toolkit, *builtin])
    system, plain, wheels = new(system), new(plain), new(wheels)
    last = [
        *(f"-isystem{folder}" for folder in (toolkit if unit.form == "host" else []) + system),
        *(f"-idirafter{folder}" for folder in wheels),
    ]
    return (
        shlex.join(f"-I{folder}" for folder in plain),
        f"{shlex.join(last)} {_TRACING}",
        [*plain, *toolkit, *system, *builtin, *wheels],
    )


def _find_pre_includes(arguments: Iterable[str], tracker: InputTracker) -> Iterable[str]:
    """`-include FILE` looks first in the current folder, which a manifest means as its own."""
    words = iter(arguments)
    for word in words:
        if match := _PRE_INCLUDE.fullmatch(word):
            name = match[2] or next(words, "")
            is_own = tracker.look_for(Lookup(name, "src")) == f"src/{name}"
            yield from ("-include", f"src/{name}" if is_own else name)
        else:
            yield word
