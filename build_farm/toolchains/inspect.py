"""Ask a compiler for its version, archs and folders, and check that its parts match."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from subprocess import DEVNULL, PIPE, STDOUT

from build_farm.toolchains import cross, observer
from build_farm.toolchains.toolchain import HostCompiler, Toolchain
from kernelpkg.cache.scratch import scratch_in, temporary_folder, write_in
from kernelpkg.errors import FormatError, HostError
from kernelpkg.files import list_folder, unique_name, writing_to
from kernelpkg.model import codec, elf
from kernelpkg.model.arch import Arch, parse_arch
from kernelpkg.model.host import version_tuple
from kernelpkg.model.limits import MIB
from kernelpkg.model.platform import DEFAULT_PLATFORM, Platform
from kernelpkg.sources.hashing import hash_source, stamp_of

NVRTC_SCRIPT = str(Path(__file__).parents[1] / "compile" / "nvrtc_process.py")

_TIMEOUT_SECONDS = 60
_NVCC_VARIABLES = ("CICC_PATH", "NVVMIR_LIBRARY_DIR", "PATH", "LD_LIBRARY_PATH")
_PROGRAM_FOLDERS = ("_HERE_", "CICC_PATH", "NVVMIR_LIBRARY_DIR")
_LAUNCHER = re.compile(r"^(\S*/)?s?ccache\s+")  # as in CXX="ccache g++": it changes no output
_GXX_NAMES = ("g++", "c++", *(f"g++-{n}" for n in range(20, 6, -1)))
# Variables that would change a compiler's output, and that a bundle does not record.
_AFFECTS_COMPILER = re.compile(
    r"NVCC_|CUDA|CICC|PTXAS|NVVM|NVRTC|NVLINK|FATBIN|OCG_|_|GCC_|COMPILER_PATH|LD_RUN_PATH|LANG|LC_"
    r"|(C|C_INCLUDE_|CPLUS_INCLUDE_|OBJC_INCLUDE_|LIBRARY_)PATH$|(SYSTEM_)?INCLUDES$|LIBRARIES$"
    r"|(SUNPRO_)?DEPENDENCIES|LDEMULATION|GNUTARGET|COLLECT_|(BASH_)?ENV$|TOP$"
)


def clean_environment() -> dict[str, str]:
    kept = {name: value for name, value in os.environ.items() if not _AFFECTS_COMPILER.match(name)}
    kept.setdefault("PATH", os.defpath)  # where g++ was then found, and where it needs to find `as`
    return kept | {"LC_ALL": "C", "SOURCE_DATE_EPOCH": "0"}


class Inspector:
    """Queries compilers. Their output is kept in a cache `layer` until their files change."""

    def __init__(self, layer: Path | None) -> None:
        self._layer = layer
        self._outputs: dict[str, str] = {}

    def nvcc(
        self,
        path: str,
        origin: str,
        platform: Platform = DEFAULT_PLATFORM,
        installed: Sequence[str] = (),
    ) -> Toolchain:
        """Describe an nvcc with a g++ for `platform`. Those in `installed` come before PATH's."""
        found = Toolchain("nvcc", path, origin, platform=platform)
        try:
            version = _match(r", V(\d\d\.\d+\.\d+)", self._query([path, "--version"]), path)
            found = found._replace(version=version)
            return self._with_host_compiler(found, installed)
        except HostError as error:
            return found._replace(problem=error.message)

    def nvrtc(self, path: str, origin: str, include_dirs: Iterable[str]) -> Toolchain:
        command = [sys.executable, "-I", "-S", NVRTC_SCRIPT, path]
        try:
            output = self._query(command, lambda _output: [path])
            version = _match(r"version (\d\d\.\d+(?:\.\d+)?)", output, path)
        except HostError as error:
            return Toolchain("nvrtc", path, origin, problem=error.message)
        headers = _named(filter(os.path.isdir, include_dirs))
        return Toolchain("nvrtc", path, origin, version, archs=_archs(output), headers=headers)

    def _with_host_compiler(self, found: Toolchain, installed: Sequence[str]) -> Toolchain:
        """Add the first g++ that suits the platform, and that the toolkit's headers accept."""
        named = _LAUNCHER.sub("", os.environ.get("CXX", "").strip())
        platform = found.platform
        prefix = f"{platform.cpu}-linux-gnu-" if cross.is_cross(platform.cpu) else ""
        names = *installed, *(prefix + name for name in _GXX_NAMES)
        problem = f"it needs {prefix}g++, and none is on PATH"
        if named:
            names, problem = (named,), "there is no such program"
        for path in _on_path(names):
            try:
                cxx = self._host_compiler(path)
            except HostError as error:
                problem = f"it needs g++, and {error.message}"
                continue
            if unsuited := _why_unsuited(cxx, platform):
                problem = unsuited
                continue
            is_portable = bool(platform.glibc) or path in installed
            toolchain = self._with_parts(found._replace(is_portable=is_portable), cxx)
            newest = _defined(toolchain, "crt/host_config.h", r"#if __GNUC__ > (\d+)")
            if newest is None or int(cxx.version.partition(".")[0]) <= int(newest):
                if mismatch := self._mismatch(toolchain):
                    return toolchain._replace(problem=mismatch)
                return self._with_observer(toolchain, cxx)
            problem = f"it supports g++ up to {newest}, and {path} is {cxx.version}"
        if named:
            return found._replace(problem=f"CXX is {named}: {problem}", refuses_cxx=True)
        return found._replace(problem=problem, lacks_gxx=True)

    def _with_observer(self, toolchain: Toolchain, cxx: HostCompiler) -> Toolchain:
        """Add the observer. It runs on this machine, so a cross compiler cannot build it."""
        problem = "there is none"
        for path in _on_path(["cc", "gcc", cxx.path, *_GXX_NAMES]):
            command = [path, "-x", "c", "-shared", "-fPIC", "-s", observer.SOURCE, "-ldl"]
            try:
                image = bytes.fromhex(
                    self._query(command, lambda _: [observer.SOURCE], self._compile)
                )
                if (cpu := elf.read_library(image).cpu) == os.uname().machine:
                    return toolchain._replace(observer=image)
                problem = f"{path} compiles for {cpu}"
            except (HostError, FormatError) as error:
                problem = error.message
        problem = f"it needs a C compiler for this machine, to observe a build, and {problem}"
        return toolchain._replace(problem=problem, lacks_gxx=True)

    def _print(self, command: Sequence[str]) -> str:
        """Return what a command prints. Even a dry run of nvcc needs a TMPDIR that it can write."""
        with suppress(OSError, HostError), self._temp_folder() as folder:
            return _run(command, TMPDIR=str(folder))
        return _run(command)

    def _temp_folder(self) -> AbstractContextManager[Path]:
        if self._layer:
            return scratch_in(self._layer)
        return temporary_folder(Path(tempfile.gettempdir(), unique_name()))

    def _compile(self, command: Sequence[str]) -> str:
        """Return, in hex, the file that a compiler's command makes. /tmp may be read-only."""
        with writing_to(self._layer or "TMPDIR"), self._temp_folder() as folder:
            _run([*command, "-o", f"{folder}/output"], TMPDIR=str(folder))
            return (folder / "output").read_bytes().hex()

    def _with_parts(self, found: Toolchain, cxx: HostCompiler) -> Toolchain:
        """Add nvcc's archs and folders. `--dryrun` names them, even through a wrapper script."""

        def real_nvcc(output: str) -> list[str]:
            here = _match(r"#\$ _HERE_=(.*)", output, found.path)
            return [cxx.path, f"{here}/nvcc", f"{here}/nvcc.profile"]

        def dry_run(*flags: str) -> tuple[str, dict[str, str]]:
            command = [found.path, *flags, "--dryrun", "-ccbin", cxx.path, "-E", "-x", "cu"]
            output = self._query([*command, os.devnull], real_nvcc)
            return output, dict(re.findall(r"^#\$ (\w+)=(.*)", output, re.M))

        output, plan = dry_run()
        if flags := _target_flags(plan, cxx.cpu):
            output, plan = dry_run(*flags)
        version = re.findall(r"-D__CUDACC_VER_(?:MAJOR|MINOR|BUILD)__=(\d+)", output)[:3]
        usage = self._query([f"{plan['_HERE_']}/nvcc", "--help"])
        includes = _folders(plan, "INCLUDES") + _folders(plan, "SYSTEM_INCLUDES")
        libraries = [folder for folder in _folders(plan, "LIBRARIES") if "/stubs" not in folder]
        ptxas = shutil.which("ptxas", path=plan.get("PATH", ""))
        return found._replace(
            version=".".join(version) or found.version,
            archs=_archs(usage),
            cxx=cxx,
            nvcc_flags=flags,
            headers=_named(includes),
            library_dirs=(*libraries, *(folder.removesuffix("64") for folder in libraries)),
            program_dirs=tuple(plan[name] for name in _PROGRAM_FOLDERS if name in plan),
            nvcc_mark=_mark(found.path, f"{plan['_HERE_']}/nvcc.profile"),
            device_mark=_mark(ptxas or "", f"{plan.get('CICC_PATH')}/cicc"),
            ptxas=self._query([ptxas, "--version"]) if ptxas else "",
            environment={name: _absolute(plan[name]) for name in _NVCC_VARIABLES if name in plan},
            takes_seed="--frandom-seed" in usage,
        )

    def _mismatch(self, toolchain: Toolchain) -> str | None:
        """Return the problem if a part of the toolkit is missing or is of another release."""
        search = toolchain.environment.get("PATH", "")
        cicc = shutil.which("cicc", path=f"{toolchain.environment.get('CICC_PATH')}:{search}")
        if not (ptxas := shutil.which("ptxas", path=search)) or not cicc:
            return f"it has no {'cicc' if ptxas else 'ptxas'}"
        runtime = _defined(toolchain, "cuda_runtime_api.h", r"#define CUDART_VERSION +(\d+)")
        if runtime is None or not toolchain.find_header("crt/host_config.h"):
            return "it has no CUDA runtime headers"
        releases = {
            "its headers are": f"{int(runtime) // 1000}.{int(runtime) % 1000 // 10}",
            "its ptxas is": _match(r"release (\d+\.\d+)", toolchain.ptxas, ptxas),
        }
        # These wheels share nvcc's folder, but pip may upgrade one without the others.
        site = Path(os.path.realpath(ptxas)).parents[3:4]
        for entry in list_folder(site[0]) if site else ():
            if wheel := re.match(r"(nvidia_nvvm|nvidia_cuda_crt)-(\d+\.\d+).*dist-info", entry):
                releases[f"its wheel {wheel[1].replace('_', '-')} is"] = wheel[2]
        for part, release in releases.items():
            if release != str(toolchain.cuda):
                return f"nvcc is of CUDA {toolchain.cuda}, and {part} of CUDA {release}"
        return None

    def _host_compiler(self, path: str) -> HostCompiler:
        output = self._query([path, "-E", "-v", "-x", "c++", os.devnull])
        if not (version := re.search(r"^gcc version (\d\S*)", output, re.M)):
            raise HostError(f"{path} is not g++")
        includes = _match(r"(?s)<\.\.\.> search starts here:\n(.*)\nEnd of search", output, path)
        libraries = _match(r"LIBRARY_PATH=(.*)", output, path)
        built = re.findall(
            r"^(?:Target:|Configured with:|gcc version|COLLECT_GCC_OPT).*", output, re.M
        )
        cpu = _match(r"(?m)^Target: (\w+)", output, path)
        include_dirs = tuple(map(str.strip, includes.splitlines()))
        glibc = _glibc_of(include_dirs)
        sysroot = re.search(r' -isysroot (?:"(.+?)"|(\S+))', output)
        return HostCompiler(
            path,
            version[1],
            include_dirs,
            tuple(map(os.path.realpath, libraries.split(":"))),
            cpu.replace("powerpc", "ppc"),  # as `uname -m` spells it
            codec.digest_of([built, hash_source(path), glibc]),
            glibc,
            os.path.realpath(sysroot[1] or sysroot[2]) if sysroot else None,
        )

    def _query(
        self,
        command: Sequence[str],
        relies_on: Callable[[str], list[str]] = lambda _output: [],
        run: Callable[[Sequence[str]], str] | None = None,
    ) -> str:
        """Return the output of `command`. `relies_on` lists other files that decide it."""
        key = codec.digest_of([command, *map(os.environ.get, ("PATH", "LD_LIBRARY_PATH"))])

        def checksum(output: str) -> str:
            return codec.digest_of([output, [_stamp(p) for p in (command[0], *relies_on(output))]])

        if key in self._outputs:
            return self._outputs[key]
        output, path = None, self._layer and self._layer / "units" / "compilers" / key
        if path:
            with suppress(OSError, ValueError, HostError):
                stored, _, kept = path.read_text().partition("\n")
                output = kept if stored == checksum(kept) else None
        if output is None:
            output = (run or self._print)(command)
            if path:
                with suppress(OSError):
                    write_in(path.parents[2], path, f"{checksum(output)}\n{output}".encode())
        self._outputs[key] = output
        return output


