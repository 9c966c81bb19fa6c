"""This machine's answers to a bundle's requirements, found without importing what they describe.

cpu, glibc, glibcxx, cxxabi, tvm-ffi    what a `library` was built against
cpu-features                            a hash of the CPU's instruction sets
cpu-flags                               those instruction sets, by their names in /proc/cpuinfo
cuda                                    the CUDA runtime of this Python's torch
torch, torch-abi, torch-build           its version, its C++ ABI, and a hash of its version.py
python                                  as in 3.12
package:NAME                            the version of an installed distribution
file:NAME/PATH                          a hash of one file of an installed package
sources:NAME                            a hash of the kernel sources in an installed package
variable:NAME                           the value of an environment variable, or `unset`
"""

import functools
import hashlib
import mmap
import os
import re
import sys
from collections.abc import Iterator
from importlib.machinery import PathFinder

from kernelpkg.files import list_folder
from kernelpkg.model.host import version_tuple

_SOURCES = (".cu", ".cuh", ".h", ".hpp", ".inc", ".inl", ".jinja", ".py")  # the DSLs are Python
_INSTRUCTION_SETS = (
    r"\b(?:avx|amx|apx|sse|ssse|bmi|fma|f16c|abm|adx|movbe|popcnt|gfni|v?aes|v?pclmul|sha"  # x86
    r"|asimd|sve|sme|bf16|i8mm|fphp|atomics|crc32|i?lrcpc)\w*"  # Arm
)
_C10_FUNCTION_IN_CXX11 = b"_ZN3c108demangleB5cxx11EPKc"  # it returns a std::string


def lookup(name: str) -> str | None:
    match name.partition(":"):
        case "cpu", "", "":
            return os.uname().machine
        case "cpu-features", "", "":
            return _cpu_features()
        case "cpu-flags", "", "":
            return _cpu_flags()
        case "python", "", "":
            return f"{sys.version_info.major}.{sys.version_info.minor}"
        case "glibc", "", "":
            return _glibc()
        case "glibcxx" | "cxxabi", "", "":
            return _libstdcxx_versions().get(name)
        case "cuda", "", "":
            return _torch_cuda()
        case "torch" | "torch-abi" | "torch-build", "", "":
            return torch_facts(package_folder("torch")).get(name)
        case "tvm-ffi", "", "":
            return package_version("apache-tvm-ffi")
        case "package", ":", package:
            return package_version(package)
        case "file", ":", path:
            return _file_hash(path)
        case "sources", ":", package if package.isidentifier():
            return _sources_hash(package)
        case "variable", ":", variable:
            return os.environ.get(variable) or "unset"
    return None


def forget() -> None:
    """Drop what is known of installed packages, which may change while a process lives."""
    for known in (package_version, _sources_hash, _file_hash, _torch_cuda, torch_facts):
        known.cache_clear()


def package_folder(name: str) -> str | None:
    """The real folder of the top-level package `name`."""
    if (module := sys.modules.get(name)) is not None:
        folders = getattr(module, "__path__", None)
    else:
        spec = PathFinder.find_spec(name)
        if spec is None or spec.origin is None:
            from importlib.util import find_spec  # knows editable installs too

            spec = find_spec(name)
        folders = spec and spec.submodule_search_locations
    return next(map(os.path.realpath, folders or ()), None)


@functools.cache
def package_version(distribution: str) -> str | None:
    """Read from folder names, since importing `importlib.metadata` costs more than a whole hit."""
    stem = "[-_.]".join(map(re.escape, re.split(r"[-_.]+", distribution)))
    pattern = re.compile(rf"{stem}-([^-]+)(?:\.dist|-py[\d.]+\.egg)-info", re.I)
    for folder in sys.path:
        for entry in list_folder(folder or "."):
            if match := pattern.fullmatch(entry):
                return match[1]
    return None


def mapped_file(soname: str) -> str | None:
    """The path of a shared library that this process has loaded."""
    try:
        with open("/proc/self/maps", errors="replace") as maps:
            match = re.search(rf" (/.*/{re.escape(soname)}[.\d]*)$", maps.read(), re.M)
    except OSError:
        return None
    return match[1] if match else None


