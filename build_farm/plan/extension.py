"""Turn a torch extension into the library that is built for one build of torch."""

import os
import re
from contextlib import suppress
from pathlib import Path

from build_farm.compile.unit import HOST_SUFFIXES
from build_farm.toolchains.torch_builds import Torch
from kernelpkg.sources.local import Sources

_HEADERS = ("${torch}/include", "${torch}/include/torch/csrc/api/include")
# The linker keeps only those that the code calls.
_LIBRARIES = ("c10", "c10_cuda", "torch_cpu", "torch_cuda", "torch", "torch_python")
# As torch passes them, so that CUDA's half operators do not clash with c10::Half's.
_FOR_NVCC = (
    "-D__CUDA_NO_HALF_OPERATORS__",
    "-D__CUDA_NO_HALF_CONVERSIONS__",
    "-D__CUDA_NO_BFLOAT16_CONVERSIONS__",
    "-D__CUDA_NO_HALF2_OPERATORS__",
    "--expt-relaxed-constexpr",
)
_OLDEST_STANDARD = "17"


def as_library(sources: Sources, torch: Torch) -> Sources:
    """Return `sources` with the flags that torch's own `cpp_extension` would add.

    The recipe stays the extension's, so the bundles for every torch share one key.
    """
    manifest = sources.manifest
    name = re.sub(r"\W|^(?=\d)", "_", manifest.name.rpartition("/")[2], flags=re.A)
    defaults = {  # each is left out if the manifest has a flag that starts so
        "--?std": f"-std=c++{_standard(torch)}",
        r"-O|--optimize": "-O2",
        "-DTORCH_EXTENSION_NAME=": f"-DTORCH_EXTENSION_NAME={name}",
    }
    abi = f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.facts['torch-abi'] == 'cxx11')}"

    def complete(flags: tuple[str, ...], is_host: bool) -> tuple[str, ...]:
        lacking = (d for start, d in defaults.items() if not any(re.match(start, f) for f in flags))
        own = () if is_host else _FOR_NVCC
        return *lacking, "-DTORCH_API_INCLUDE_EXTENSION_H", *own, *flags, abi

    libraries = (n for n in _LIBRARIES if os.path.exists(f"{torch.folder}/lib/lib{n}.so"))
    library = manifest._replace(
        kind="library",
        system_include_dirs=tuple(dict.fromkeys((*manifest.system_include_dirs, *_HEADERS))),
        flags=complete(manifest.flags, False),
        cxx_flags=complete(manifest.cxx_flags, True),
        source_flags={
            source: complete(flags, source.endswith(HOST_SUFFIXES))
            for source, flags in manifest.source_flags.items()
        },
        link_flags=(*manifest.link_flags, "-L${torch}/lib", *(f"-l{n}" for n in libraries)),
    )
    return sources._replace(manifest=library, roots={**sources.roots, "torch": torch.folder})


def _standard(torch: Torch) -> str:
    """Return the C++ standard that this torch builds its extensions with."""
    with suppress(OSError):
        text = Path(torch.folder, "utils/cpp_extension.py").read_text("latin-1")
        return max([_OLDEST_STANDARD, *re.findall(r"'-std=c\+\+(\d\d)'", text)])
    return _OLDEST_STANDARD
