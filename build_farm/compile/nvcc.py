"""Compile a unit with nvcc, in two tasks: preprocess it, then do the rest.

nvcc only runs other programs. We ask for their commands (`--dryrun`) and run them ourselves, so:

- every unit is preprocessed before any is compiled, at no extra cost;
- the second task seldom reads a file, so it runs on any node and is cached by its content;
- the source's real path, which nvcc hashes into the names of private symbols, is left out.
"""

import os
import re
import shlex
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import zstandard

from build_farm.compile import functions, signatures, targets
from build_farm.compile.cpu import cpu_flags
from build_farm.compile.failure import Failure, StepError
from build_farm.compile.observed import Observed, ask_for_sources, require_seen
from build_farm.compile.preprocessed import with_files_under
from build_farm.compile.task_dir import FAKE_ROOT, LIST_SEARCH, TaskDir, link_to
from build_farm.compile.unit import Code, Scan, Unit
from kernelpkg.model import codec
from kernelpkg.model.flags import tokenize

_OUTPUT = "code.out"
_FUNCTIONS = "functions.inc"
_PREPROCESSING = re.compile(r'"\$CXX" (.* -E .*|-E .*) "[^" ]+" -o "([^" ]+\.ii)" *')
# nvcc does not escape these, so the shell would expand them inside a flag.
_EXPANDING = re.compile(r'(?<!\\)[$`](?!CXX"|CICC_PATH/|NVVMIR_LIBRARY_DIR/)')
_PLAIN_PATHS = "-fno-canonical-system-headers -fno-working-directory"


class Preprocess(NamedTuple):
    unit: Unit

    def run(self, task_dir: TaskDir) -> Scan:
        unit, source, toolchain = self.unit, link_to(self.unit.source), task_dir.toolchain
        first, last, left_out = _search_flags(unit, task_dir)
        observed = Observed(task_dir, unit.flags)
        arguments = list(_find_pre_includes(unit.arguments, observed))
        is_host = unit.form == "host"
        steps = _host_steps(unit, arguments) if is_host else _nvcc_steps(unit, arguments, task_dir)
        debug_steps = _debug_steps(unit, arguments, task_dir) if unit.form == "cubin" else ()
        files = shlex.quote(source)
        if unit.functions:
            (task_dir.folder / _FUNCTIONS).write_text(functions.with_addresses(unit.functions))
            files = f"-include {files} {_FUNCTIONS}"
        texts: dict[str, bytes] = {}
        for options, output in (m.groups() for m in map(_PREPROCESSING.fullmatch, steps) if m):
            try:
                task_dir.run(f'"$CXX" {first} {options} {last} {files} >{output}')
            except StepError as error:
                raise StepError(error.failure._replace(inputs=observed.collect(left_out))) from None
            texts[output] = with_files_under(FAKE_ROOT, (task_dir.folder / output).read_bytes())
        if not texts:
            raise StepError(Failure("crash", f"{toolchain} listed no preprocessing step"))
        require_seen(task_dir, "cc1plus")
        inputs = observed.collect(left_out)
        rest = tuple(step for step in steps if not _PREPROCESSING.fullmatch(step))
        digests = {name: codec.sha256(text) for name, text in texts.items()}
        packed = {name: zstandard.compress(text, 1) for name, text in texts.items()}
        key = [toolchain.compilers_id, toolchain.device_mark, rest, digests]
        return Scan(
            inputs,
            codec.digest_of([*key, debug_steps] if unit.needs_types else key),
            any(item.stamp and item.path.startswith("tools/python/") for item in task_dir.opened),
            () if unit.form == "cubin" else cpu_flags(task_dir, _gxx_words(rest)),
            max(map(len, texts.values())),
            Compile(rest, packed, unit.form == "cubin", debug_steps, unit.needs_types),
        )


