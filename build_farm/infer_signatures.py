"""Compile sources to learn their module's kind and its kernels, for `kernelpkg init`."""

import asyncio
import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from build_farm.cell_build import BuildContext, CellBuild
from build_farm.compile.declarations import declare
from build_farm.compile.functions import blamed_kernel
from build_farm.compile.mangling import demangle, is_mangled, spelled_out, with_cast
from build_farm.compile.signatures import Compiled, Kernels
from build_farm.plan import guess
from build_farm.plan.cell import Cell
from build_farm.schedule.node import LocalNode
from kernelpkg import log
from kernelpkg.cache.layers import Cache
from kernelpkg.cache.scratch import build_scratch
from kernelpkg.errors import BuildError, InputError
from kernelpkg.model import refs
from kernelpkg.model.manifest import Manifest
from kernelpkg.model.signature import Param, Signature, check_function

_OF_THE_TOOLKIT = ("cub::", "thrust::", "cuda::")


class _Kernel(NamedTuple):
    source: str
    symbol: str
    function: str  # as its manifest has it: empty if the symbol is its name
    signature: Signature | str  # or the reason why it has none

    def with_cast(self) -> "_Kernel":
        return self._replace(function=with_cast(self.symbol))


def infer_manifest(draft: Manifest, cell_of: Callable[[Manifest], Cell], cache: Cache) -> Manifest:
    """Return `draft` with its kind and its kernels. Warn about each kernel that is left out.

    `draft` is a cubin's manifest whose only kernels are the functions that the author has named.
    """
    cell = cell_of(draft)
    text = "\n".join(_text(cell, source) for source in cell.sources.manifest.sources)
    error = None
    with _building(cell, cache) as build:
        try:
            asyncio.run(build.prepare())
        except BuildError as failure:
            error = failure
    read = build.inputs.files
    manifest = guess.with_kind(draft, text, read, build.missing_header)
    if manifest.kind != "cubin":
        return _with_host_code(manifest, cell_of, cache)
    if manifest != draft:
        return infer_manifest(manifest, cell_of, cache)
    if error:
        raise error
    found = _compile(cell, cache)
    own = (ref for ref in read if refs.split(ref)[0] == refs.OWN and not ref.startswith("../"))
    text = guess.code_of("\n".join(_text(cell, ref) for ref in own))
    _warn_of_templates(text, found)
    manifest = _confirmed(draft, _kernels(draft, found, text), cell_of, cache)
    if not manifest.kernels:
        raise BuildError(
            f"{draft.sources[0]} has no kernel that can be launched",
            "define a __global__ function, or name a template's instance with --kernel; "
            'for host code, write a manifest with kind = "library"',
        )
    return manifest


def _with_host_code(
    manifest: Manifest, cell_of: Callable[[Manifest], Cell], cache: Cache
) -> Manifest:
    if manifest.functions:
        raise InputError(
            f"{manifest.sources[0]} has host code, so it is a {manifest.kind} module",
            "leave out --kernel: such a module launches its own kernels",
        )
    manifest = guess.with_host_flags(manifest)
    if manifest.kind == "library":  # an extension may be for another torch than this Python's
        with _building(cell_of(manifest), cache) as build:
            asyncio.run(build.prepare())
    return manifest


def _kernels(draft: Manifest, found: dict[str, Kernels], text: str) -> dict[str, _Kernel]:
    """Return each compiled kernel whose parameters a manifest can declare, under a name."""
    named: dict[str, _Kernel] = {}
    unnamed = []
    for source, compiled in found.items():
        for symbol, kernel in sorted(compiled.items()):
            function = demangle(symbol)[0]
            item = _Kernel(source, symbol, function, _signature(function, kernel, text))
            named |= {name: item._replace(function=draft.functions[name]) for name in kernel.names}
            if not (kernel.names or _is_the_toolkits(function, text)):
                unnamed.append(item)
    for name in draft.functions.keys() - named.keys():
        raise InputError(f"{draft.functions[name]} is not a kernel", "name a __global__ function")
    symbols = Counter(symbol for compiled in found.values() for symbol in compiled)
    cxx = {}
    for item in unnamed:
        is_free = symbols[item.symbol] == 1 and item.symbol not in named
        if is_free and item.symbol.isidentifier() and not is_mangled(item.symbol):
            named[item.symbol] = item._replace(function="")
        else:
            cxx[item] = item.function
    uses = Counter((source, demangle(s)[0]) for source, compiled in found.items() for s in compiled)
    for item, name in guess.kernel_names(cxx, named).items():
        named[name] = item.with_cast() if uses[item.source, item.function] > 1 else item
    for item in named.values():
        if isinstance(item.signature, str):
            _leave_out(demangle(item.symbol)[0], item.signature)
    return {name: item for name, item in named.items() if isinstance(item.signature, tuple)}


