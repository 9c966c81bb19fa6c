"""Classify a compiler's failure from its output, and explain it to the user. No I/O."""

import re
import signal
from pathlib import Path
from typing import Literal, NamedTuple

from build_farm.compile.functions import blamed_kernel
from build_farm.toolchains.components import how_to_get
from build_farm.toolchains.cross import is_cross
from build_farm.toolchains.toolchain import Toolchain
from kernelpkg.errors import BuildError
from kernelpkg.model.identity import Inputs

# "sources" asks to be run again with the module's folders, as for an `.incbin` of a file there.
Kind = Literal["error", "header", "library", "memory", "disk", "crash", "unobserved", "sources"]

_ERROR = re.compile(
    r"^(?!\s).*(?:\berror\b(?: #[\w-]+)? *:|\bfatal +:|\bundefined reference\b"
    r"|\bmultiple definition\b|: cannot (?:find|open)\b|: Error:).*",
    re.M,
)
_HEADER = re.compile(
    r"fatal error: (.+): No such file or directory|(?:cannot|could not) open source file \"(.+?)\""
)
_LIBRARY = re.compile(r"cannot find (?:-l:?(?:lib)?)?([^\s:]+)")
_MEMORY = re.compile(
    r"(?i)\bKilled\b|out of memory|cannot allocate memory|memory exhausted|bad_alloc"
    r"|memory allocation failure|failed to map segment|died due to signal 9\b"
)
_DISK = re.compile(r"No space left on device|Disk quota exceeded|File size limit|File too large")
_CRASH = re.compile(r"signal terminated program|died due to signal|terminated with signal")
_IN_SOURCE = re.compile(r"(?:\(\d+\)|:\d+): (?:error\b|fatal error: #error)")
_OF_HOST_CODE = ("tvm/", "dlpack/", "Python.h")


class Failure(NamedTuple):
    """Why a task failed. If the task reads sources, `inputs` is what it had read."""

    kind: Kind
    summary: str
    missing: str = ""  # the name of a header or a library
    inputs: Inputs | None = None

    @property
    def is_deterministic(self) -> bool:
        """True if the same inputs would fail again."""
        return self.kind in ("error", "header")


class StepError(Exception):
    """Raised inside a task. `run_task` returns its failure."""

    def __init__(self, failure: Failure) -> None:
        self.failure = failure


def diagnose(status: int, output: str, disk_is_full: bool = False) -> Failure:
    """Classify a failed command. `status` is a shell's: 128 + N if signal N ended the program."""
    first = _ERROR.search(output)
    summary = (first[0] if first else output.strip().rpartition("\n")[2])[:1000]
    ending = signal.strsignal(status - 128) if 128 < status < 128 + signal.NSIG else None
    if status == 128 + signal.SIGKILL:
        return Failure("memory", "it was killed, as the system does when memory runs out")
    if (header := _HEADER.search(summary)) and not disk_is_full:
        return Failure("header", summary, header[1] or header[2])
    if _IN_SOURCE.search(summary) and not disk_is_full:
        return Failure("error", summary)
    # Skip indented lines: they quote the source, which may contain any words.
    said = "\n".join(line for line in output.splitlines() if not line.startswith(" "))
    if disk_is_full or _DISK.search(said) or status == 128 + signal.SIGXFSZ:
        return Failure("disk", summary)
    if _MEMORY.search(said):
        return Failure("memory", summary)
    if ending or status in (126, 127) or _CRASH.search(said) or not first:
        return Failure("crash", summary or ending or f"exit status {status}")
    if library := _LIBRARY.search(summary):
        return Failure("library", summary, library[1])
    return Failure("error", summary)


def explain(failure: Failure, source: str, toolchain: Toolchain, log: Path | None) -> BuildError:
    """Return the error to show. `source` is the unit that failed, or the library for a link."""
    other_cpu = toolchain.cpu if is_cross(toolchain.cpu) and failure.kind == "library" else None
    remedy = how_to_get(failure.missing, toolchain.cuda, other_cpu)
    match failure.kind:
        case "header":
            message = f"{source} needs the header {failure.missing}, which is missing"
            hint = remedy or "correct the #include, or add the header's folder to include_dirs"
            if failure.missing.startswith(_OF_HOST_CODE) and (
                toolchain.compiler == "nvrtc" or toolchain.find_header(failure.missing)
            ):
                hint = 'set kind = "library": a cubin module has no host code'
            elif failure.missing.startswith("tvm/") and toolchain.tvm_ffi:
                hint = f"correct the #include: tvm-ffi {toolchain.tvm_ffi} has no such header"
        case "library":
            message = f"the library {failure.missing} is missing"
            message += f" for {other_cpu}" if other_cpu else ""
            hint = remedy or "install it, or add its folder to link_flags with -L"
        case "memory":
            message = f"the compiler ran out of memory on {source}, though it ran alone"
            hint = "build where there is more memory, or raise the container's limit"
        case "disk":
            message = f"no space is left on the disk to compile {source}"
            hint = "free some space, run `kernelpkg gc --max-size 10G`, or move KERNELPKG_CACHE"
        case "crash":
            message = f"the compiler crashed or was stopped on {source}"
            hint = "build again; if it happens again, try another CUDA release"
        case "unobserved":
            message = f"what {source} reads cannot be observed, so a bundle could not record it"
            hint = "set CXX to a dynamically linked g++, with no wrapper that clears LD_PRELOAD"
            if toolchain.compiler == "nvrtc":
                hint = "remove that, or use nvcc: `kernelpkg toolchain list` shows why NVRTC ran"
        case "error" | "sources":
            message = f"{source} does not {'link' if source.endswith('.so') else 'compile'}"
            hint = "correct the source or the flags"
            if "__nv_name_map" in failure.summary:  # NVRTC's own list of the functions
                hint = "correct that kernel's function: it must name a __global__ function"
            elif kernel := blamed_kernel(failure.summary):
                hint = f"correct the function of [kernels.{kernel}]: it must name one kernel"
    if toolchain.compiler == "nvrtc" and failure.kind in ("header", "error"):
        hint += "; NVRTC compiles no host code, and `kernelpkg toolchain list` shows why it ran"
    details = [f"{message} ({toolchain})", failure.summary, *([f"log: {log}"] if log else [])]
    return BuildError("\n  ".join(details), hint)
