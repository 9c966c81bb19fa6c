"""Make FlashInfer's loader take its libraries from kernelpkg's cache.

For a module that is served, this replaces both FlashInfer's compiler and its lookup of prebuilt
libraries, which goes by name and so cannot tell a patched source from the original. A module comes
from FlashInfer's wheel where `wheel.py` finds that safe, and else from a bundle. FlashInfer gets
the library itself, so a kernel's call does not pass through kernelpkg.
"""

import functools
import itertools
import os
import site
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from kernelpkg.adapters.flashinfer import installed, names, wheel
from kernelpkg.adapters.flashinfer.bypasses import note_bypasses
from kernelpkg.adapters.flashinfer.describe import describe
from kernelpkg.adapters.flashinfer.release import SUPPORTED, spec_class, why_not_attachable
from kernelpkg.cache.entry import Entry
from kernelpkg.errors import KernelpkgError, MissError
from kernelpkg.jit import own_build, serve
from kernelpkg.jit.adapter import JitAdapter, NotCovered
from kernelpkg.jit.patching import replace_function
from kernelpkg.model.arch import Cuda
from kernelpkg.runtime import journal
from kernelpkg.runtime.library import library_path, load_library
from kernelpkg.settings import load_settings
from kernelpkg.startup._kernelpkg.imports import after_import, before_import

ADAPTER = JitAdapter(
    "FlashInfer",
    name_of=lambda spec: names.module_name(spec.name),
    describe=lambda spec, settings: describe(spec, installed.cuda_version(settings.cuda), settings),
    has_own_build=lambda spec, sources: own_build.is_up_to_date(
        spec.jit_library_path, sources, spec.write_ninja
    ),
    dispatches=lambda spec: hasattr(type(spec), "aot_artifacts"),  # from 0.7
    arch_variable=installed.ARCH_LIST,
    no_jit_variable="FLASHINFER_DISABLE_JIT",
)
_PROBING = ADAPTER._replace(  # makes no cubin for a module to embed
    describe=lambda spec, settings: describe(spec, installed.cuda_version(settings.cuda))
)

_ENTRIES = "_kernelpkg_entries"  # an attribute of a spec: the entries that it was last given
_PREBUILT = "_kernelpkg_prebuilt"  # another: its libraries in the wheel, as last found
_NOWHERE = Path(os.devnull, "not-cached")
_JOBS_AT_ONCE = 4


class _Served:
    """The modules that kernelpkg serves: all of them, or those that were asked for by name."""

    def __init__(self) -> None:
        self.all = False
        self.names: set[str] = set()
        self.cuda: Cuda | None = None

    def __contains__(self, spec_name: str) -> bool:
        return self.all or names.module_name(spec_name) in self.names


_served = _Served()


def serve_here_and_in_children() -> None:
    has_pth = any(os.path.isfile(f"{folder}/kernelpkg.pth") for folder in site.getsitepackages())
    os.environ.update({"KERNELPKG_FLASHINFER": "1"} if has_pth else journal.hook_environment())
    serve_all()


def serve_all() -> None:
    _served.all = True
    watch()


def serve_one(name: str) -> None:
    _served.names.add(name)


def watch() -> None:
    """Attach to FlashInfer now, or when it is imported."""
    after_import("flashinfer.jit.cpp_ext", _pin_cuda)
    before_import("flashinfer", _prepare_import)
    after_import("flashinfer", _attach)


def _prepare_import() -> None:
    installed.prepare_import(load_settings())


def _pin_cuda() -> None:
    """Fix the CUDA version that FlashInfer sees, unless it still compiles some modules itself."""
    if _served.all:
        _served.cuda = installed.cuda_version(load_settings().cuda)
    installed.pin_cuda(lambda: _served.cuda)


