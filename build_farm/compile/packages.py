"""Find the Python packages whose shared libraries a library calls, which a host must have too."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from kernelpkg.errors import BuildError, FormatError
from kernelpkg.host import facts
from kernelpkg.host.libraries import read_library_file
from kernelpkg.model import refs
from kernelpkg.model.elf import Library
from kernelpkg.model.identity import Absent, Inputs
from kernelpkg.sources.local import Sources

_SHARED = re.compile(r".*\.so(\.\d+)*")
_LIBTORCH = re.compile(r"\$\{torch\}/lib/lib(torch|c10)\w*\.so")
_TORCH_BUILD = ("package:torch", "file:torch/version.py")
_OWN_RULE = "package:apache-tvm-ffi"  # a newer release will do
_FROM_THE_PROCESS = re.compile(r"TVMFFI|_?Py|cu[A-Z]")


def package_requirements(library: Library, read: Iterable[str], sources: Sources) -> dict[str, str]:
    """Return a requirement for each package that `library` calls. `read` are its inputs' refs.

    It calls those that it is linked to, and those whose headers it read and whose libraries define
    a symbol that it leaves to the process. One that gave only headers is compiled in.
    """
    wanted = {name for name in library.unversioned if not _FROM_THE_PROCESS.match(name)}
    required: dict[str, str] = {}
    read = list(read)
    for ref in filter(_SHARED.fullmatch, read):
        other = _read(path := sources.locate(ref))
        if other and (other.soname or os.path.basename(path)) in library.needed:
            required |= _requirement(path, sources)
            wanted -= set(other.defined)
    for path in _libraries_beside(read, sources) if wanted else ():
        if (other := _read(path)) and wanted.intersection(other.defined):
            if other.cpu != library.cpu:
                raise BuildError(
                    f"it calls {path}, which is for {other.cpu} and not {library.cpu}",
                    f"build it on a machine whose CPU is {library.cpu}",
                )
            required |= _requirement(path, sources)
    required.pop(_OWN_RULE, None)
    return required


def without_libtorch(inputs: Inputs) -> tuple[Inputs, dict[str, str]]:
    """Return `inputs` less torch's libraries, and the requirements that stand for them.

    They are up to a gigabyte, which every hit would hash. torch's version.py names its release,
    its commit and its CUDA, which decide its ABI.
    """
    files = {ref: digest for ref, digest in inputs.files.items() if not _LIBTORCH.fullmatch(ref)}
    found = {name: value for name in _TORCH_BUILD if (value := facts.lookup(name))}
    if files == inputs.files or _TORCH_BUILD[-1] not in found:
        return inputs, {}
    return inputs._replace(files=files), found


def without_torch(inputs: Inputs, requires: dict[str, str]) -> tuple[Inputs, dict[str, str]]:
    """Return an extension's inputs and requirements, less all that is torch's own.

    Like a toolkit's, those files differ between the bundles of one version of a module.
    """

    def others(paths: Iterable[str]) -> tuple[str, ...]:
        return tuple(ref for ref in paths if refs.split(ref)[0] != "torch")

    files = {ref: inputs.files[ref] for ref in others(inputs.files)}
    absent = (Absent(others(folders), names) for folders, names in inputs.absent)
    kept = (name for name in requires if not re.fullmatch("package:torch|file:torch/.*", name))
    return Inputs(files, tuple(a for a in absent if a.folders)), {n: requires[n] for n in kept}


def _read(path: str) -> Library | None:
    with suppress(OSError, FormatError):  # a linker script may be named like a library
        return read_library_file(path)
    return None


def _libraries_beside(read: Iterable[str], sources: Sources) -> Iterator[str]:
    """Yield the shared libraries of each package from which a file was read."""
    for root in sorted({root for ref in read if (root := refs.split(ref)[0])}):
        if root != refs.OWN and not root.isdecimal():
            for folder, _, names in os.walk(sources.roots[root]):
                yield from (f"{folder}/{name}" for name in names if _SHARED.fullmatch(name))


def _requirement(path: str, sources: Sources) -> dict[str, str]:
    """Return the version of the distribution that installed `path`.

    If none did, as in an editable install, return the hash of a package's file.
    """
    for file in dict.fromkeys(map(Path, (os.path.normpath(path), os.path.realpath(path)))):
        for site in file.parents:
            line = os.fsencode(f"\n{file.relative_to(site)},")
            for record in site.glob("*-*.dist-info/RECORD"):
                if line in b"\n" + record.read_bytes():
                    name, _, version = record.parent.stem.rpartition("-")
                    return {f"package:{re.sub(r'[-_.]+', '-', name).lower()}": version}
    root, rest = refs.split(refs.to_ref(path, sources.roots))
    if root and root.isidentifier() and (digest := facts.lookup(fact := f"file:{root}/{rest}")):
        return {fact: digest}
    return {}
