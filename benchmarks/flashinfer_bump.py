"""How many of FlashInfer's small modules keep their bundle from one version to the next.

    python benchmarks/flashinfer_bump.py OLD NEW

OLD and NEW are folders made by `pip install --no-deps --target`. Nothing is compiled: a module
carries over if its recipe key is the same, and so is each file that `nvcc -M` says it reads.
"""

import argparse
import filecmp
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from kernelpkg.errors import KernelpkgError
from kernelpkg.host.facts import package_folder
from kernelpkg.model.arch import Arch, Cuda
from kernelpkg.sources.find import find
from kernelpkg.sources.local import Sources

WHEELS = f"{package_folder('nvidia')}/cu13/include"  # cuRAND and cuBLAS, if the toolkit lacks them
MODULES = (
    *("topk", "sparse_metadata", "moe_routing", "sampling", "norm", "rope", "page", "cascade"),
    *("quantization", "concat_mla", "dsv3_router_gemm", "gemm"),
)


def commands(sources: Sources) -> Iterator[list[str]]:
    manifest = sources.manifest
    search = [f"-I{sources.locate(folder)}" for folder in manifest.include_dirs]
    search += (f"-isystem={sources.locate(folder)}" for folder in manifest.system_include_dirs)
    search += f"-isystem={package_folder('tvm_ffi')}/include", f"-isystem={WHEELS}"
    for source in manifest.sources:
        yield ["nvcc", "-M", "-arch=sm_90a", *manifest.flags, *search, sources.locate(source)]


def survey() -> dict[str, Any]:
    """The key and the preprocessor commands of each module that this FlashInfer has."""
    found = {}
    for name in MODULES:
        try:
            sources = find(f"flashinfer/{name}")[0].at(Arch(9, 0), Cuda(13, 0)).sources
        except KernelpkgError:
            continue
        assert sources
        found[name] = {"key": sources.key, "commands": list(commands(sources))}
    return found


def survey_of(site: Path) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as workspace:
        variables = {
            "PYTHONPATH": str(site),
            "FLASHINFER_WORKSPACE_BASE": workspace,
            "FLASHINFER_NO_DOWNLOAD": "1",
            "FLASHINFER_CUBINS_REPOSITORY": workspace,
        }
        command = [sys.executable, __file__, "--survey"]
        return dict(json.loads(subprocess.check_output(command, env=os.environ | variables)))


def changed_files(module: dict[str, Any], old: Path, new: Path) -> list[str]:
    words = (
        word for command in module["commands"] for word in subprocess.check_output(command).split()
    )
    read = {Path(os.path.normpath(word.decode())) for word in words}
    own = (path.relative_to(old) for path in read if path.is_relative_to(old))
    return sorted(
        path.name
        for path in own
        if not ((new / path).exists() and filecmp.cmp(old / path, new / path, shallow=False))
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("old", type=lambda text: Path(text).resolve())
    parser.add_argument("new", type=lambda text: Path(text).resolve())
    options = parser.parse_args()
    before, after = survey_of(options.old), survey_of(options.new)
    kept = 0
    for name, module in before.items():
        if module["key"] != after.get(name, {}).get("key"):
            verdict = "its sources or flags differ"
        elif changed := changed_files(module, options.old, options.new):
            verdict = f"{', '.join(changed)} changed"
        else:
            verdict, kept = "carries over", kept + 1
        print(f"{name:18} {verdict}", flush=True)
    print(f"{kept} of {len(before)} carry over")


if __name__ == "__main__":
    if sys.argv[1:] == ["--survey"]:
        print(json.dumps(survey()))
    else:
        main()