def _attach() -> None:
    if problem := why_not_attachable():
        if _served.all:
            _step_aside(problem)
        return
    spec = spec_class()
    if _ENTRIES in vars(spec):
        return
    setattr(spec, _ENTRIES, ())
    setattr(spec, _PREBUILT, None)
    if wheel.is_installed():
        spec.__init__ = _noting_origin(spec.__init__)
    for name, method in _METHODS.items():
        setattr(spec, name, _for_served(getattr(spec, name), method))
    for name, getter in _PROPERTIES.items():
        if hasattr(spec, name):
            setattr(spec, name, property(_for_served(getattr(spec, name).fget, getter)))
    replace_function(installed.part("jit.core"), "build_jit_specs", _build_many)
    replace_function(installed.part("jit.env"), "get_aot_artifacts", _artifacts_by_name)
    if (settings := load_settings()).journal:
        note_bypasses(settings, spec)


def _step_aside(problem: str) -> None:
    """Leave FlashInfer as it would be alone. Under `record` or `run`, one process says so."""
    _served.cuda = None
    settings = load_settings()
    if settings.journal and not (settings.lock or settings.on_miss == "error"):
        try:
            (settings.journal / "said-flashinfer").touch(exist_ok=False)
        except OSError:
            return
    serve.leave_to_tool(ADAPTER, "flashinfer", NotCovered(problem, SUPPORTED))


def _for_served(original: Any, replacement: Any) -> Any:
    @functools.wraps(original)
    def method(spec: Any, *args: Any, **options: Any) -> Any:
        if spec.name in _served:
            return replacement(original, spec, *args, **options)
        return original(spec, *args, **options)

    return method


def _noting_origin(original: Any) -> Any:
    @functools.wraps(original)
    def initialise(spec: Any, *args: Any, **options: Any) -> None:
        original(spec, *args, **options)
        wheel.note_origin(spec)

    return initialise


def _build_and_load(original: Any, spec: Any) -> Any:
    if prebuilt := _prebuilt(spec, again=True):
        try:
            modules = [spec.load(library.path) for library in prebuilt]
        except Exception as error:  # FlashInfer too would compile it then
            wheel.refuse(f"its library of {spec.name} cannot be loaded: {str(error).strip()}")
            setattr(spec, _PREBUILT, [])
        else:
            return modules[0] if len(modules) == 1 else original(spec)
    entries = _obtain(spec)
    if len(entries) == 1:
        return spec.load(Path(library_path(entries[0])))
    return original(spec)  # compiles what is not covered, or dispatches between kinds of GPU


def _build(original: Any, spec: Any, *args: Any, **options: Any) -> None:
    if not _is_supplied(spec):
        original(spec, *args, **options)


def _load(original: Any, spec: Any, so_path: Path | None = None) -> Any:
    """Load the library through FlashInfer's own `load`, which may wrap the module."""
    if so_path is None or Path(so_path) == spec.jit_library_path:
        is_ours = getattr(spec, _ENTRIES) or _is_supplied(spec)
        so_path = spec.aot_path if is_ours else spec.jit_library_path
    for entry in getattr(spec, _ENTRIES):
        if library_path(entry) == str(so_path):
            load_library(entry)
    module = original(spec, so_path)
    if any(library.path == Path(so_path) for library in getattr(spec, _PREBUILT) or ()):
        _note_prebuilt(spec)
    return module


def _aot_path(_original: Any, spec: Any) -> Path:
    if prebuilt := _prebuilt(spec):
        return prebuilt[0].path
    return next((Path(library_path(entry)) for entry in _peek(spec)), _NOWHERE)


def _aot_artifacts(_original: Any, spec: Any) -> tuple[Any, ...]:
    artifact = installed.part("jit.env").AOTArtifact
    if prebuilt := _prebuilt(spec):
        return _as_artifacts(prebuilt)
    entries = _peek(spec)

    def archs(entry: Entry) -> frozenset[str] | None:
        name = str(entry.bundle.target.arch).replace("_", "")
        return frozenset({name}) if len(entries) > 1 else None

    return tuple(artifact("kernelpkg", Path(library_path(e)), archs(e)) for e in entries)


def _as_artifacts(prebuilt: list[wheel.Prebuilt]) -> tuple[Any, ...]:
    """Name each library's archs only if FlashInfer has to choose among them at each call."""
    artifact = installed.part("jit.env").AOTArtifact
    return tuple(artifact(wheel.NAME, p.path, p.archs if prebuilt[1:] else None) for p in prebuilt)


