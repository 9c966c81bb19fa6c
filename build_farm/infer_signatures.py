"""Compile a source to learn its kernels' signatures, for `kernelpkg init`."""

import asyncio
import re
from pathlib import Path

from build_farm.cell_build import BuildContext, CellBuild
from build_farm.compile.signatures import declarable
from build_farm.plan.cell import Cell
from build_farm.schedule.node import LocalNode
from kernelpkg import log
from kernelpkg.cache.layers import Cache
from kernelpkg.cache.scratch import build_scratch
from kernelpkg.errors import BuildError
from kernelpkg.model.codec import Json
from kernelpkg.model.signature import Param, Signature

_NOT_CODE = re.compile(r'//[^\n]*|/\*.*?\*/|"(?:\\.|[^"\\\n])*"', re.S)
_TYPE_WORDS = re.compile(r"int|long|unsigned|signed|float|double|bool|const|__restrict(__)?|\w+_t")


def infer_signatures(cell: Cell, cache: Cache) -> dict[str, Signature]:
    """Return the signature of each kernel that can be launched by name. Warn about the others."""
    source = cell.sources.manifest.sources[0]
    text = _NOT_CODE.sub(" ", Path(cell.sources.locate(source)).read_text("latin-1"))
    signatures = {}
    for name, compiled in sorted(_compiled_kernels(cell, cache).items()):
        types = [declarable(text) for text in compiled]
        if name.startswith("_Z"):
            log.warn(f'the kernel {name} is left out: it is not extern "C"')
        elif None in types:
            bad = compiled[types.index(None)]
            log.warn(f"the kernel {name} is left out: a manifest has no type for its {bad}")
        else:
            names = parameter_names(text, name, len(types))
            signatures[name] = tuple(map(Param, names, filter(None, types)))
    if not signatures:
        raise BuildError(
            f"{source} has no kernel that can be launched",
            'define one as `extern "C" __global__ void name(...)`, with pointers and numbers',
        )
    return signatures


def parameter_names(text: str, kernel: str, count: int) -> list[str]:
    """Return a kernel's parameter names from its source, or arg0, arg1... where it hides them."""
    for match in re.finditer(rf"\b{kernel}\s*\(([^(){{}};]*)\)\s*{{", text):
        declarations = re.sub(r"<[^<>]*>|\[[^\]]*\]|=[^,]*", "", match[1]).split(",")
        words = [re.findall(r"\w+", declaration) for declaration in declarations]
        if len(words) == count:
            return [
                w[-1] if len(w) > 1 and not _TYPE_WORDS.fullmatch(w[-1]) else f"arg{index}"
                for index, w in enumerate(words)
            ]
    return [f"arg{index}" for index in range(count)]


def _compiled_kernels(cell: Cell, cache: Cache) -> Json:
    async def compile_it(build: CellBuild) -> Json:
        await build.prepare()
        (code,) = (await build.codes()).values()
        return code.kernels

    assert cell.toolchain
    with LocalNode(cache, [cell.toolchain]) as node, build_scratch(cache) as folder:
        return asyncio.run(compile_it(CellBuild(cell, BuildContext(cache, [node]), folder)))
