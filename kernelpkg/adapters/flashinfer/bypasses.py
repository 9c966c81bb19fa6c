"""Note in the journal the specs that nvcc does not build, since they cannot be served."""

import sys
from typing import Any

from kernelpkg.adapters.flashinfer import names
from kernelpkg.runtime import journal
from kernelpkg.settings import Settings
from kernelpkg.startup._kernelpkg.calls import wrap

_RECORDED_AS_FILES = "JitSpecCuteDsl"


def note_bypasses(settings: Settings, nvcc_spec: type) -> None:
    def noting(original: Any, spec: Any, /, *args: Any, **options: Any) -> Any:
        kind = type(spec).__name__
        if not isinstance(spec, nvcc_spec) and kind != _RECORDED_AS_FILES:
            name = names.module_name(spec.name)
            journal.note(settings, journal.Event(name, "not covered", f"it is built by {kind}"))
        return original(spec, *args, **options)

    base = getattr(sys.modules["flashinfer.jit.core"], "JitSpec", None)
    if hasattr(base, "build_and_load"):
        wrap(base, "build_and_load", noting)