_METHODS = {"build_and_load": _build_and_load, "build": _build, "load": _load}
_PROPERTIES = {"aot_path": _aot_path, "aot_artifacts": _aot_artifacts}


def _build_many(original: Any) -> Callable[..., None]:
    def build_jit_specs(specs: Iterable[Any], *args: Any, **options: Any) -> None:
        from concurrent.futures import ThreadPoolExecutor

        def is_left(spec: Any) -> bool:
            is_served = isinstance(spec, spec_class()) and spec.name in _served
            return not (is_served and _is_supplied(spec))

        specs = list(specs)
        with ThreadPoolExecutor(_JOBS_AT_ONCE) as pool:
            left = list(pool.map(is_left, specs))
        original(list(itertools.compress(specs, left)), *args, **options)

    return build_jit_specs


def _artifacts_by_name(original: Any) -> Callable[[str], Any]:
    """Answer that a served module is prebuilt only if it is the wheel's, or the generic fused MoE.

    On an H100, FlashInfer otherwise chooses a tuned variant of that, which no farm has built.
    """

    def get_aot_artifacts(module_name: str) -> Any:
        if module_name not in _served:
            return original(module_name)
        if prebuilt := _in_wheel(module_name):
            return _as_artifacts(prebuilt)
        if names.module_name(module_name) == names.FUSED_MOE:
            return (installed.part("jit.env").AOTArtifact("kernelpkg", _NOWHERE, None),)
        return ()

    return get_aot_artifacts


def _in_wheel(spec_name: str, spec: Any = None) -> list[wheel.Prebuilt]:
    """Return the wheel's libraries, unless `get` or `switch` has asked for the module's bundle."""
    if not wheel.is_installed() or names.module_name(spec_name) in _served.names:
        return []
    return wheel.find(spec_name, load_settings(), spec)


def _prebuilt(spec: Any, again: bool = False) -> list[wheel.Prebuilt]:
    """Return the spec's libraries in the wheel. `again` checks those found before a second time."""
    found: list[wheel.Prebuilt] | None = getattr(spec, _PREBUILT)
    if found is None or (found and again):
        setattr(spec, _PREBUILT, found := _in_wheel(spec.name, spec))
    return found


def _note_prebuilt(spec: Any) -> None:
    event = journal.Event(names.module_name(spec.name), "served", journal.FROM_WHEEL)
    journal.note(load_settings(), event)


def _is_supplied(spec: Any) -> bool:
    """Get the spec's libraries, from the wheel or as bundles. Return False if FlashInfer must."""
    if _prebuilt(spec, again=True):
        _note_prebuilt(spec)
        return True
    return bool(_obtain(spec))


def _obtain(spec: Any) -> list[Entry]:
    """Wait for the spec's bundles and return them. Return none if FlashInfer is to build it."""
    setattr(spec, _ENTRIES, ())
    try:
        setattr(spec, _ENTRIES, serve.obtain(ADAPTER, spec))
    except KernelpkgError as error:
        raise _as_flashinfers(error, spec) from None
    return list(getattr(spec, _ENTRIES))


def _peek(spec: Any) -> list[Entry]:
    """Return the cached entries, and start nothing: FlashInfer probes modules it never loads."""
    if not getattr(spec, _ENTRIES):
        with suppress(KernelpkgError):
            setattr(spec, _ENTRIES, serve.Request(_PROBING, spec).cached())
    return list(getattr(spec, _ENTRIES))


def _as_flashinfers(error: KernelpkgError, spec: Any) -> KernelpkgError:
    """Make the error a MissingJITCacheError too, which callers catch to use another backend."""
    theirs = getattr(installed.part("jit.core"), "MissingJITCacheError", RuntimeError)
    both: KernelpkgError = _error_class(theirs)(error.message, error.hint)
    vars(both)["spec"] = spec
    return both


@functools.cache
def _error_class(theirs: type) -> type:
    def reduce(error: MissError) -> tuple[type, tuple[str, str]]:
        return MissError, (error.message, error.hint)  # so that a rank can send it to its parent

    return type("MissError", (MissError, theirs), {"__reduce__": reduce, "__module__": __name__})
