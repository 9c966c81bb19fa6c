"""Guess what `kernelpkg init` should call a module's kind and its C++ kernels. No I/O."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import TypeVar

from build_farm.compile.unit import HOST_SUFFIXES
from kernelpkg.model.manifest import Manifest

K = TypeVar("K")

_NOT_CODE = re.compile(r'//[^\n]*|/\*.*?\*/|"(?:\\.|[^"\\\n])*"', re.S)
_CONDITION = re.compile(r"\s*#\s*(if\s+0\s*$|if|el|endif)")
_ATTRIBUTE = re.compile(r"\b(?:__\w+__|decltype)\s*\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\)")
_TEMPLATE = re.compile(r"\btemplate\s*<[^;{}]{1,2000}?\b__global__\b[^;{}(]*?(\w+)\s*\(")
_TYPE_WORDS = re.compile(r"int|long|short|char|(un)?signed|float|double|bool|const|__\w+|\w+_t")
_TORCH_HEADERS = ("torch/", "ATen/", "c10/", "pybind11/")
_TORCH_TYPES = ("torch/headeronly/", "c10/util/", "c10/macros/")  # device code can use these
_TORCH_INCLUDE = "${torch}/include"
_SHORT = {"__half": "f16", "__nv_bfloat16": "bf16", "float": "f32", "double": "f64", "int": "i32"}
_LONGEST_NAME = 60


def with_kind(manifest: Manifest, text: str, read: Collection[str], missing: str) -> Manifest:
    """Return a cubin's manifest as its sources need it.

    `text` is the sources' own. Preprocessing them `read` some files, and may have found a header
    `missing`. That says more than their #include lines, which may be turned off or indirect.
    """
    code = code_of(text)
    wants_torch = missing.startswith(_TORCH_HEADERS)
    with_torch = manifest
    if wants_torch and _TORCH_INCLUDE not in manifest.system_include_dirs:
        with_torch = manifest._replace(system_include_dirs=(_TORCH_INCLUDE,))
    has_tvm = missing.startswith(("tvm/", "dlpack/")) or any("tvm/ffi/" in ref for ref in read)
    registers = re.search(r"\b(?:(?:STABLE_)?TORCH_LIBRARY\w*|PYBIND11_MODULE)\s*\(", code)
    if registers and (wants_torch or any("/torch/" in ref for ref in read)):
        return manifest._replace(kind="torch", system_include_dirs=())
    if has_tvm or (wants_torch and re.search(r"\bTVM_FFI_|\b__tvm_ffi_", code)):
        return with_torch._replace(kind="library")
    if missing.startswith(_TORCH_TYPES):
        return with_torch
    if wants_torch or any(ref.endswith("/ATen/core/TensorBody.h") for ref in read):
        return manifest._replace(kind="torch", system_include_dirs=())
    return manifest


def with_host_flags(manifest: Manifest) -> Manifest:
    """Return a manifest whose C++ sources get the macros of its CUDA sources."""
    is_host = [source.endswith(HOST_SUFFIXES) for source in manifest.sources]
    flags = manifest.flags
    return manifest._replace(flags=flags * (not all(is_host)), cxx_flags=flags * any(is_host))


def code_of(text: str) -> str:
    """Return a source without its comments, its strings and what `#if 0` turns off."""
    kept, depth = [], 0  # how many conditions deep it is, from the `#if 0`
    for line in _NOT_CODE.sub(" ", text).split("\n"):
        word = match[1] if (match := _CONDITION.match(line)) else ""
        if word.startswith("if"):
            depth += bool(depth) or word != "if"
        elif (word == "endif" and depth) or (word == "el" and depth == 1):
            depth -= 1
        elif not depth:
            kept.append(line)
    return "\n".join(kept)


def templates_in(code: str) -> list[str]:
    """Return the names of the kernel templates that a source defines."""
    return list(dict.fromkeys(_TEMPLATE.findall(_ATTRIBUTE.sub(" ", code))))


def parameter_names(code: str, kernel: str, count: int) -> list[str]:
    """Return a kernel's parameter names from its source, with "" for each that it hides."""
    lists = re.findall(rf"\b{re.escape(kernel)}\s*\(([^(){{}};]*)\)\s*{{", code)
    plain = r"<[^<>]*>|\[[^\]]*\]|=[^,]*|\b(?:const|__grid_constant__)\b"
    declarations = re.sub(plain, "", lists[0]).split(",") if len(lists) == 1 else []
    words = [re.findall(r"\w[\w:]*", declaration) for declaration in declarations]
    if len(words) != count:
        return [""] * count
    return [w[-1] if len(w) > 1 and not _TYPE_WORDS.fullmatch(w[-1]) else "" for w in words]


def base_name(function: str) -> str:
    """Return `gemm` for `ns::gemm<float, 128>`."""
    return function.partition("<")[0].rpartition("::")[2].strip()


def kernel_names(functions: Mapping[K, str], taken: Iterable[str]) -> dict[K, str]:
    """Return a name for each of `functions`: the shortest that tells it from the others."""
    choices = {symbol: list(_names_for(function)) for symbol, function in functions.items()}
    names, used = {}, set(taken)
    for symbol, own in choices.items():
        others = used.union(*(theirs for other, theirs in choices.items() if other != symbol))
        numbered = (f"{own[0]}_{n}" for n in range(1, len(others) + 2))
        names[symbol] = next(name for name in (*own, *numbered) if name not in others)
        used.add(names[symbol])
    return names


def _names_for(function: str) -> Iterator[str]:
    qualified, _, arguments = function.partition("<")
    words = [_SHORT.get(w, w.strip("_")) for w in re.findall(r"\b\w+\b(?!::)", arguments, re.A)]
    parts = re.findall(r"\w+", qualified, re.A)
    for start in (parts[-1:], parts):
        name = "_".join([*start, *words])
        yield name if len(name) <= _LONGEST_NAME else "_".join(start)