def run_program(
    command: Sequence[str], env: Mapping[str, str], timeout: float | None = None
) -> tuple[int, str]:
    """Run a program with no input. Return its exit status and all that it printed."""
    done = subprocess.run(
        command, env=env, stdin=DEVNULL, stdout=PIPE, stderr=STDOUT, timeout=timeout, check=False
    )
    return done.returncode, done.stdout.decode(errors="replace")


def _run(command: Sequence[str], **variables: str) -> str:
    try:
        status, output = run_program(command, clean_environment() | variables, _TIMEOUT_SECONDS)
    except OSError as error:
        raise HostError(f"{command[0]} cannot be run: {error.strerror}") from None
    except subprocess.TimeoutExpired:
        raise HostError(f"{command[0]} gave no answer in {_TIMEOUT_SECONDS} s") from None
    if status:
        last = output.strip().rpartition("\n")[2] or f"exit status {status}"
        raise HostError(f"{command[0]} fails: {last}")
    return output


def _why_unsuited(cxx: HostCompiler, platform: Platform) -> str | None:
    if platform and cxx.cpu != cross.cpu_of(platform):
        return f"{cxx.path} compiles for {cxx.cpu}"
    if platform.glibc and not cxx.glibc:
        return f"{cxx.path} has no glibc"
    if platform.glibc and version_tuple(cxx.glibc or "") > version_tuple(platform.glibc):
        return f"{cxx.path} compiles for glibc {cxx.glibc}"
    return None


