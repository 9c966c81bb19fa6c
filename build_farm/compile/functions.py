"""Make a compiler instantiate the kernels that a manifest names in C++, and learn their symbols."""

import re
from collections.abc import Sequence

from kernelpkg.errors import InputError
from kernelpkg.model.manifest import Manifest

Functions = Sequence[tuple[str, str]]  # each kernel's name, and its function in C++

_VARIABLE = "kernelpkg_function_"
_IN_PTX = re.compile(
    rf"^[^\n=]*\.global [^\n=]*\b{_VARIABLE}(\w+) = (?:generic\()?([\w$]+).*\n", re.M
)
_PLACE = re.compile(r"\bkernels\.(\w+)\.function\b")


def functions_in(manifest: Manifest, source: str) -> tuple[tuple[str, str], ...]:
    """Return the functions that `source` is to instantiate."""
    only = manifest.sources[0] if len(manifest.sources) == 1 else None
    homes = {name: manifest.function_sources.get(name, only) for name in manifest.functions}
    for name, home in homes.items():
        if home not in manifest.sources:
            raise InputError(
                f"kernels.{name}.source is {home}, which is not among the sources"
                if home
                else f"the module has several sources, and [kernels.{name}] names none of them",
                f'name the one that defines its function, as in source = "{manifest.sources[0]}"',
            )
    return tuple(sorted(item for item in manifest.functions.items() if homes[item[0]] == source))


def with_addresses(functions: Functions) -> str:
    """Return C++ with a variable for each function's address. `take_addresses` removes them."""
    return _lines(functions, 'extern "C" {{ __device__ void* {name} = (void*)({function}); }}')


def only_checked(functions: Functions) -> str:
    """Return C++ that makes no code, and fails in the same way for a function that is wrong."""
    return _lines(functions, "typedef decltype((void*)({function})) {name};")


def take_addresses(ptx: str) -> tuple[str, dict[str, str]]:
    """Return `ptx` without the variables of `with_addresses`, and each kernel's symbol."""
    if _VARIABLE not in ptx:
        return ptx, {}
    rest = re.sub(rf"\.b64 {_VARIABLE}\w+", ".b64 0", _IN_PTX.sub("", ptx))  # -G describes them
    return rest, dict(_IN_PTX.findall(ptx))


def blamed_kernel(message: str) -> str:
    """Return the kernel whose function a compiler's message is about, if any."""
    return match[1] if (match := _PLACE.search(message)) else ""


def _lines(functions: Functions, form: str) -> str:
    return "".join(
        f'#line 1 "<kernels.{name}.function>"\n'
        f"{form.format(name=_VARIABLE + name, function=function)}\n"
        for name, function in functions
    )
