"""Expand a matrix of modules, archs, CUDA and torch into cells, and find those to build."""

import functools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from build_farm.compile import targets
from build_farm.compile.targets import UnsupportedArchError
from build_farm.plan.cell import Cell, CellResult, CellState, Destination
from build_farm.plan.extension import as_library
from build_farm.plan.foreign import check_links
from build_farm.toolchains.cross import is_cross
from build_farm.toolchains.toolchain import Need, Toolchain, choose, first_release, why_not
from build_farm.toolchains.torch_builds import Torch, each_asked, find_torch
from kernelpkg.errors import BuildError, InputError, KernelpkgError
from kernelpkg.model.arch import Arch, Cuda
from kernelpkg.model.host import Host, Target
from kernelpkg.model.platform import Platform
from kernelpkg.sources.find import Spec
from kernelpkg.sources.local import Sources


class Shard(NamedTuple):
    number: int  # from 1
    total: int


class Matrix(NamedTuple):
    """What the command line asks for. `hosts` is called only if nothing else gives an arch."""

    specs: Sequence[Spec]
    archs: Sequence[Arch]
    cudas: Sequence[Cuda]
    hosts: Callable[[], Sequence[Host]]
    shard: Shard
    label: str | None
    default_cuda: Cuda | None
    platform: Platform = Platform()
    torch: Sequence[str] = ()  # each a version, or the path of an environment that has torch
    layers: Sequence[Path] = ()  # the cache's, in which other versions of torch may be installed


class _Slot(NamedTuple):
    """A position in the matrix, before a toolchain is chosen or any sources are generated."""

    spec: Spec
    arch: Arch | None
    cuda: Cuda | None = None
    host: Host | None = None
    other_cudas: Sequence[Cuda] = ()
    torch: str | None = None


def make_plan(
    matrix: Matrix, toolchains: Sequence[Toolchain], destination: Destination
) -> list[Cell | CellResult]:
    """Return this shard's cells: a Cell for each to build, and a CellResult for each other one."""
    slots = [
        slot._replace(spec=member)
        for spec in matrix.specs
        for slot in _slots(spec, matrix)
        for member in spec.members(slot.arch, slot.cuda or matrix.default_cuda, matrix.platform.cpu)
    ]
    # A shard's cells depend on the matrix alone, never on a machine or on what is published.
    order = sorted(range(len(slots)), key=lambda n: (slots[n].spec.name, str(slots[n][1:3])))

    @functools.cache
    def fill(number: int) -> tuple[Cell, BuildError | None] | KernelpkgError:
        try:
            return _cell(slots[number], toolchains, matrix)
        except KernelpkgError as error:
            return error

    def has_any_target(name: str) -> bool:
        own = (fill(number) for number, slot in enumerate(slots) if slot.spec.name == name)
        return any(not isinstance(filled, UnsupportedArchError) for filled in own)

    planned: dict[object, Cell | CellResult] = {}
    for number in sorted(order[matrix.shard.number - 1 :: matrix.shard.total]):
        spec, arch, cuda, *_ = slots[number]
        if isinstance(filled := fill(number), KernelpkgError):
            is_skipped = isinstance(filled, UnsupportedArchError) and has_any_target(spec.name)
            state: CellState = "skipped" if is_skipped else "failed"
            result = CellResult(spec.name, spec.version, Target(arch, cuda), state)
            planned[number] = result._replace(torch=slots[number].torch).with_error(filled)
            continue
        cell, no_toolchain = filled
        identity = str(cell), spec.version, cell.sources.key, str(cell.sources.roots)
        if identity not in planned:  # two archs may resolve to one target
            planned[identity] = _decide(cell, no_toolchain, destination)
    return list(planned.values())


def cell_for_host(sources: Sources, host: Host, toolchains: Sequence[Toolchain]) -> Cell:
    manifest = sources.manifest
    if manifest.kind == "files":
        gpu = host.arch._replace(suffix="")
        bound = targets.best_listed_arch(manifest, gpu) if manifest.archs else None
        return Cell(sources, Target(bound), host=host)
    if torch := find_torch() if manifest.kind == "torch" else None:
        manifest = (sources := as_library(sources, torch)).manifest
    arch = targets.resolve_arch(manifest, targets.arch_for(manifest, host.arch))
    toolchain = choose(toolchains, Need(manifest.kind, arch, host=host))
    return Cell(sources, Target(arch, toolchain.cuda), toolchain, host, torch=torch)


def _slots(spec: Spec, matrix: Matrix) -> Iterator[_Slot]:
    if not (spec.sources or spec.provider):
        raise InputError(
            f"{spec} is a label, which has no sources to build",
            f"name its manifest, or run `kernelpkg download-kernels {spec}`",
        )
    manifest = spec.sources.manifest if spec.sources else None
    if manifest and manifest.kind == "files":
        yield from (_Slot(spec, arch) for arch in manifest.archs or [None])
        return
    cudas = matrix.cudas or (manifest.cuda if manifest else ())
    archs = matrix.archs or (manifest.archs if manifest else ())
    slots = [_Slot(spec, arch) for arch in archs]
    slots = slots or [_Slot(spec, host.arch, host=host) for host in matrix.hosts()]
    if manifest and manifest.kind == "torch":
        torches = each_asked(matrix.torch) or manifest.torch or [""]
        slots = [slot._replace(torch=torch or None) for slot in slots for torch in torches]
    for slot in slots:
        yield from [slot._replace(cuda=cuda, other_cudas=cudas) for cuda in cudas] or [slot]