def _glibc_of(include_dirs: Iterable[str]) -> str | None:
    for folder in include_dirs:
        with suppress(OSError):
            text = Path(folder, "features.h").read_text(errors="replace")
            if minor := re.search(r"#\s*define\s+__GLIBC_MINOR__\s+(\d+)", text):
                return f"2.{minor[1]}"
    return None


def _target_flags(plan: Mapping[str, str], cpu: str) -> tuple[str, ...]:
    """Return flags that send nvcc to a folder of `targets` that exists, if its own choice does not.

    CUDA's headers are the same for every CPU, so this machine's will do.
    """
    top = f"{plan['_HERE_']}/.."
    if not cross.is_cross(cpu) or os.path.isdir(f"{top}/{plan.get('_TARGET_DIR_', '')}/include"):
        return ()
    names = (f"{name}-linux" for name in (cpu.replace("aarch64", "sbsa"), "x86_64", "sbsa"))
    present = [name for name in names if os.path.isdir(f"{top}/targets/{name}/include")]
    return ("--target-directory", present[0]) if present else ()


def _on_path(names: Iterable[str]) -> Iterable[str]:
    return (os.path.abspath(path) for name in names if (path := shutil.which(name)))


def _defined(toolchain: Toolchain, header: str, pattern: str) -> str | None:
    with suppress(OSError):
        if path := toolchain.find_header(header):
            match = re.search(pattern, Path(path).read_text(errors="replace"))
            return match[1] if match else None
    return None