class Compile(NamedTuple):
    steps: tuple[str, ...]
    texts: Mapping[str, bytes]
    is_cubin: bool
    debug_steps: tuple[str, ...] = ()  # they write the PTX again, with debugging information
    needs_types: bool = False

    def run(self, task_dir: TaskDir) -> Code:
        for name, packed in self.texts.items():
            (task_dir.folder / name).write_bytes(zstandard.decompress(packed))
        observed = Observed(task_dir)
        symbols: dict[str, str] = {}
        try:
            for step in self.steps:
                task_dir.run(step)
                symbols |= _take_addresses(task_dir) if self.is_cubin else {}
            kernels = self._kernels(task_dir, symbols) if self.is_cubin else {}
        except StepError as error:
            ask_for_sources(task_dir, failed=True)
            raise StepError(error.failure._replace(inputs=observed.collect())) from None
        ask_for_sources(task_dir, failed=False)
        require_seen(task_dir, "ptxas" if self.is_cubin else "as")
        return Code((task_dir.folder / _OUTPUT).read_bytes(), kernels, observed.collect())

    def _kernels(self, task_dir: TaskDir, symbols: Mapping[str, str]) -> signatures.Kernels:
        def written(pattern: str) -> str:
            paths = task_dir.folder.glob(pattern)
            return "".join(path.read_text(errors="replace") for path in paths)

        def debug(text: str) -> str:
            for name, packed in self.texts.items() if text else ():
                (task_dir.folder / name).write_bytes(zstandard.decompress(packed) + text.encode())
            ran = all(task_dir.try_again(step, self.needs_types) for step in self.debug_steps)
            return written("*.ptx") if ran else ""

        ptx, stubs = written("*.ptx"), written("*.stub.c")
        return signatures.read_kernels(ptx, stubs, symbols, self.needs_types, debug)


def _take_addresses(task_dir: TaskDir) -> dict[str, str]:
    """Return the symbols of the manifest's functions, and leave no trace of asking in the PTX."""
    for path in task_dir.folder.glob("*.ptx"):
        ptx, symbols = functions.take_addresses(path.read_text("latin-1"))
        if symbols:
            path.write_text(ptx, "latin-1")
            return symbols
    return {}


def _debug_steps(unit: Unit, arguments: list[str], task_dir: TaskDir) -> tuple[str, ...]:
    """Return the commands that turn the same preprocessed text into PTX under -G."""
    steps = _nvcc_steps(unit, targets.for_debugging(arguments), task_dir)
    task_dir.log.pop()  # nvcc warns that -G overrides -lineinfo
    return tuple(step for step in steps if re.match(r'\S*\bcicc"? ', step))


def _nvcc_steps(unit: Unit, arguments: list[str], task_dir: TaskDir) -> list[str]:
    """Return nvcc's commands for an empty file of the source's name, without local paths."""
    toolchain = task_dir.toolchain
    stand_in = f"{unit.stem}.cu"
    (task_dir.folder / stand_in).touch()
    own = ["-cubin"] if unit.form == "cubin" else ["-c", "-Xcompiler=-fPIC"]
    if toolchain.takes_seed and not any("frandom-seed" in flag for flag in arguments):
        own.append(f"--frandom-seed={int(unit.seed[:7], 16)}")
    words = shlex.join([*toolchain.nvcc_flags, *own, *arguments, stand_in, "-o", _OUTPUT])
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


def _gxx_words(steps: Iterable[str]) -> list[str]:
    return [word for step in steps if step.startswith('"$CXX"') for word in shlex.split(step)]


def _without_folder(step: str) -> str:
    """Return `step` with a flag that keeps the task's folder out of debugging information."""
    compiles = step.startswith('"$CXX"') and not _PREPROCESSING.fullmatch(step)
    return f'{step} -fdebug-prefix-map="$PWD"=.' if compiles else step


def _search_flags(unit: Unit, task_dir: TaskDir) -> tuple[str, str, list[str]]:
    """Return the flags to put before and after nvcc's own, and the folders that they leave out."""
    toolchain = task_dir.toolchain
    plain, system = unit.search

    def tools(*prefixes: str) -> list[str]:
        tops = (name.partition("/")[0] for name in toolchain.headers)
        return [f"tools/{name}" for name in tops if name.startswith(prefixes)]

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

    # g++ ignores -I for a folder that is also a system folder. Drop all repeats, so that
    # none moves a system folder forward.
    named = {*plain, *system}
    new([*toolkit, *builtin])
    system, plain, wheels = new(system), new(plain), new(wheels)
    last = [
        *(f"-isystem{folder}" for folder in (toolkit if unit.form == "host" else []) + system),
        *(f"-idirafter{folder}" for folder in wheels),
    ]
    return (
        shlex.join(f"-I{folder}" for folder in plain),
        f"{shlex.join(last)} {_PLAIN_PATHS} {LIST_SEARCH}",
        sorted(named - {*plain, *system}),
    )


def _find_pre_includes(arguments: Iterable[str], observed: Observed) -> Iterable[str]:
    """Yield `arguments`, with each `-include FILE` looked up in the module's folder first."""
    for option, name, words in tokenize(arguments):
        if option == "-include":
            is_own = not name.startswith("/") and observed.probe("src", name)
            yield from ("-include", f"src/{name}" if is_own else name)
        else:
            yield from words