def _cell(
    slot: _Slot, toolchains: Sequence[Toolchain], matrix: Matrix
) -> tuple[Cell, BuildError | None]:
    """Return the slot's cell, and an error if it has no toolchain: it may be published anyway."""
    sources = slot.spec.sources
    if slot.arch is None or (sources and sources.manifest.kind == "files"):
        assert sources
        return Cell(_labelled(sources, matrix.label), Target(slot.arch)), None
    arch, torch = slot.arch, None
    if sources and sources.manifest.kind == "torch":
        sources = as_library(sources, torch := _torch_of(slot, matrix))
    if sources:
        arch = targets.resolve_arch(sources.manifest, _asked(sources, slot))
    # If no release was asked for, take one that suits this machine or KERNELPKG_CUDA.
    host = None if slot.cuda else slot.host or Host(arch, matrix.default_cuda)
    if host and torch and torch.cuda:
        host = host._replace(cuda=torch.cuda)
    kind = sources.manifest.kind if sources else "library"
    platform = matrix.platform if kind == "library" else Platform()
    need = Need(kind, arch, slot.cuda, host, platform)
    toolchains = [toolchain for toolchain in toolchains if toolchain.platform == platform]
    toolchain = no_toolchain = None
    try:
        toolchain = choose(toolchains, need)
    except BuildError as error:
        if reason := _reason_to_skip(slot, need, toolchains):
            raise UnsupportedArchError(reason) from None
        if slot.cuda is None:
            raise
        no_toolchain = error
    cuda = toolchain.cuda if toolchain else slot.cuda
    if sources is None:
        sources = _generate(slot.spec, arch, cuda, toolchain.cpu if toolchain else platform.cpu)
        arch = targets.resolve_arch(sources.manifest, _asked(sources, slot))
        if toolchain:
            toolchain = choose(toolchains, need._replace(arch=arch, cuda=cuda))
    sources = _labelled(sources, matrix.label)
    return Cell(sources, Target(arch, cuda), toolchain, None, platform, torch), no_toolchain


def _torch_of(slot: _Slot, matrix: Matrix) -> Torch:
    """Return the slot's torch. Raise if the slot's CUDA is of another major release."""
    torch = find_torch(slot.torch, matrix.layers, slot.cuda)
    if slot.cuda and not torch.suits(slot.cuda):
        is_covered = any(map(torch.suits, slot.other_cudas))
        raise (UnsupportedArchError if is_covered else BuildError)(
            f"torch {torch.version} uses CUDA {torch.cuda}, and not {slot.cuda}",
            f"build it with --cuda {torch.cuda}",
        )
    return torch


def _asked(sources: Sources, slot: _Slot) -> Arch:
    assert slot.arch
    return targets.arch_for(sources.manifest, slot.arch) if slot.host else slot.arch


def _generate(spec: Spec, arch: Arch, cuda: Cuda | None, cpu: str | None) -> Sources:
    try:
        sources = spec.at(arch, cuda, cpu).sources
    except InputError as error:
        raise UnsupportedArchError(error.message, error.hint) from None
    assert sources
    return sources


def _reason_to_skip(slot: _Slot, need: Need, toolchains: Sequence[Toolchain]) -> str | None:
    """Return a reason if this release cannot build the arch, and another in the matrix can."""
    if not (slot.cuda and need.arch):
        return None
    first = first_release(need.arch)
    is_too_old = first is not None and slot.cuda < first
    is_here = any(why_not(t, need._replace(arch=None)) is None for t in toolchains)
    others = [need._replace(cuda=cuda) for cuda in slot.other_cudas]
    is_covered = any(why_not(t, other) is None for t in toolchains for other in others)
    if is_covered and (is_too_old or is_here):
        needs = f", which needs CUDA {first} or newer" if is_too_old else ""
        return f"CUDA {slot.cuda} cannot build for {need.arch}{needs}"
    return None


def _decide(cell: Cell, error: BuildError | None, destination: Destination) -> Cell | CellResult:
    try:
        if found := destination.find(cell):
            return found
        if cell.cpu and is_cross(cell.cpu) and cell.toolchain and cell.toolchain.cxx:
            supplied = *cell.toolchain.library_dirs, *cell.toolchain.cxx.library_dirs
            check_links(cell.sources, cell.cpu, supplied)
        return cell.failed(error) if error else cell
    except KernelpkgError as refusal:
        return cell.failed(refusal)


def _labelled(sources: Sources, label: str | None) -> Sources:
    return sources._replace(manifest=sources.manifest._replace(version=label)) if label else sources
