"""Records FlashInfer's default modules, or compares a recording with what the hook asks for.

defaults.py record|compare    compiles nothing
"""

import json
import sys

import nvidia
from flashinfer import aot
from flashinfer.jit.core import jit_spec_registry
from torch.utils import cpp_extension

from kernelpkg.adapters.flashinfer.hook import ADAPTER
from kernelpkg.jit.adapter import NotCovered
from kernelpkg.jit.serve import Request
from kernelpkg.runtime import journal
from kernelpkg.settings import load_settings
from kernelpkg.sources.find import find


def identity(sources):
    return sources.manifest.name, sources.key, sorted(sources.roots), sources.manifest.archs


def requests():
    cpp_extension.CUDA_HOME = f"{nvidia.__path__[0]}/cu13"  # one generator asks a CPU torch for it
    aot.register_default_modules()
    for _, spec in sorted(jit_spec_registry.get_all_specs().items()):
        try:
            yield Request(ADAPTER, spec)
        except NotCovered as error:
            print(f"{spec.name}: {error.message}", file=sys.stderr)


if sys.argv[1] == "record":
    for request in requests():
        journal.keep_manifest(load_settings(), request.sources)
else:
    recorded = [identity(spec.sources) for spec in find("recorded")]
    asked = [identity(request.sources) for request in requests()]
    print(json.dumps({"asked": len(asked), "lost": [i[0] for i in asked if i not in recorded]}))