@functools.cache
def _sources_hash(package: str) -> str | None:
    """A patched package keeps its version, so results that were tuned with it need this too."""
    if (top := package_folder(package)) is None:
        return None
    digest = hashlib.sha256()
    paths = (f"{at}/{name}" for at, _, names in os.walk(top, followlinks=True) for name in names)
    for path in sorted(path for path in paths if path.endswith(_SOURCES)):
        try:
            with open(path, "rb") as file:
                content = hashlib.file_digest(file, "sha256").digest()
        except OSError:
            return None
        digest.update(os.fsencode(path[len(top) :]) + b"\0" + content)
    return digest.hexdigest()[:16]


@functools.cache
def _file_hash(path: str) -> str | None:
    package, _, rest = path.partition("/")
    top = package_folder(package) if package.isidentifier() else None
    if top is None or not os.path.isfile(f"{top}/{rest}"):
        return None
    try:
        with open(f"{top}/{rest}", "rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()[:16]
    except OSError:
        return None


@functools.cache
def _cpu_flags() -> str | None:
    try:
        with open("/proc/cpuinfo") as file:
            line = next((line for line in file if line.startswith(("flags", "Features"))), "")
    except OSError:
        return None
    return line.partition(":")[2].strip() or None


def _cpu_features() -> str | None:
    """Return a hash of the features that -march=native may use. The others vary by kernel."""
    if (flags := _cpu_flags()) is None:
        return None
    features = sorted(re.findall(_INSTRUCTION_SETS, flags))
    return hashlib.sha256(" ".join(features).encode()).hexdigest()[:12]


def _glibc() -> str | None:
    try:
        return (os.confstr("CS_GNU_LIBC_VERSION") or "").partition(" ")[2] or None
    except (OSError, ValueError):
        return None


@functools.cache
def _torch_cuda() -> str | None:
    return torch_cuda(package_folder("torch"))


def torch_cuda(folder: str | None) -> str | None:
    """Return the CUDA release of the torch package in `folder`, or None if it has none."""
    match = re.search(rb"^cuda\b.*= *['\"](\d+\.\d+)", _torch_version_file(folder), re.M)
    return match[1].decode() if match else None


@functools.cache
def torch_facts(folder: str | None) -> dict[str, str]:
    """Return what an extension requires of the torch package in `folder`, or {} if it is none.

    They stand for its headers and its gigabyte of libraries. version.py names its commit and CUDA.
    """
    text = _torch_version_file(folder)
    if not (version := re.search(rb"^__version__\b.*= *['\"]([\w.+-]+)", text, re.M)):
        return {}
    try:
        with (
            open(f"{folder}/lib/libc10.so", "rb") as file,
            mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as image,
        ):
            is_cxx11 = image.find(_C10_FUNCTION_IN_CXX11) >= 0
    except (OSError, ValueError):
        return {}
    return {
        "torch": version[1].decode(),
        "torch-abi": "cxx11" if is_cxx11 else "cxx98",
        "torch-build": hashlib.sha256(text).hexdigest()[:16],
    }


def _torch_version_file(folder: str | None) -> bytes:
    if folder is None:
        return b""
    try:
        with open(f"{folder}/version.py", "rb") as file:
            return file.read()
    except OSError:
        return b""


@functools.cache
def _libstdcxx_versions() -> dict[str, str]:
    """The newest symbol versions of the libstdc++ that this process has, or would get."""
    soname = "libstdc++.so.6"
    if (path := mapped_file(soname)) is None:
        import ctypes

        try:
            ctypes.CDLL(soname)
        except OSError:
            return {}
        if (path := mapped_file(soname)) is None:
            return {}
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as image:
        return {
            prefix.lower(): max(found, key=version_tuple)
            for prefix in ("GLIBCXX", "CXXABI")
            if (found := list(_versions_in(image, f"{prefix}_".encode())))
        }


def _versions_in(image: mmap.mmap, prefix: bytes) -> Iterator[str]:
    """`find` is several times faster than a pattern over these megabytes."""
    position = 0
    while (position := image.find(prefix, position + 1)) >= 0:
        text = image[position + len(prefix) : position + 32].partition(b"\0")[0]
        if text.replace(b".", b"").isdigit():
            yield text.decode()
