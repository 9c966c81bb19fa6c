"""Compile sources to learn their module's kind and its kernels, for `kernelpkg init`."""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from build_farm.cell_build import BuildContext, CellBuild
from build_farm.compile.declarations import declare
from build_farm.compile.functions import blamed_kernel
from build_farm.compile.mangling import demangle, with_cast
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
    manifest = _confirmed(_with_kernels(draft, found, text), found, cell_of, cache)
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


def _with_kernels(draft: Manifest, found: dict[str, Kernels], text: str) -> Manifest:
    """Return `draft` with each compiled kernel whose parameters a manifest can declare."""
    compiled = {symbol: kernel for kernels in found.values() for symbol, kernel in kernels.items()}
    homes = {symbol: source for source, kernels in found.items() for symbol in kernels}
    plain = {symbol for symbol in compiled if not symbol.startswith("_Z")}
    unnamed = (s for s in sorted(compiled.keys() - plain) if not compiled[s].names)
    cxx = {s: f for s in unnamed if not (f := demangle(s)[0] or s).startswith(_OF_THE_TOOLKIT)}
    names = guess.kernel_names(cxx, [*plain, *draft.functions])
    uses = Counter([*plain, *cxx.values()])
    kernels, functions, sources = {}, dict(draft.functions), dict(draft.function_sources)
    for name in draft.functions.keys() - {n for kernel in compiled.values() for n in kernel.names}:
        raise InputError(f"{functions[name]} is not a kernel", "name a __global__ function")
    for symbol, kernel in compiled.items():
        is_known = symbol in plain or symbol in names
        for name in kernel.names or [names.get(symbol, symbol)] * is_known:
            if isinstance(signature := _signature(symbol, kernel, text), str):
                _leave_out(functions.get(name) or cxx.get(symbol, name), signature)
                continue
            kernels[name] = signature
            if symbol in cxx:
                functions[name] = cxx[symbol] if uses[cxx[symbol]] == 1 else with_cast(symbol)
                sources |= {name: homes[symbol]} if len(found) > 1 else {}
    manifest = draft._replace(kernels=kernels, functions=functions, function_sources=sources)
    return _only(manifest, sorted(kernels))


def _confirmed(
    manifest: Manifest, found: dict[str, Kernels], cell_of: Callable[[Manifest], Cell], cache: Cache
) -> Manifest:
    """Return `manifest` less the kernels whose C++ names the compiler does not take back."""
    symbols = {demangle(symbol)[0]: symbol for kernels in found.values() for symbol in kernels}
    while manifest.functions:
        try:
            for name, function in manifest.functions.items():
                check_function(name, function)
            _compile(cell_of(manifest), cache)
            break
        except (BuildError, InputError) as error:
            if (blamed := blamed_kernel(error.message)) not in manifest.functions:
                raise
        if (function := manifest.functions[blamed]) in symbols:
            functions = {**manifest.functions, blamed: with_cast(symbols[function])}
            manifest = manifest._replace(functions=functions)
        else:
            _leave_out(function, "it cannot be named at the end of its source")
            manifest = _only(manifest, [name for name in manifest.kernels if name != blamed])
    return manifest


def _only(manifest: Manifest, names: list[str]) -> Manifest:
    return manifest._replace(
        kernels={name: manifest.kernels[name] for name in names},
        functions={n: text for n, text in manifest.functions.items() if n in names},
        function_sources={n: ref for n, ref in manifest.function_sources.items() if n in names},
    )


def _signature(symbol: str, kernel: Compiled, text: str) -> Signature | str:
    """Return a kernel's signature, or else the reason why it has none."""
    if kernel.types is None:
        return "the compiler did not describe its parameters"
    function = guess.base_name(demangle(symbol)[0]) if symbol.startswith("_Z") else symbol
    names = zip(kernel.types, guess.parameter_names(text, function, len(kernel.types)), strict=True)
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
