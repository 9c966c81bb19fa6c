"""Translate a FlashInfer spec into a module's sources, which give its name and recipe key."""

import os
import sys
from typing import Any

from kernelpkg.adapters.flashinfer import embedded, names
from kernelpkg.adapters.flashinfer.installed import part, seeing_cuda
from kernelpkg.errors import InputError
from kernelpkg.files import list_folder
from kernelpkg.host.facts import package_folder
from kernelpkg.jit.adapter import NotCovered
from kernelpkg.jit.commands import (
    TOOLKIT,
    Command,
    is_toolkit_libraries,
    read_command,
    split,
    without_supplied,
)
from kernelpkg.jit.own_files import Workspace, bind_copy
from kernelpkg.model.arch import Cuda
from kernelpkg.model.manifest import Manifest
from kernelpkg.settings import Settings
from kernelpkg.sources.local import Sources

# The fields of a spec that are handled here. Any other, if set, might change the build unseen.
_UNDERSTOOD = frozenset(
    {"name", "sources", "is_class", "needs_device_linking", "post_load_adapter"}
    | {"extra_cflags", "extra_cuda_cflags", "extra_cuda_cflags_by_source"}
    | {"extra_ldflags", "extra_include_dirs", "embedded_cubin_factory"}
)


def describe(spec: Any, cuda: Cuda, settings: Settings | None = None) -> Sources:
    """Return the spec's sources, with the archs FlashInfer would build, or raise NotCovered.

    The cubins that it embeds are made here if need be, but only if `settings` are given.
    """
    _check_fields(spec)
    try:
        with seeing_cuda(cuda):
            manifest, workspace = _manifest(spec), _workspace()
            if cubins := embedded.cubins_of(spec, cuda, settings):
                manifest = manifest._replace(embedded_cubins=cubins.paths)
                folders = {**workspace.folders, "embedded": cubins.folder}
                workspace = workspace._replace(folders=folders)
            return bind_copy(manifest, workspace)
    except InputError as error:
        raise NotCovered(error.message, error.hint) from None
    except (AttributeError, KeyError, RuntimeError, TypeError) as error:
        raise NotCovered(f"its build commands cannot be read from FlashInfer: {error!r}") from None


def _check_fields(spec: Any) -> None:
    for field in getattr(spec, "__dataclass_fields__", ()):
        if field not in _UNDERSTOOD and vars(spec).get(field):
            raise NotCovered(f"it sets {field}, which kernelpkg does not know")


def _workspace() -> Workspace:
    env, package = part("jit.env"), package_folder("flashinfer") or ""
    packaged = {package: "${flashinfer}"}
    for name in list_folder(f"{package}/data"):  # symlinks in an editable install
        packaged[os.path.realpath(f"{package}/data/{name}")] = f"${{flashinfer}}/data/{name}"
    folders = {
        "generated": os.path.realpath(env.FLASHINFER_GEN_SRC_DIR),
        "cached_ops": os.path.realpath(env.FLASHINFER_JIT_DIR),
        "cubins": os.path.realpath(env.FLASHINFER_CUBIN_DIR),  # links to headers are in flashinfer/
    }
    return Workspace(env.FLASHINFER_WORKSPACE_DIR / "kernelpkg", folders, packaged, "flashinfer")


def _manifest(spec: Any) -> Manifest:
    """Make a manifest. FlashInfer's own functions give the flags, so they match its version."""
    ext = part("jit.cpp_ext")
    common = ext.build_common_cflags(TOOLKIT, spec.extra_include_dirs)

    def nvcc_command(flags: list[str] | None) -> Command:
        return read_command(ext.build_cuda_cflags(common, flags), common)

    nvcc = nvcc_command(spec.extra_cuda_cflags)
    cxx = read_command(ext.build_cflags(common, spec.extra_cflags), common)
    by_source = getattr(spec, "extra_cuda_cflags_by_source", None) or {}
    special = {str(source): nvcc_command(flags) for source, flags in by_source.items()}
    if any(own._replace(flags=()) != nvcc._replace(flags=()) for own in special.values()):
        raise NotCovered("its sources are compiled for different archs or search folders")
    link = split([*ext.parse_env_flags("FLASHINFER_EXTRA_LDFLAGS"), *(spec.extra_ldflags or ())])
    has_cxx = any(source.suffix != ".cu" for source in spec.sources)
    return Manifest(
        name=names.module_name(spec.name),
        version=sys.modules["flashinfer"].__version__,
        kind="library",
        generated=True,
        sources=tuple(map(str, spec.sources)),
        include_dirs=without_supplied(nvcc.include_dirs + cxx.include_dirs),
        system_include_dirs=without_supplied(nvcc.system_include_dirs + cxx.system_include_dirs),
        flags=nvcc.flags,
        cxx_flags=cxx.flags if has_cxx else (),
        source_flags={source: own.flags for source, own in special.items()},
        link_flags=tuple(flag for flag in link if not is_toolkit_libraries(flag)),
        archs=nvcc.archs,
    )