def _is_the_toolkits(function: str, text: str) -> bool:
    is_own = re.search(rf"\b{re.escape(guess.base_name(function))}\s*\(", text)
    return function.startswith(_OF_THE_TOOLKIT) and not is_own


def _confirmed(
    draft: Manifest, kernels: dict[str, _Kernel], cell_of: Callable[[Manifest], Cell], cache: Cache
) -> Manifest:
    """Return `draft` with those of `kernels` whose C++ names lead the compiler back to them."""
    kernels = dict(kernels)
    while misnamed := _misnamed(manifest := _declaring(draft, kernels), kernels, cell_of, cache):
        for name in misnamed:
            if (item := kernels.pop(name)) != item.with_cast():
                kernels[name] = item.with_cast()
            else:
                reason = "its symbol gives no name that C++ accepts; give one with --kernel"
                _leave_out(demangle(item.symbol)[0], reason)
    return manifest


def _misnamed(
    manifest: Manifest,
    kernels: dict[str, _Kernel],
    cell_of: Callable[[Manifest], Cell],
    cache: Cache,
) -> list[str]:
    """Return some kernels whose functions do not compile, or else all that mean another kernel."""
    try:
        for name, function in manifest.functions.items():
            check_function(name, function)
        found = _compile(cell_of(manifest), cache) if manifest.functions else {}
    except (BuildError, InputError) as error:
        if (blamed := blamed_kernel(error.message)) not in manifest.functions:
            raise
        return [blamed]
    meant = {n: s for compiled in found.values() for s, k in compiled.items() for n in k.names}
    return [
        name  # a symbol in an anonymous namespace has a hash, which `spelled_out` leaves out
        for name in manifest.functions
        if spelled_out(meant.get(name, "")) != spelled_out(kernels[name].symbol)
    ]


def _declaring(draft: Manifest, kernels: dict[str, _Kernel]) -> Manifest:
    items = sorted(kernels.items())
    cxx = {name: item for name, item in items if item.function}
    return draft._replace(
        kernels={name: item.signature for name, item in items if isinstance(item.signature, tuple)},
        functions={name: item.function for name, item in cxx.items()},
        function_sources={name: item.source for name, item in cxx.items() if draft.sources[1:]},
    )


def _signature(function: str, kernel: Compiled, text: str) -> Signature | str:
    """Return a kernel's signature, or else the reason why it has none."""
    if kernel.types is None:
        return "the compiler did not describe its parameters"
    written = guess.parameter_names(text, guess.base_name(function), len(kernel.types))
    names = zip(kernel.types, written, strict=True)
    declared = list(declare([item._replace(name=item.name or name) for item, name in names]))
    reason = next((item for item in declared if isinstance(item, str)), None)
    return reason or tuple(item for item in declared if isinstance(item, Param))


def _warn_of_templates(text: str, found: dict[str, Kernels]) -> None:
    used = {guess.base_name(demangle(s)[0]) for kernels in found.values() for s in kernels}
    for name in guess.templates_in(text):
        if name not in used:
            _leave_out(name, f"it is a template; name an instance with --kernel 'NAME={name}<...>'")


def _leave_out(kernel: str, reason: str) -> None:
    log.warn(f"the kernel {kernel} is left out: {reason}")


def _text(cell: Cell, ref: str) -> str:
    return Path(cell.sources.locate(ref)).read_text("latin-1")


def _compile(cell: Cell, cache: Cache) -> dict[str, Kernels]:
    """Return the kernels of each source."""

    async def run(build: CellBuild) -> dict[str, Kernels]:
        await build.prepare()
        return {unit.source: code.kernels for unit, code in (await build.codes()).items()}

    with _building(cell, cache) as build:
        return asyncio.run(run(build))


@contextmanager
def _building(cell: Cell, cache: Cache) -> Iterator[CellBuild]:
    """Yield a build for one `asyncio.run`. Its scheduler would wait for ever in a second."""
    assert cell.toolchain
    with LocalNode(cache, [cell.toolchain]) as node, build_scratch(cache) as folder:
        yield CellBuild(cell, BuildContext(cache, [node]), folder)
