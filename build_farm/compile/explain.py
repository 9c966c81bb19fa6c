"""A failed step, in words for the person who has to fix it."""

from pathlib import Path

from build_farm.compile.failure import Failure
from build_farm.toolchains.components import how_to_get
from build_farm.toolchains.toolchain import Toolchain
from kernelpkg.errors import BuildError


def explain(failure: Failure, source: str, toolchain: Toolchain, log: Path | None) -> BuildError:
    """`source` is the unit that failed, or the library for a link."""
    supplier = how_to_get(failure.missing, toolchain.cuda)
    match failure.kind:
        case "header":
            message = f"{source} needs the header {failure.missing}, which is missing"
            hint = supplier or "correct the #include, or add the header's folder to include_dirs"
        case "library":
            message = f"the library {failure.missing} is missing"
            hint = supplier or "install it, or add its folder to link_flags with -L"
        case "memory":
            message = f"the compiler ran out of memory on {source}, with no other job beside it"
            hint = "build where there is more memory, or raise the container's limit"
        case "disk":
            message = f"no space is left on the disk to compile {source}"
            hint = "free some, run `kernelpkg gc --max-size SIZE`, or move KERNELPKG_CACHE"
        case "crash":
            message = f"the compiler crashed or was stopped on {source}"
            hint = "build again; if it happens again, try another CUDA release"
        case "error":
            message = f"{source} does not {'link' if source.endswith('.so') else 'compile'}"
            hint = "correct the source or the flags"
    if toolchain.compiler == "nvrtc" and failure.kind in ("header", "error"):
        hint += "; NVRTC, which stood in for nvcc, takes no host code: `kernelpkg toolchain list`"
    details = [f"{message} ({toolchain})", failure.summary, *([f"log: {log}"] if log else [])]
    return BuildError("\n  ".join(details), hint)
