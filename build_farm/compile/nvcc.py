"""Compile a unit with nvcc, in two tasks: preprocess it, then do the rest.

nvcc only runs other programs. We ask for their commands (`--dryrun`) and run them ourselves, so:

- every unit is preprocessed before any is compiled, at no extra cost;
- the second task reads no source, so it runs on any node and is cached by its content;
- the source's real path, which nvcc hashes into the names of private symbols, is left out.
"""

import os
import re
import shlex
from bisect import bisect
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import zstandard

from build_farm.compile import signatures
from build_farm.compile.failure import Failure, StepError
from build_farm.compile.inputs import InputTracker, Lookup, lookup_for
from build_farm.compile.task_dir import FAKE_ROOT, TaskDir, link_to
from build_farm.compile.unit import Code, Scan, Unit
from kernelpkg.model import codec
from kernelpkg.model.flags import tokenize
from kernelpkg.sources.includes import INCLUDED, scan_flags

_OUTPUT = "code.out"
_PREPROCESSING = re.compile(r'"\$CXX" (.* -E .*|-E .*) "[^" ]+" -o "([^" ]+\.ii)" *')
# nvcc does not escape these, so the shell would expand them inside a flag.
_EXPANDING = re.compile(r'(?<!\\)[$`](?!CXX"|CICC_PATH/|NVVMIR_LIBRARY_DIR/)')
_TRACING = "-dI -fno-canonical-system-headers -fno-working-directory"
_RAW_STRING = re.compile(rb'R"([^ ()\\\n"]{0,16})\(.*?\)\1"', re.S)
_OUTPUT_LINE = re.compile(
    rb'\n#(?: (\d+) "((?:[^"\\\n]|\\.)*)"([ 1-4]*)|(include_next|include|import) ([<"][^\n]*))'
)


class Preprocess(NamedTuple):
    unit: Unit

    def run(self, task_dir: TaskDir) -> Scan:
        unit, source = self.unit, link_to(self.unit.source)
        first, last, search = _search_flags(unit, task_dir)
        tracker = InputTracker(task_dir, search)
        arguments = list(_find_pre_includes(unit.arguments, tracker))
        is_host = unit.form == "host"
        steps = _host_steps(unit, arguments) if is_host else _nvcc_steps(unit, arguments, task_dir)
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
                texts[output] = _read_output(task_dir.folder / output, source, files, lookups)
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
            raise StepError(Failure("crash", f"{task_dir.toolchain} listed no preprocessing step"))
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


def _nvcc_steps(unit: Unit, arguments: list[str], task_dir: TaskDir) -> list[str]:
    """Return nvcc's commands for an empty file of the source's name, without local paths."""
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
    # Leave the macros out of the second step, so that unused ones do not change the unit's key.
    rest = shlex.join(word for word in words if not re.match(r"-[DU].", word))
    text = f"{unit.stem}.ii"
    return [
        f'"$CXX" -E -x c++ {shlex.join(words)} "source" -o "{text}"',
        _without_folder(f'"$CXX" -c {rest} {text} -o {_OUTPUT}'),
    ]


def _without_folder(step: str) -> str:
    """Return `step` with a flag that keeps the task's folder out of debugging information."""
    compiles = step.startswith('"$CXX"') and not _PREPROCESSING.fullmatch(step)
    return f'{step} -fdebug-prefix-map="$PWD"=.' if compiles else step


def _search_flags(unit: Unit, task_dir: TaskDir) -> tuple[str, str, list[str]]:
    """Return the flags to put before and after nvcc's own, and the folders in search order."""
    toolchain = task_dir.toolchain
    plain, system = unit.search

    def tools(*prefixes: str) -> list[str]:
        return [f"tools/{name}" for name in toolchain.headers if name.startswith(prefixes)]

    toolkit, wheels = tools("cuda"), tools("wheel")
    if unit.form != "cubin":
        system += tools("tvm-ffi", "dlpack", "python")
    builtin = toolchain.system_dirs
    taken: set[str] = set()

    def new(folders: Iterable[str]) -> list[str]:
        real = {folder: os.path.realpath(task_dir.locate(folder)) for folder in folders}
        kept = [folder for folder in real if real[folder] not in taken]
        taken.update(real.values())
        return kept

    # g++ ignores -I for a folder that is also a system folder. Drop such repeats, so that it
    # searches in the order that is returned.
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
    """Yield `arguments`, with each `-include FILE` looked up in the module's folder first."""
    for option, name, words in tokenize(arguments):
        if option == "-include":
            is_own = tracker.look_for(Lookup(name, "src")) == f"src/{name}"
            yield from ("-include", f"src/{name}" if is_own else name)
        else:
            yield from words


def _read_output(path: Path, source: str, files: set[str], lookups: set[Lookup]) -> bytes:
    """Return the output of `g++ -E -dI`, ready to compile. Add what it read to the two sets.

    `-dI` echoes each #include with its macros expanded, even one that an include guard made a
    no-op. Those lines are dropped, and each file name is moved under FAKE_ROOT.
    """
    output = b"\n" + path.read_bytes()
    raw = [edge for match in _RAW_STRING.finditer(output) for edge in match.span()]
    stack = [source]
    files.add(source)

    def visit(match: re.Match[bytes]) -> bytes:
        if raw and bisect(raw, match.start()) % 2:
            return match[0]
        number, name, flags, directive, rest = match.groups()
        if directive:
            if token := INCLUDED.match(rest):
                lookups.add(lookup_for(os.fsdecode(token[1]), stack[-1], b"next" in directive))
            return b"\n"
        if flags.startswith(b" 1"):
            stack.append(os.fsdecode(re.sub(rb"\\(.)", rb"\1", name) if b"\\" in name else name))
            files.add(stack[-1])
        elif flags.startswith(b" 2") and len(stack) > 1:
            stack.pop()
        if name.startswith(b"<"):  # <built-in> or <command-line>
            return match[0]
        return b'\n# %s "%s%s"%s' % (number, FAKE_ROOT.encode(), name, flags)

    return _OUTPUT_LINE.sub(visit, output)[1:]
