"""Records each of FlashInfer's default modules, or compares a recording with what the hook asks for.

defaults.py record|compare STEP    takes every STEPth module, and compiles nothing
"""

import json
import sys

from flashinfer import aot
from flashinfer.jit.core import jit_spec_registry

from kernelpkg.adapters.flashinfer.commands import NotCovered
from kernelpkg.adapters.flashinfer.serve import Request
from kernelpkg.runtime import journal
from kernelpkg.settings import load_settings
from kernelpkg.sources.find import find


def identity(sources):
    return sources.manifest.name, sources.key, sorted(sources.roots), sources.manifest.archs


def requests(step):
    aot.register_default_modules()
    for _, spec in sorted(jit_spec_registry.get_all_specs().items())[::step]:
        try:
            yield Request(spec)
        except NotCovered as error:
            print(f"{spec.name}: {error.message}", file=sys.stderr)


if sys.argv[1] == "record":
    for request in requests(int(sys.argv[2])):
        journal.keep_manifest(load_settings(), request.sources)
else:
    recorded = [identity(spec.sources) for spec in find("recorded")]
    asked = [identity(request.sources) for request in requests(int(sys.argv[2]))]
    print(json.dumps({"asked": len(asked), "lost": [i[0] for i in asked if i not in recorded]}))
