"""Note in the journal the builds that do not use an nvcc spec, since they cannot be served."""

import functools
import sys
from collections.abc import Callable
from typing import Any

from kernelpkg.adapters.flashinfer import names
from kernelpkg.runtime import journal
from kernelpkg.settings import Settings
from kernelpkg.startup._kernelpkg.imports import after_import

_RECORDED_AS_FILES = "JitSpecCuteDsl"


def note_bypasses(settings: Settings, nvcc_spec: type) -> None:
    def noting(original: Any, uncovered: Callable[..., tuple[str, str] | None]) -> Any:
        @functools.wraps(original)
        def function(*args: Any, **options: Any) -> Any:
            if found := uncovered(*args, **options):
                name, builder = names.module_name(found[0]), found[1]
                journal.note(
                    settings, journal.Event(name, "not covered", f"it is built by {builder}")
                )
            return original(*args, **options)

        return function

    def other_spec(spec: Any) -> tuple[str, str] | None:
        kind = type(spec).__name__
        return (
            None if isinstance(spec, nvcc_spec) or kind == _RECORDED_AS_FILES else (spec.name, kind)
        )

    def inline(name: str, *_args: Any, **_options: Any) -> tuple[str, str]:
        return name, "tvm_ffi.cpp.load_inline"

    def wrap_inline() -> None:
        cpp: Any = sys.modules["tvm_ffi.cpp"]
        cpp.load_inline = noting(cpp.load_inline, inline)

    base: Any = sys.modules["flashinfer.jit.core"].JitSpec
    base.build_and_load = noting(base.build_and_load, other_spec)
    if journal.is_recording(settings):  # under `run` the call may be a hit, and a compile is seen
        after_import("tvm_ffi.cpp", wrap_inline)