def _folders(plan: Mapping[str, str], variable: str) -> list[str]:
    words = shlex.split(plan.get(variable, ""))
    return [re.sub(r"^-[IL]", "", word) for word in words if word != "-isystem"]


def _absolute(folders: str) -> str:
    """Return a search path without its relative entries.

    nvcc adds an empty one, by which the linker would load its own libraries from a module's folder.
    """
    return ":".join(filter(os.path.isabs, folders.split(":")))


def _named(folders: Iterable[str]) -> dict[str, str]:
    return {f"cuda{index or ''}": folder for index, folder in enumerate(folders)}


def _archs(text: str) -> frozenset[Arch]:
    return frozenset(map(parse_arch, re.findall(r"'sm_((?:[5-9]|\d\d)\d[af]?)'", text)))


def _match(pattern: str, output: str, program: str) -> str:
    if match := re.search(pattern, output):
        return match[1]
    raise HostError(f"{program} printed something that no CUDA toolchain prints")


def _mark(*programs: str) -> str:
    """Return a hash of each script's content, and of the size of each binary, which is quicker."""
    sizes = {path: os.path.getsize(path) for path in programs if os.path.isfile(path)}
    return codec.digest_of([hash_source(p) if size < MIB else size for p, size in sizes.items()])


def _stamp(path: str) -> object:
    try:
        return stamp_of(os.stat(path))
    except OSError:
        return None
